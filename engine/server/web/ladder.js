// Measures how the server's speed grows with the number of requests.
//
// A browser opens only six connections to a host, so each rung is one batch of different prompts, which the server
// schedules as separate requests.

import { getStatus, requestJson } from "./api.js";
import { drawLadder } from "./charts.js";
import { explain } from "./connection.js";
import { byId, counted } from "./dom.js";

const RUNGS = [1, 4, 16, 32];
const TOKENS = 64;
/** An untimed round comes first, as a GPU prepares its launches for each size of batch on first use. */
const WARM_UP_TOKENS = 2;
const MS_PER_SECOND = 1000;

/**
 * @param {number} requests
 * @param {number} tokens For each.
 * @param {AbortSignal} signal
 * @returns {Promise<number>} Tokens generated a second, from sending the prompts to the last token.
 */
async function measure(requests, tokens, signal) {
  const prompt = Array.from({ length: requests }, (_, index) => `${index + 1}. Once upon a time`);
  const body = { prompt, max_tokens: tokens, ignore_eos: true, cache_prompt: false };
  const start = performance.now();
  /** @type {{ usage: { completion_tokens: number } }} */
  const { usage } = await requestJson("v1/completions", body, signal);
  return (usage.completion_tokens / (performance.now() - start)) * MS_PER_SECOND;
}

export class Ladder {
  #button = byId("ladder", HTMLButtonElement);
  #note = byId("ladder-note", HTMLElement);
  /** @type {number[]} */
  #rates = [];
  /** @type {AbortController | undefined} */
  #running;

  constructor() {
    this.#button.addEventListener("click", () => (this.#running ? this.#running.abort() : void this.#climb()));
  }

  draw() {
    const rungs = RUNGS.map((requests, index) => ({ requests, rate: this.#rates[index] }));
    drawLadder(byId("ladder-chart", HTMLElement), rungs);
  }

  async #climb() {
    this.#running = new AbortController();
    const { signal } = this.#running;
    this.#button.textContent = "Stop measuring";
    this.#rates = [];
    try {
      const { slots, running, waiting } = await getStatus(signal);
      for (const requests of RUNGS) {
        this.draw();
        this.#note.textContent = `Measuring ${counted(requests, "request")} at once…`;
        await measure(Math.min(requests, slots), WARM_UP_TOKENS, signal);
        this.#rates.push(await measure(requests, TOKENS, signal));
      }
      const notes = [
        `Each request wrote ${TOKENS} tokens after a short prompt.`,
        slots < Math.max(...RUNGS) && `This server runs ${slots} at once and queues the rest; -np raises that.`,
        running + waiting > 0 && "Other requests were running, which lowers these figures.",
      ];
      this.#note.textContent = notes.filter(Boolean).join(" ");
    } catch (error) {
      this.#note.textContent = signal.aborted ? "Stopped." : explain(error);
    }
    this.#running = undefined;
    this.#button.textContent = "Measure";
    this.draw();
  }
}
