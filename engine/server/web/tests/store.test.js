// Conversations in the browser's storage, and their files.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, before, test } from "node:test";
import { answered, BINARY, exported, exportFile, importConversations, importFile, launchBrowser } from "./harness.js";
import { openPage, press, send, startActor, startServer, TINY } from "./harness.js";
import { STORED } from "./long-answers.js";

let browser, server, actor;
before(async () => {
  [browser, server] = await Promise.all([launchBrowser(), startServer(TINY)]);
  actor = await startActor(server);
});
after(() => Promise.all([browser.close(), actor.stop(), server.stop()]));

const titles = (page) => page.locator("#conversations .title").allInnerTexts();
const waitForTitles = (page, count) =>
  page.waitForFunction((count) => document.querySelectorAll("#conversations .title").length === count, count);

test("200 conversations are searched, exported with a version, imported again and deleted", async (t) => {
  const page = await openPage(t, browser, actor.url);
  await importConversations(page, STORED);
  await waitForTitles(page, 200);
  await page.getByLabel("Search conversations").fill(" NUMBER137x  question");
  await waitForTitles(page, 1);
  assert.deepEqual(await titles(page), ["Question 137"]);

  const file = await exported(page, "Export all");
  const { format, version, conversations } = JSON.parse(file);
  assert.deepEqual([format, version, conversations.length], ["pronghorn-chat", 1, 200]);
  assert.deepEqual(await page.evaluate(() => indexedDB.databases()), [{ name: "pronghorn", version: 1 }]);

  page.on("dialog", (dialog) => dialog.accept());
  await press(page, "Delete Question 137");
  await page.getByText("Nothing matches.").waitFor();
  await importFile(page, Buffer.from(`\ufeff${file}`.replaceAll("\n", "\r\n"), "utf16le"));
  await page.getByText("Imported 1 conversation, and had 199 already.").waitFor();
  const byId = (list) => list.toSorted((a, b) => a.id.localeCompare(b.id));
  assert.deepEqual(byId(JSON.parse(await exported(page, "Export all")).conversations), byId(conversations));

  const partlyWrong = exportFile([STORED[0], { messages: [{ role: "user", content: 7 }] }]);
  for (const [contents, cause] of [
    [partlyWrong, "conversations[1].messages[0].content is not text"],
    [{ ...exportFile([]), version: 2 }, "it has version 2, and this page reads 1"],
  ]) {
    await importFile(page, Buffer.from(JSON.stringify(contents)));
    await page.getByText(`Nothing was imported from chats.json: ${cause}.`).waitFor();
  }
  await page.reload();
  await waitForTitles(page, 200);
});

test("a full store is reported, and loses nothing that was saved", async (t) => {
  const page = await openPage(t, browser, actor.url);
  const noise = (bytes) => randomBytes(bytes).toString("base64").replace(/.{60}/g, "$&\n");
  // The browser reads the quota at the first write, and then remembers it for a while.
  const devtools = await page.context().newCDPSession(page);
  await devtools.send("Storage.overrideQuotaForOrigin", { origin: actor.url, quotaSize: 300_000 });
  await page.reload();
  await importConversations(page, STORED.slice(0, 3));
  await send(page, "Kept");
  await answered(page);
  const saved = JSON.parse(await exported(page, "Export all")).conversations;

  const tooMuch = noise(600_000);
  await importFile(page, Buffer.from(JSON.stringify(exportFile([STORED[5], { system: tooMuch, messages: [] }]))));
  await page.getByText("Nothing was imported from chats.json: The browser's storage is full.").waitFor();
  await page
    .locator("#attach-files")
    .setInputFiles({ name: "a.txt", mimeType: "text/plain", buffer: Buffer.from(tooMuch) });
  await page.getByLabel("Remove a.txt").waitFor();
  await send(page, "Too much");
  await answered(page, 2);
  await page.getByText("The browser's storage is full, so the latest messages are only in this tab.").waitFor();

  await press(page, "New chat");
  await press(page, "Kept");
  await answered(page, 2);
  assert.equal(JSON.parse(await exported(page, "Export")).conversations[0].messages[2].attachments[0].text, tooMuch);
  const warnings = [];
  page.on("dialog", (dialog) => (warnings.push(dialog.type()), dialog.accept()));
  await page.reload();
  await waitForTitles(page, 4);
  assert.deepEqual(warnings, ["beforeunload"]);
  assert.deepEqual(JSON.parse(await exported(page, "Export all")).conversations, saved);
});

test("two tabs that add to one conversation keep both versions", async (t) => {
  const first = await openPage(t, browser, actor.url);
  await send(first, "Shared");
  await answered(first);
  const second = await first.context().newPage();
  await second.goto(first.url());
  await answered(second);
  await send(second, "From the second");
  await answered(second, 2);
  await send(first, "From the first");
  await first.getByText("Another tab changed this conversation").waitFor();
  await answered(first, 2);
  await waitForTitles(second, 2);
  const { conversations } = JSON.parse(await exported(second, "Export all"));
  assert.deepEqual(
    conversations.map(({ messages }) => messages[2].content),
    ["From the first", "From the second"],
  );
});

test("a store of a newer version is left alone, and the chat still works", async (t) => {
  const page = await openPage(t, browser, actor.url);
  await page.evaluate(() => new Promise((resolve) => (indexedDB.open("pronghorn", 2).onsuccess = resolve)));
  await page.reload();
  await page.getByText("written by a newer Pronghorn, so conversations are not saved.").waitFor();
  await send(page, "Hello");
  await answered(page);
  assert.equal(JSON.parse(await exported(page, "Export all")).conversations.length, 1);
});

test("the terminal loads the page's file, and the page imports the terminal's", async (t) => {
  const page = await openPage(t, browser, actor.url);
  await send(page, "From the page");
  await answered(page);
  const folder = mkdtempSync(join(tmpdir(), "chat"));
  t.after(() => rmSync(folder, { recursive: true }));
  writeFileSync(join(folder, "page.json"), await exported(page, "Export"));

  // `script` gives the command a terminal. On a dumb one it reads whole lines, so all of them can be typed at once.
  const command = `'${BINARY}' run --device cpu -n 2 -m '${TINY[1]}'`;
  const input = "/load page.json\nFrom the terminal\n/save terminal.json\n/exit\n";
  const env = { ...process.env, XDG_STATE_HOME: folder, TERM: "dumb" };
  execFileSync("script", ["--quiet", "--return", "--command", command, "log"], { cwd: folder, input, env });
  await importFile(page, readFileSync(join(folder, "terminal.json")));
  await waitForTitles(page, 2);
  await page.locator("#conversations .title").first().click();
  await answered(page, 2);
  assert.deepEqual(await page.locator(".bubble").allInnerTexts(), ["From the page", "From the terminal"]);
});
