// Images in the page, against the real server with a tiny model that takes them.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { after, before, test } from "node:test";
import { answered, launchBrowser, openPage, PICTURES, press, send, SIGHTED, startServer } from "./harness.js";

let browser;
before(async () => (browser = await launchBrowser()));
after(() => browser.close());

const picture = (name) => readFileSync(`${PICTURES}/${name}`);

test("an image is pasted, dropped or picked, reaches the model once, and is found again after a reload", async (t) => {
  const server = await startServer([...SIGHTED, "-n", "4", "--metrics"]);
  t.after(server.stop);
  const encoded = async () =>
    (await (await fetch(`${server.url}/metrics`)).text()).match(/^\S+_encoded_total (.*)/m)[1];
  const page = await openPage(t, browser, server.url);
  const pick = (name, mimeType, buffer) => page.locator("#attach-files").setInputFiles({ name, mimeType, buffer });
  await page.locator("#model", { hasText: "vision" }).waitFor();

  await page.evaluate(
    (bytes) => {
      const png = new Blob([new Uint8Array(bytes)], { type: "image/png" });
      return navigator.clipboard.write([new ClipboardItem({ "image/png": png })]);
    },
    [...picture("picture.png")],
  );
  await page.getByLabel("Message", { exact: true }).press("Control+V");
  await page.getByLabel("Remove image.png").waitFor();
  await page.keyboard.press("Enter");
  await answered(page);

  const dataTransfer = await page.evaluateHandle(
    (bytes) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], "dropped.webp", { type: "image/webp" }));
      return data;
    },
    [...picture("lossy.webp")],
  );
  await page.dispatchEvent("#chat", "drop", { dataTransfer });
  await page.getByLabel("Remove dropped.webp").waitFor();
  await pick("picked.jpg", "image/jpeg", picture("turned-6.jpg"));
  await page.getByLabel("Remove picked.jpg").waitFor();
  await send(page, "And these?");
  await answered(page, 2);
  assert.equal(await encoded(), "3");

  await page.reload();
  await answered(page, 2);
  const widths = (images) => Promise.all(images.map((image) => image.decode().then(() => image.naturalWidth)));
  assert.deepEqual(await page.locator("#messages img").evaluateAll(widths), [90, 90, 90]);

  await page.locator("#model", { hasText: "vision" }).waitFor();
  await pick("photo.heic", "image/heic", Buffer.alloc(9));
  await page.getByText("photo.heic cannot be attached: it is not a PNG, JPEG, WebP or GIF.").waitFor();
  await pick("cut.jpg", "image/jpeg", picture("baseline.jpg").subarray(0, 2000));
  await page.getByLabel("Remove cut.jpg").waitFor();
  await send(page, "And this?");
  await page.getByText("the JPEG is cut short. Nothing was sent.").waitFor();
  await press(page, "Remove cut.jpg");
  await press(page, "Send");
  await answered(page, 3);
  assert.equal(await encoded(), "3");
});
