// The page in a browser, against the real server with nothing in between.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { answered, configure, launchBrowser, listen, openPage, press, send } from "./harness.js";
import { SMOL, spawnServer, startServer, TINY } from "./harness.js";

let browser;
before(async () => (browser = await launchBrowser()));
after(() => browser.close());

async function serve(t, flags, port) {
  const server = await startServer(flags, port);
  t.after(server.stop);
  return server;
}

const status = async (server) => (await fetch(`${server.url}/ui/status`)).json();
const typed = (page) => page.getByLabel("Message", { exact: true }).inputValue();

/** Adds these fields to the page's next chat completion, on its way to the server. */
function amendNextRequest(page, fields) {
  const amend = (route) => route.continue({ postData: { ...route.request().postDataJSON(), ...fields } });
  return page.route("**/v1/chat/completions", amend, { times: 1 });
}

/** Starts an answer that would go on to the end of the context, and waits for its first tokens. */
async function startEndlessAnswer(page) {
  await amendNextRequest(page, { ignore_eos: true });
  await send(page, "Write a story about a fox.");
  await page.locator("[aria-busy=true] .speed").waitFor();
}

test("a conversation is sent, stopped, edited, regenerated and found again after a reload", async (t) => {
  const server = await serve(t, SMOL);
  const page = await openPage(t, browser, server.url);
  await configure(page, { "Max tokens": "12" });
  await send(page, "What is the capital of France?");
  const first = await answered(page);
  assert.match(await first.locator(".markdown").last().innerText(), /Paris/);
  assert.match(
    await first.locator(".stats").innerText(),
    /^[\d.]+ tokens\/s\n\d+ tokens\nfirst token in [\d,]+ ms\n0 of \d+ cached$/,
  );
  assert.equal(await typed(page), "");

  await configure(page, { "Max tokens": "" });
  await startEndlessAnswer(page);
  await press(page, "Stop");
  assert.equal(await (await answered(page, 2)).locator(".ending").innerText(), "Stopped.");
  while ((await status(server)).running > 0) {
    await page.waitForTimeout(50);
  }
  const stopped = await status(server);
  assert.ok(stopped.predicted_tokens < stopped.context / 2, "the server must stop too");

  await configure(page, { "Max tokens": "12" });
  await press(page, "Edit");
  await page.getByLabel("Edited message").fill("And of Italy?");
  await press(page, "Send edit");
  await page.locator(".assistant[aria-busy=false]", { hasText: "Rome" }).waitFor();
  const generated = (await status(server)).predicted_tokens;
  const old = await page.locator(".assistant").last().elementHandle();
  await press(page, "Regenerate");
  await old.waitForElementState("hidden");
  assert.match(await (await answered(page, 2)).locator(".stats").innerText(), /\n[1-9]\d+ of \d+ cached/);
  assert.ok((await status(server)).predicted_tokens > generated);

  const shown = await page.locator("#messages").innerText();
  await page.getByLabel("Message", { exact: true }).fill("half a thought");
  await page.reload();
  await answered(page, 2);
  assert.equal(await page.locator("#messages").innerText(), shown);
  assert.deepEqual(await page.locator(".bubble").allInnerTexts(), ["What is the capital of France?", "And of Italy?"]);
  assert.equal(await typed(page), "half a thought");
  await press(page, "New chat");
  await page.getByText("What shall we talk about?").waitFor();
  await press(page, "What is the capital of France?");
  await answered(page, 2);
});

test("a long prompt shows its progress", async (t) => {
  const server = await serve(t, [...SMOL, "-ub", "32"]);
  const page = await openPage(t, browser, server.url);
  await send(page, "word ".repeat(6000));
  const figures = async () => {
    const text = await page.getByText(/^Reading the prompt: [1-9][\d,]* of [\d,]+ tokens$/).innerText();
    return text.match(/[\d,]+/g).map((figure) => Number(figure.replace(",", "")));
  };
  const [read, total] = await figures();
  assert.ok(read % 32 === 0 && read < total && total > 6000 && total < 6050, `${read} of ${total}`);
  await page.waitForFunction((share) => document.querySelector("progress").value > share, read / total);
  await page.keyboard.press("Escape");
  await page.getByText("Stopped.").waitFor();
});

test("a key is asked for, a wrong one is refused, and the right one is remembered", async (t) => {
  const server = await serve(t, [...TINY, "-n", "4", "--api-key", "sesame"]);
  assert.equal((await fetch(`${server.url}/ui/status`)).status, 401);
  const page = await openPage(t, browser, server.url);
  await page.locator("#connection").getByText("This server needs an API key.").waitFor();
  await send(page, "hello");
  await page.getByText("This server needs an API key. Nothing was sent.").waitFor();

  await page.getByLabel("API key").fill("wrong");
  await press(page, "Use key");
  await page.getByText("The server refused this API key.").waitFor();
  await page.getByLabel("API key").fill(" sesame ");
  await page.keyboard.press("Enter");
  await page.locator("#connection").waitFor({ state: "hidden" });
  assert.equal(await typed(page), "hello");
  await page.keyboard.press("Enter");
  await answered(page);

  await page.reload();
  await page.locator("#model", { hasText: "qwen3" }).waitFor();
  await press(page, "Settings");
  await press(page, "Forget API key");
  await page.getByText("This server needs an API key.").waitFor();
});

