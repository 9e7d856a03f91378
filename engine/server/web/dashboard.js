// The live view of the engine.

import { drawHistory } from "./charts.js";
import { byId, element, formatNumber } from "./dom.js";
import { Ladder } from "./ladder.js";

/** @import { Status } from "./api.js" */

const HISTORY_SECONDS = 120;
const MS_PER_SECOND = 1000;
const MEBIBYTE = 2 ** 20;
const GIBIBYTE = 2 ** 30;
/** @type {Record<string, string>} */
const MEMORY_PARTS = {
  weights: "Weights",
  ngram_table: "N-gram table",
  cache: "KV cache",
  state: "Recurrent state",
  scratch: "Scratch",
};

/**
 * @param {number} bytes
 * @returns {string}
 */
function formatBytes(bytes) {
  return bytes < GIBIBYTE ? `${formatNumber(bytes / MEBIBYTE, 1)} MiB` : `${formatNumber(bytes / GIBIBYTE, 2)} GiB`;
}

/**
 * @param {number} part
 * @param {number} whole
 * @returns {string}
 */
function percent(part, whole) {
  return whole > 0 ? `${formatNumber((100 * part) / whole, 1)}%` : "–";
}

export class Dashboard {
  #view = byId("engine", HTMLElement);
  #ladder = new Ladder();
  /** @type {{ status: Status, seconds: number } | undefined} */
  #last;
  /** @type {{ seconds: number, rate: number }[]} */
  #history = [];

  constructor() {
    // This also fires when the view is shown.
    new ResizeObserver(() => this.#draw()).observe(this.#view);
  }

  /**
   * The history is kept while the view is hidden too.
   * @param {Status} status
   */
  record(status) {
    const seconds = performance.now() / MS_PER_SECOND;
    const generated = status.predicted_tokens - (this.#last?.status.predicted_tokens ?? 0);
    // The count falls when the server restarts.
    if (this.#last && generated >= 0 && seconds > this.#last.seconds) {
      this.#history.push({ seconds, rate: generated / (seconds - this.#last.seconds) });
    }
    this.#history = this.#history.filter((point) => seconds - point.seconds <= HISTORY_SECONDS);
    this.#last = { status, seconds };
    this.#draw();
  }

  #draw() {
    if (this.#view.hidden) {
      return;
    }
    const now = this.#last?.seconds ?? 0;
    const points = this.#history.map(({ seconds, rate }) => ({ secondsAgo: now - seconds, rate }));
    drawHistory(byId("speed-chart", HTMLElement), points, HISTORY_SECONDS);
    this.#ladder.draw();
    if (this.#last) {
      drawFigures(this.#last.status, points.at(-1)?.rate ?? 0);
      drawMemory(this.#last.status);
    }
  }
}

/**
 * @param {Status} status
 * @param {number} rate
 */
function drawFigures(status, rate) {
  const { pages, cached_tokens: cached, expert_cache: experts } = status;
  /** @type {Record<string, string>} */
  const figures = {
    "Tokens a second": formatNumber(rate),
    Running: `${status.running} of ${status.slots}`,
    Waiting: formatNumber(status.waiting),
    "KV cache in use": percent(pages.active, pages.total),
    "Kept for reuse": percent(pages.cached, pages.total),
    "Prefix cache hits": percent(cached, cached + status.prompt_tokens),
  };
  if (experts) {
    figures["Expert cache hits"] = percent(experts.hits, experts.hits + experts.misses);
  }
  const tiles = Object.entries(figures).map(([name, value]) =>
    element("div", {}, element("dt", {}, name), element("dd", {}, value)),
  );
  byId("figures", HTMLElement).replaceChildren(...tiles);
}

/** @param {Status} status */
function drawMemory({ memory, placement }) {
  const parts = Object.entries(memory ?? {}).filter(([, bytes]) => bytes > 0);
  const total = parts.reduce((sum, [, bytes]) => sum + bytes, 0);
  const cells = parts.flatMap(([name, bytes]) => {
    const share = element("div", { className: "share" });
    share.style.width = `${(100 * bytes) / total}%`;
    const size = element("span", { className: "size" }, formatBytes(bytes));
    return [element("span", {}, MEMORY_PARTS[name] ?? name), share, size];
  });
  const heading = element("p", {}, memory ? `${formatBytes(total)} in all.` : "This server reports none.");
  // The bars say what the line about memory does.
  const facts = placement.filter((line) => !line.startsWith("memory:")).map((line) => element("p", {}, line));
  byId("memory", HTMLElement).replaceChildren(
    heading,
    element("div", { className: "memory-parts" }, ...cells),
    ...facts,
  );
}
