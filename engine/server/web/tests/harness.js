// The real server and a real browser. The binary is the debug build, and the browser is Chromium from the PATH.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { createServer, request } from "node:http";
import { resolve } from "node:path";
import { createInterface } from "node:readline";
import { chromium } from "playwright-core";

const ROOT = resolve(import.meta.dirname, "../../../..");
export const BINARY = resolve(ROOT, process.env.CARGO_TARGET_DIR ?? "target", "debug/pronghorn");
export const TINY = ["-m", resolve(ROOT, "engine/cli/tests/fixtures/qwen3.gguf")];
export const SIGHTED = [
  ...["-m", resolve(ROOT, "engine/cli/tests/fixtures/vision-qwen35moe.gguf")],
  ...["--mmproj", resolve(ROOT, "engine/cli/tests/fixtures/vision.mmproj.gguf")],
];
export const PICTURES = resolve(ROOT, "engine/image/tests/fixtures");
export const SMOL = ["-hf", "HuggingFaceTB/SmolLM2-135M-Instruct"];
const PATIENCE_MS = 120_000;

/** Starts `pronghorn serve`, and waits until it has loaded its model. */
export async function startServer(flags, port = 0) {
  const server = spawnServer(flags, port);
  let log = "";
  for await (const line of createInterface(server.process.stderr)) {
    log += `${line}\n`;
    const url = line.match(/listening on (http:\/\/[\d.:]+)/)?.[1];
    if (url) {
      server.process.stderr.resume();
      return { ...server, url, port: new URL(url).port };
    }
  }
  throw new Error(`the server did not start:\n${log}`);
}

export function spawnServer(flags, port, variables = {}) {
  const line = ["serve", "--device", "cpu", "-t", "1", "--temp", "0", "--port", port, ...flags];
  const child = spawn(BINARY, line, { stdio: ["ignore", "ignore", "pipe"], env: { ...process.env, ...variables } });
  const exited = once(child, "exit");
  return { process: child, stop: () => (child.kill("SIGKILL"), exited) };
}

export function launchBrowser() {
  const executablePath = execFileSync("sh", ["-c", "command -v chromium"]).toString();
  return chromium.launch({ executablePath: executablePath.trim(), args: ["--disable-gpu", "--disable-quic"] });
}

/** A page with empty storage. The test fails if the page throws, or asks anything of another origin. */
export async function openPage(test, browser, url, options = {}) {
  const context = await browser.newContext({ permissions: ["clipboard-read", "clipboard-write"], ...options });
  context.setDefaultTimeout(PATIENCE_MS);
  const faults = [];
  context.on("weberror", (error) => faults.push(error.error().message));
  context.on("request", (asked) => new URL(asked.url()).origin === url || faults.push(asked.url()));
  context.on("console", (line) => /Content Security Policy|Trusted/.test(line.text()) && faults.push(line.text()));
  test.after(async () => {
    await context.close();
    assert.deepEqual(faults, []);
  });
  const page = await context.newPage();
  await page.goto(url);
  await page.getByText("No conversations yet.").waitFor({ state: "attached" });
  return page;
}

export const press = (page, name) => page.getByRole("button", { name, exact: true }).last().click();

export async function send(page, text) {
  await page.getByLabel("Message", { exact: true }).fill(text);
  await page.keyboard.press("Enter");
}

/** Waits until the last answer has ended and is saved, and returns it. */
export async function answered(page, count = 1) {
  const answer = page.locator(".assistant").nth(count - 1);
  await answer.and(page.locator("[aria-busy=false]")).waitFor();
  return answer;
}

export async function configure(page, fields) {
  await press(page, "Settings");
  for (const [label, value] of Object.entries(fields)) {
    await page.getByRole("dialog").getByLabel(label).fill(value);
  }
  await press(page, "Save");
}

export const exportFile = (conversations) => ({ format: "pronghorn-chat", version: 1, conversations });

export function importFile(page, buffer) {
  return page.locator("#import-file").setInputFiles({ name: "chats.json", mimeType: "application/json", buffer });
}

export async function importConversations(page, conversations) {
  await importFile(page, Buffer.from(JSON.stringify(exportFile(conversations))));
  await page.getByText(`Imported ${conversations.length} conversation`).waitFor();
  await press(page, "Dismiss");
}

export async function exported(page, name) {
  const [download] = await Promise.all([page.waitForEvent("download"), press(page, name)]);
  return Buffer.concat(await (await download.createReadStream()).toArray());
}

export async function listen(handler) {
  const server = createServer(handler).listen(0, "127.0.0.1");
  await once(server, "listening");
  const stop = () => (server.close(), server.closeAllConnections());
  return { url: `http://127.0.0.1:${server.address().port}`, stop };
}

/**
 * Stands before a real server and passes everything on, but for chat completions, which no small model would write as
 * a test needs them. `script` makes the deltas of each, and `requests` gets their bodies.
 */
export async function startActor(server) {
  const actor = { requests: [], script: () => [{ content: "Yes." }], timings: {} };
  const listener = await listen(async (asked, reply) => {
    if (asked.url !== "/v1/chat/completions") {
      const onward = request(server.url + asked.url, { method: asked.method }, (answer) => {
        answer.pipe(reply.writeHead(answer.statusCode, answer.headers));
      });
      asked.pipe(onward).on("error", () => reply.destroy());
      return;
    }
    actor.requests.push(JSON.parse(Buffer.concat(await asked.toArray())));
    const event = (chunk) => reply.write(`data: ${JSON.stringify(chunk)}\n\n`);
    reply.writeHead(200, { "Content-Type": "text/event-stream" }).flushHeaders();
    for await (const delta of actor.script()) {
      event({ choices: [{ delta, finish_reason: null }] });
    }
    const timings = { cache_n: 3, prompt_n: 7, predicted_n: 20, predicted_per_second: 123.45, ...actor.timings };
    event({ choices: [{ delta: {}, finish_reason: "stop" }], timings });
    reply.end("data: [DONE]\n\n");
  });
  return Object.assign(actor, listener);
}
