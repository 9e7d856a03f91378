// The server's routes. Paths are relative, so that the page works under a proxy's prefix.

import { Kept } from "./kept.js";

/**
 * @typedef {object} Status What `GET /ui/status` returns. The counts of tokens run from the server's start.
 * @property {string} model
 * @property {number} context
 * @property {number} slots
 * @property {number} running
 * @property {number} waiting
 * @property {number} prompt_tokens
 * @property {number} cached_tokens
 * @property {number} predicted_tokens
 * @property {{ total: number, active: number, cached: number }} pages
 * @property {string[]} placement
 * @property {Record<string, number> | null} memory Bytes, by what they hold.
 * @property {{ hits: number, misses: number }} [expert_cache]
 *
 * @typedef {object} Props
 * @property {{ params: Record<string, number> }} default_generation_settings
 * @property {{ vision: boolean }} modalities
 *
 * @typedef {object} Timings
 * @property {number} cache_n
 * @property {number} prompt_n
 * @property {number} predicted_n
 * @property {number} predicted_per_second
 * @property {number} [draft_n]
 * @property {number} [draft_n_accepted]
 *
 * @typedef {{ code: number, message: string, type?: string, n_prompt_tokens?: number, n_ctx?: number }} Failure
 *
 * @typedef {object} Chunk One event of a streamed chat completion.
 * @property {{ delta: { content?: string, reasoning_content?: string }, finish_reason: string | null }[]} [choices]
 * @property {Timings} [timings]
 * @property {Failure} [error]
 */

export const apiKey = new Kept("localStorage", "key", "the API key");

/** The server answered with an error. Anything else that a request throws means that it did not answer. */
export class Refusal extends Error {
  /** @param {Failure} failure */
  constructor(failure) {
    super(failure.message);
    this.failure = failure;
  }
}

/**
 * @param {string} path
 * @param {object | undefined} body With one, the request is a POST.
 * @param {AbortSignal} signal
 * @returns {Promise<Response>}
 */
export async function request(path, body, signal) {
  const headers = new Headers(body ? { "Content-Type": "application/json" } : {});
  if (apiKey.value) {
    headers.set("Authorization", `Bearer ${apiKey.value}`);
  }
  const method = body ? "POST" : "GET";
  const response = await fetch(path, { method, headers, body: body && JSON.stringify(body), signal });
  if (!response.ok) {
    // A proxy's error is not JSON.
    const reply = await response.json().catch(() => null);
    throw new Refusal({ message: `HTTP ${response.status}`, ...reply?.error, code: response.status });
  }
  return response;
}

/**
 * @template T
 * @param {string} path
 * @param {object | undefined} body
 * @param {AbortSignal} signal
 * @returns {Promise<T>}
 */
export async function requestJson(path, body, signal) {
  return (await request(path, body, signal)).json();
}

/**
 * @param {AbortSignal} signal
 * @returns {Promise<Status>}
 */
export function getStatus(signal) {
  return requestJson("ui/status", undefined, signal);
}

/**
 * The events of a streamed reply. One that breaks off before `[DONE]` throws.
 * @param {Response} response
 * @returns {AsyncGenerator<Chunk>}
 */
export async function* chunksOf(response) {
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (;;) {
    const text = (await reader?.read())?.value;
    if (text === undefined) {
      throw new Error("the stream ended early");
    }
    const lines = (unfinished + text).split("\n");
    unfinished = lines.pop() ?? "";
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice("data:".length).trim();
      if (data === "[DONE]") {
        return;
      }
      /** @type {Chunk} */
      const chunk = JSON.parse(data);
      if (chunk.error) {
        throw new Refusal(chunk.error);
      }
      yield chunk;
    }
  }
}
