// How far the server has come through a long prompt.
//
// The server counts the prompt tokens of all requests together. That is exact for a request that runs alone, and is
// shown as an estimate once another has been seen.

import { getStatus, requestJson } from "./api.js";
import { counted, formatNumber } from "./dom.js";

/**
 * @import { Status } from "./api.js"
 * @typedef {{ text: string, share: number }} Progress
 */

/** A prompt that is read sooner than this shows no progress, and costs no more requests. */
const INTERVAL_MS = 300;

/**
 * Reports until `signal` aborts.
 * @param {object} body Of the chat completion.
 * @param {Status} before From just before it was sent.
 * @param {AbortSignal} signal
 * @param {(progress: Progress) => void} report
 */
export async function watchPrompt(body, before, signal, report) {
  const pause = () => new Promise((resolve) => setTimeout(resolve, INTERVAL_MS));
  const tokensRead = (/** @type {Status} */ status) => status.prompt_tokens + status.cached_tokens;
  try {
    await pause();
    /** @type {{ input_tokens: number }} */
    const { input_tokens: tokens } = await requestJson("v1/chat/completions/input_tokens", body, signal);
    let isShared = false;
    for (;;) {
      const status = await getStatus(signal);
      const others = status.running + status.waiting - 1;
      isShared ||= others > 0;
      const read = Math.min(tokensRead(status) - tokensRead(before), tokens);
      const figures = `${isShared ? "about " : ""}${formatNumber(read)} of ${counted(tokens, "token")}`;
      const company = others > 0 ? `, beside ${counted(others, "other request")}` : "";
      report({ text: `Reading the prompt: ${figures}${company}`, share: read / tokens });
      await pause();
    }
  } catch {
    // The first token has come, or the server has failed, which the answer's own stream reports.
  }
}
