// How the page shows answers and sends requests. The server is real, but the answers are scripted.

import assert from "node:assert/strict";
import { after, before, test } from "node:test";
import { answered, configure, importConversations, launchBrowser, listen, openPage, press, send } from "./harness.js";
import { startActor, startServer, TINY } from "./harness.js";
import { LINES, LONG_ANSWERS, STORED, streamLines } from "./long-answers.js";

let browser, server;
before(async () => ([browser, server] = await Promise.all([launchBrowser(), startServer(TINY)])));
after(() => Promise.all([browser.close(), server.stop()]));

async function stage(t, options) {
  const actor = await startActor(server);
  t.after(actor.stop);
  return { actor, page: await openPage(t, browser, actor.url, options) };
}

const clipboard = (page) => page.evaluate(() => navigator.clipboard.readText());

test("scripts, handlers, javascript: links and remote images run and fetch nothing", async (t) => {
  const fetched = [];
  const elsewhere = await listen((asked, reply) => (fetched.push(asked.url), reply.end()));
  t.after(elsewhere.stop);
  const markup = [
    "<script>window.ran = 1</script>",
    `<img src="${elsewhere.url}/img" onerror="window.ran = 1">`,
    '<svg onload="window.ran = 1"></svg> <a href="javascript:window.ran=1">tag</a>',
    `<iframe src="${elsewhere.url}/frame"></iframe> <link rel="stylesheet" href="${elsewhere.url}/css">`,
    `<style>body { background: url(${elsewhere.url}/style) }</style>`,
    `<meta http-equiv="refresh" content="0; url=/health"> <form id="composer"><input name="prompt"></form>`,
  ];
  const links = [
    "[one](javascript:window.ran=1) [two](JaVa&#83;cript:window.ran=1) <javascript:window.ran=1>",
    "[three](data:text/html,x) [four](/health) [five](//127.0.0.1:9) ![six](javascript:window.ran=1)",
    `![seven](${elsewhere.url}/image "a\\" onmouseover=\\"window.ran=1") ![eight][remote]`,
    `[remote]: ${elsewhere.url}/reference`,
    '```"><img/src=x/onerror=window.ran=1>\n</code></pre><script>window.ran = 1</script>\n```',
  ];
  const attack = [...markup, ...links].join("\n\n");
  const { actor, page } = await stage(t);
  actor.script = () => [{ reasoning_content: attack }, ...Array.from(attack, (content) => ({ content }))];
  await send(page, attack);
  await answered(page);

  for (const visit of ["streamed", "stored"]) {
    await page.locator("summary").click();
    await page.locator(".thinking .code").waitFor();
    assert.equal(await page.locator(".bubble").textContent(), attack);
    for (const view of await page.locator(".markdown").all()) {
      const text = await view.textContent();
      markup.forEach((line) => assert.ok(text.includes(line), `${visit}: ${line}`));
      const tags = await view.locator("*").evaluateAll((all) => all.map((node) => node.localName));
      assert.deepEqual([...new Set(tags)].sort(), ["a", "button", "code", "div", "p", "pre", "span"]);
      for (const link of await view.locator("a").evaluateAll((all) => all.map((a) => [a.href, a.rel, a.onmouseover]))) {
        assert.deepEqual([link[0].startsWith(elsewhere.url), link[1], link[2]], [true, "noopener noreferrer", null]);
      }
    }
    await page
      .getByText("one two")
      .last()
      .click({ position: { x: 5, y: 5 } });
    assert.equal(await page.evaluate(() => window.ran), undefined);
    await page.reload();
  }
  assert.deepEqual(fetched, []);
});

test("the content policy alone stops markup, inline scripts and other hosts", async (t) => {
  const fetched = [];
  const elsewhere = await listen((asked, reply) => (fetched.push(asked.url), reply.end()));
  t.after(elsewhere.stop);
  const page = await browser.newPage();
  t.after(() => page.close());
  await page.goto(server.url);
  const outcomes = await page.evaluate(async (url) => {
    const attempts = [
      async () => (document.body.innerHTML = "<b>markup</b>"),
      async () => (document.createElement("script").text = "window.ran = 1"),
      () => fetch(url, { mode: "no-cors" }),
      () => Object.assign(new Image(), { src: url }).decode(),
    ];
    return (await Promise.allSettled(attempts.map((attempt) => attempt()))).map(({ status }) => status);
  }, elsewhere.url);
  assert.deepEqual(outcomes, Array(4).fill("rejected"));
  assert.deepEqual(fetched, []);
});

