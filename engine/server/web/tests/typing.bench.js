// How long a key takes to reach the screen while a 5,000-line answer streams, with 200 conversations stored.

import { setTimeout as sleep } from "node:timers/promises";
import { importConversations, launchBrowser, openPage, send, startActor, startServer, TINY } from "./harness.js";
import { LINES, LONG_ANSWERS, STORED, streamLines } from "./long-answers.js";

const LINES_A_SECOND = 500;
const KEY_GAP_MS = 50;

const server = await startServer(TINY);
const actor = await startActor(server);
const browser = await launchBrowser();
const rows = {};
for (const [name, lines] of Object.entries({ "no answer": undefined, ...LONG_ANSWERS })) {
  let close;
  const page = await openPage({ after: (action) => (close = action) }, browser, actor.url);
  await importConversations(page, STORED);
  actor.script = lines ? () => streamLines(lines, LINES_A_SECOND) : silence;
  await send(page, "Go on.");
  await page.locator("[aria-busy=true]").waitFor();

  // From the key's arrival in the browser to the end of the next frame.
  await page.evaluate(() => {
    window.delays = [];
    addEventListener("keydown", ({ timeStamp }) => {
      requestAnimationFrame(() => setTimeout(() => window.delays.push(performance.now() - timeStamp)));
    });
  });
  while (await page.evaluate(() => document.getElementById("send").hidden)) {
    await page.keyboard.type("some words ", { delay: KEY_GAP_MS });
  }
  const delays = (await page.evaluate(() => window.delays)).sort((a, b) => a - b);
  const at = (share) => Math.round(delays[Math.floor(share * (delays.length - 1))]);
  rows[name] = { keys: delays.length, "median ms": at(0.5), "95% ms": at(0.95), "worst ms": at(1) };
  await close();
}
console.table(rows);
await browser.close();
actor.stop();
await server.stop();

async function* silence() {
  await sleep((1000 * LINES) / LINES_A_SECOND);
  yield { content: "Done." };
}
