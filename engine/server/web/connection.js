// Watches the server, says plainly when it cannot be used, and asks for its key.

import { apiKey, getStatus, Refusal, requestJson } from "./api.js";
import { byId, formatNumber } from "./dom.js";

/** @import { Props, Status } from "./api.js" */

const POLL_MS = 1000;
const PATIENCE_MS = 10_000;
const UNAUTHORIZED = 401;
const UNAVAILABLE = 503;

/**
 * A sentence for what a request threw.
 * @param {unknown} error
 * @returns {string}
 */
export function explain(error) {
  if (!(error instanceof Refusal)) {
    return "The server cannot be reached.";
  }
  const { code, message, n_prompt_tokens: tokens, n_ctx: context } = error.failure;
  if (code === UNAUTHORIZED) {
    return apiKey.value ? "The server refused this API key." : "This server needs an API key.";
  }
  if (code === UNAVAILABLE && message === "Loading model") {
    return "The server is loading its model.";
  }
  if (tokens && context) {
    return (
      `The conversation is out of context: it has ${formatNumber(tokens)} tokens, and the server has room for ` +
      `${formatNumber(context)}. Shorten the message, edit an earlier one or start a new chat.`
    );
  }
  return `The server said: ${message.replace(/\.$/, "")}.`;
}

export class Connection {
  /**
   * The last that were seen, even if the server has since gone.
   * @type {Status | undefined}
   */
  status;
  /** @type {Props | undefined} */
  props;
  /** @type {(status: Status) => void} */
  #onStatus;
  #isReady = false;

  /** @param {(status: Status) => void} onStatus */
  constructor(onStatus) {
    this.#onStatus = onStatus;
    byId("key-form", HTMLFormElement).addEventListener("submit", (event) => {
      event.preventDefault();
      const input = byId("key", HTMLInputElement);
      apiKey.value = input.value.trim();
      input.value = "";
      void this.#poll();
    });
    void this.#watch();
  }

  async #watch() {
    for (;;) {
      if (!document.hidden) {
        await this.#poll();
      }
      await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    }
  }

  async #poll() {
    const signal = AbortSignal.timeout(PATIENCE_MS);
    /** @type {Status} */
    let status;
    try {
      status = await getStatus(signal);
      if (!this.#isReady || status.model !== this.status?.model) {
        this.props = await requestJson("props", undefined, signal);
      }
    } catch (error) {
      const needsKey = error instanceof Refusal && error.failure.code === UNAUTHORIZED;
      this.#show(explain(error) + (needsKey ? "" : " This page keeps trying, and keeps what you type."), needsKey);
      return;
    }
    this.status = status;
    this.#show("", false);
    this.#onStatus(status);
  }

  /**
   * @param {string} problem Empty if there is none.
   * @param {boolean} needsKey
   */
  #show(problem, needsKey) {
    this.#isReady = problem === "";
    const keyForm = byId("key-form", HTMLFormElement);
    const isNewlyAsked = needsKey && keyForm.hidden;
    if (!needsKey && keyForm.contains(document.activeElement)) {
      byId("prompt", HTMLElement).focus();
    }
    keyForm.hidden = !needsKey;
    byId("connection", HTMLElement).hidden = this.#isReady;
    // A screen reader reads out every change, even to the same words.
    const text = byId("connection-text", HTMLElement);
    if (text.textContent !== problem) {
      text.textContent = problem;
    }
    const isTyping = document.activeElement instanceof HTMLTextAreaElement && document.activeElement.value !== "";
    if (isNewlyAsked && !isTyping) {
      byId("key", HTMLInputElement).focus();
    }
  }
}