test("thinking is folded, code is copied, and drafts show only when they are reported", async (t) => {
  const { actor, page } = await stage(t);
  const content = "Use **this**:\n\n```rust\nlet a = b < c && d;\n```\n\n3. three\n\n| n |\n|--:|\n| 1 |";
  actor.script = () => [{ reasoning_content: "Let me *see*." }, { content }];
  await send(page, "How?");
  const answer = await answered(page);
  assert.equal(await answer.locator(".thinking").innerText(), "Thinking");
  await answer.locator("summary").press("Enter");
  assert.equal(await answer.locator(".thinking em").innerText(), "see");
  assert.equal(await answer.locator("ol[start='3'], td[align=right]").count(), 2);
  await answer.locator(".code").getByText("Copy").click();
  assert.equal(await clipboard(page), "let a = b < c && d;");
  assert.match(await answer.locator(".stats").innerText(), /^123\.5 tokens\/s\n20 tokens\n.*\n3 of 10 cached$/);

  actor.timings = { draft_n: 40, draft_n_accepted: 31 };
  await send(page, "Again.");
  assert.match(await (await answered(page, 2)).locator(".stats").innerText(), /31 of 40 drafts accepted$/);
  assert.deepEqual(actor.requests[1].messages[1], { role: "assistant", content, reasoning_content: "Let me *see*." });
});

test("settings reach the request, and only those that are set", async (t) => {
  const { actor, page } = await stage(t);
  await press(page, "Settings");
  await page.getByLabel("Thinking").selectOption("off");
  await page.getByLabel("Theme").selectOption("dark");
  await press(page, "Save");
  await configure(page, { "System prompt": "Be brief.", Temperature: "0", "Top-p": "0.5" });
  await page.reload();
  await page.getByText("No conversations yet.").waitFor();
  await send(page, "Hello");
  await answered(page);
  assert.deepEqual(actor.requests[0], {
    temperature: 0,
    top_p: 0.5,
    chat_template_kwargs: { enable_thinking: false },
    messages: [
      { role: "system", content: "Be brief." },
      { role: "user", content: "Hello" },
    ],
    stream: true,
  });
  assert.equal(await page.evaluate(() => getComputedStyle(document.body).colorScheme), "dark");
});

test("text files are attached however they were saved, and images only if the server takes them", async (t) => {
  const { actor, page } = await stage(t);
  const attach = (name, mimeType, buffer) => page.locator("#attach-files").setInputFiles({ name, mimeType, buffer });
  const windows = "\ufeffcafé\r\n```\r\n";
  const saved = [Buffer.from("café\n```"), Buffer.from(windows), Buffer.from(windows, "utf16le")];
  for (const [index, buffer] of saved.entries()) {
    await attach("a.txt", "text/plain", buffer);
    await page.getByLabel("Remove a.txt").waitFor();
    await send(page, "Read it.");
    await answered(page, index + 1);
    assert.equal(actor.requests[index].messages.at(-1).content, "File: a.txt\n````\ncafé\n```\n````\n\nRead it.");
  }
  const picture = await page.screenshot({ clip: { x: 0, y: 0, width: 8, height: 8 } });
  for (const [name, type, buffer, cause] of [
    ["old.txt", "text/plain", Buffer.from("café", "latin1"), "it is not text in UTF-8 or UTF-16"],
    ["huge.txt", "text/plain", Buffer.alloc(9 << 20, "a"), "it is larger than 8 MiB"],
    ["a.png", "image/png", picture, "this server takes no images"],
  ]) {
    await attach(name, type, buffer);
    await page.getByText(`${name} cannot be attached: ${cause}.`).waitFor();
  }

  const amend = (more) => async (route) =>
    route.fulfill({ json: { ...(await (await route.fetch()).json()), ...more } });
  await page.route("**/props", amend({ modalities: { vision: true } }));
  await page.route("**/ui/status", amend({ expert_cache: { hits: 3, misses: 1 } }));
  await page.reload();
  await page.locator("#model", { hasText: "qwen3" }).waitFor();
  await attach("a.png", "image/png", picture);
  await page.getByLabel("Remove a.png").waitFor();
  await send(page, "Look.");
  await answered(page, 4);
  assert.deepEqual(actor.requests[3].messages.at(-1).content, [
    { type: "image_url", image_url: { url: `data:image/png;base64,${picture.toString("base64")}` } },
    { type: "text", text: "Look." },
  ]);
  await press(page, "Engine");
  assert.match(await page.locator("#figures div", { hasText: "Expert cache hits" }).innerText(), /75%/);
  await page.unrouteAll({ behavior: "ignoreErrors" });
});