test("the page survives a server that dies in an answer, loads, and comes back", async (t) => {
  const server = await serve(t, SMOL);
  const page = await openPage(t, browser, server.url);
  await startEndlessAnswer(page);
  await server.stop();
  const partial = await answered(page);
  assert.equal(await partial.locator(".ending").innerText(), "The answer was interrupted.");
  assert.notEqual(await partial.locator(".markdown").last().innerText(), "");
  await page.getByText("The server cannot be reached. This page keeps trying").waitFor();
  await send(page, "Go on.");
  await page.getByText("The server cannot be reached. Nothing was sent.").waitFor();

  // A hub that never answers holds the server in its loading.
  const hub = await listen(() => {});
  t.after(hub.stop);
  const loading = spawnServer(["-hf", "owner/model"], server.port, { HF_ENDPOINT: hub.url, HF_HUB_OFFLINE: "0" });
  t.after(loading.stop);
  await page.getByText("The server is loading its model.").waitFor();
  await loading.stop();

  await serve(t, [...TINY, "-n", "4"], server.port);
  await page.locator("#model", { hasText: "qwen3" }).waitFor();
  assert.ok(await page.locator("#connection").isHidden());
  assert.equal(await typed(page), "Go on.");
  await press(page, "Send");
  await answered(page, 2);
});

test("a full context is said plainly, and keeps what was typed", async (t) => {
  const server = await serve(t, [...TINY, "-c", "64"]);
  const page = await openPage(t, browser, server.url);
  await send(page, "hello");
  assert.match(await (await answered(page)).locator(".ending").innerText(), /^The context is full/);
  await send(page, "and more");
  await page.getByText(/out of context: it has \d+ tokens, and the server has room for 64\./).waitFor();
  assert.equal(await typed(page), "and more");
  assert.equal(await page.locator(".message").count(), 2);
});

test("the engine's view shows the memory plan, and draws the ladder", async (t) => {
  const server = await serve(t, [...TINY, "-np", "32", "-c", "8192", "--metrics"]);
  const page = await openPage(t, browser, server.url);
  await press(page, "Engine");
  await page.getByText("device: CPU, 1 threads").waitFor();
  const cache = ((await status(server)).memory.cache / 2 ** 20).toLocaleString("en", { maximumFractionDigits: 1 });
  assert.match(await page.locator("#memory").innerText(), new RegExp(`KV cache\n${cache} MiB`));
  assert.equal(await page.getByText("Expert cache hits").count(), 0);

  await press(page, "Measure");
  await page.getByText("Each request wrote 64 tokens after a short prompt.", { exact: true }).waitFor();
  // A redraw detaches the bars, so they are found and measured in one step.
  const heights = await page
    .locator("#ladder-chart")
    .evaluate((chart) => [...chart.querySelectorAll(".bar")].map((bar) => bar.getBBox().height));
  assert.ok(heights.length === 4 && heights.every((height) => height > 0), String(heights));
  assert.equal((await status(server)).predicted_tokens, (1 + 4 + 16 + 32) * (64 + 2));
  const metrics = await (await fetch(`${server.url}/metrics`)).text();
  assert.ok(Number(metrics.match(/^llamacpp:n_busy_slots_per_decode (.*)/m)[1]) > 10, "the requests must run at once");
  await page.getByRole("img", { name: /over the last 120 seconds, at most [1-9]/ }).waitFor();
});

test("a hostile answer from the model itself runs and fetches nothing", async (t) => {
  const server = await serve(t, TINY);
  const page = await openPage(t, browser, server.url);
  const attack = "<script>ran=1</script><img src=x onerror=ran=1> [a](javascript:ran=1) ![b](http://127.0.0.1:9/b)";
  await amendNextRequest(page, { json_schema: { const: attack } });
  await send(page, "hi");
  const content = (await answered(page)).locator(".markdown").last();
  assert.equal(await content.innerText(), '"<script>ran=1</script><img src=x onerror=ran=1> a Image: b"');
  assert.equal(await page.evaluate(() => window.ran), undefined);
});

test("--no-webui takes away the page and its figures", async (t) => {
  const server = await serve(t, [...TINY, "--no-webui"]);
  for (const path of ["/", "/ui/main.js", "/ui/status"]) {
    assert.equal((await fetch(server.url + path)).status, 404);
  }
});
