// One answer on its way from the server.

import { chunksOf, getStatus, request } from "./api.js";
import { watchPrompt } from "./progress.js";

/**
 * @import { Chunk, Timings } from "./api.js"
 * @import { Message, Stats } from "./conversation.js"
 * @import { Progress } from "./progress.js"
 */

const MS_PER_SECOND = 1000;

export class Generation {
  /**
   * Filled in as the stream goes. It counts as interrupted until it has ended, which a reload then shows rightly.
   * @type {Message}
   */
  answer = { role: "assistant", content: "", ending: "interrupted" };
  /** @type {Progress | undefined} */
  progress;
  #stop = new AbortController();
  #promptRead = new AbortController();
  #sentAt = 0;
  #firstTokenAt = 0;
  #chunks = 0;
  #context = 0;
  /** @type {Response | undefined} */
  #response;

  stop() {
    this.#stop.abort();
  }

  /** @returns {boolean} */
  get wasStopped() {
    return this.#stop.signal.aborted;
  }

  /**
   * Resolves once the server has taken the request, and throws if it does not.
   * @param {object} body
   */
  async start(body) {
    const { signal } = this.#stop;
    const before = await getStatus(signal);
    this.#context = before.context;
    this.#sentAt = performance.now();
    this.#response = await request("v1/chat/completions", { ...body, stream: true }, signal);
    void watchPrompt(body, before, this.#promptRead.signal, (progress) => (this.progress = progress));
  }

  /** Reads the stream to its end. Throws if it breaks off, unless by `stop`. */
  async finish() {
    let wasCut = false;
    try {
      for await (const chunk of this.#response ? chunksOf(this.#response) : []) {
        this.#take(chunk);
        wasCut ||= chunk.choices?.[0]?.finish_reason === "length";
      }
      const { prompt = 0, tokens = 0 } = this.answer.stats ?? {};
      const limit = prompt + tokens >= this.#context ? "context" : "limit";
      this.answer.ending = wasCut ? limit : undefined;
    } catch (error) {
      if (!this.wasStopped) {
        throw error;
      }
      this.answer.ending = "stopped";
    } finally {
      this.#promptRead.abort();
    }
  }

  /** @param {Chunk} chunk */
  #take({ choices, timings }) {
    const now = performance.now();
    const delta = choices?.[0]?.delta;
    this.answer.content += delta?.content ?? "";
    if (delta?.reasoning_content) {
      this.answer.reasoning = (this.answer.reasoning ?? "") + delta.reasoning_content;
    }
    this.#chunks += 1;
    if (this.#chunks === 1) {
      this.#firstTokenAt = now;
      this.#promptRead.abort();
    }
    // Until the server's own timings come at the end, a chunk counts as a token.
    const seconds = (now - this.#firstTokenAt) / MS_PER_SECOND;
    const measured = { tokens: this.#chunks, speed: seconds > 0 ? (this.#chunks - 1) / seconds : 0 };
    this.answer.stats = { firstTokenMs: this.#firstTokenAt - this.#sentAt, ...(timings ? statsOf(timings) : measured) };
  }
}

/**
 * @param {Timings} timings
 * @returns {Stats}
 */
function statsOf(timings) {
  return {
    speed: timings.predicted_per_second,
    tokens: timings.predicted_n,
    prompt: timings.prompt_n + timings.cache_n,
    cached: timings.cache_n,
    drafted: timings.draft_n,
    accepted: timings.draft_n_accepted,
  };
}