test("a phone's width never scrolls sideways, and the keyboard reaches the conversations", async (t) => {
  const { actor, page } = await stage(t, { viewport: { width: 360, height: 700 } });
  const wide = "wide".repeat(60);
  actor.script = () => [{ content: `${wide}\n\n\`\`\`\n${wide}\n\`\`\`\n\n| ${wide} |\n|---|\n| a |` }];
  const overflowing = () =>
    page
      .locator("html, #scroller, #engine, #sidebar")
      .evaluateAll((all) => all.filter((a) => a.scrollWidth > a.clientWidth));
  await page.keyboard.type(wide);
  await page.keyboard.press("Enter");
  await answered(page);
  assert.deepEqual(await overflowing(), []);

  const tabTo = async (selector, key) => {
    for (let presses = 0; !(await page.evaluate((s) => document.activeElement.matches(s), selector)); presses++) {
      assert.ok(presses < 20, `${selector} cannot be reached`);
      await page.keyboard.press(key);
    }
    await page.keyboard.press("Enter");
    assert.deepEqual(await overflowing(), []);
  };
  await tabTo("#show-engine", "Shift+Tab");
  await tabTo("#open-sidebar", "Shift+Tab");
  await tabTo(".title", "Tab");
  await page.locator("#prompt:focus").waitFor();
});

for (const [name, lines] of Object.entries(LONG_ANSWERS)) {
  // `npm run bench` times the keys. This holds the cause of their speed: the work does not grow with the answer.
  test(`typing goes on beside 5,000 lines of ${name}, of which only the end is drawn again`, async (t) => {
    const { actor, page } = await stage(t);
    await importConversations(page, STORED);
    await page.evaluate(() => {
      const sanitize = window.DOMPurify.sanitize;
      window.longestRender = 0;
      window.DOMPurify.sanitize = (html, settings) => {
        window.longestRender = Math.max(window.longestRender, html.match(/line \d/g)?.length ?? 0);
        return sanitize(html, settings);
      };
    });
    const words = "Typed while the answer streams.";
    actor.script = async function* () {
      yield* streamLines(lines.slice(0, -1), LINES);
      await typing;
      yield { content: lines.at(-1) };
    };
    const typing = page
      .locator("[aria-busy=true] .speed")
      .waitFor()
      .then(() => page.keyboard.type(words, { delay: 30 }));
    await send(page, "Go on.");
    await answered(page);
    const isWhole = (last) => document.querySelector(".assistant").textContent.includes(last);
    await page.waitForFunction(isWhole, `line ${LINES}`);

    assert.equal(await page.locator("#prompt").inputValue(), words);
    const shown = (await page.locator(".assistant").innerText()).match(/(?<=line )\d+/g).map(Number);
    assert.deepEqual(
      shown,
      Array.from({ length: LINES }, (_, index) => index + 1),
    );
    const longest = await page.evaluate(() => window.longestRender);
    assert.ok(longest > 0 && longest < LINES / 10, `${longest} lines were drawn at once`);
    if (name === "code") {
      await page.locator(".code").getByRole("button").click();
      assert.equal(await clipboard(page), lines.slice(1, -1).join("\n"));
    }
  });
}
