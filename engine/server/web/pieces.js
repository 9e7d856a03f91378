// Cuts a long answer into pieces that are each Markdown by themselves. Only the last piece changes as text streams in,
// so the work for a token does not grow with the answer. A cut depends only on the text up to a fixed distance past
// it, so an answer looks the same streamed as it does when it is opened again.

import { Marked } from "./vendor/marked.js";

/**
 * @import { Token } from "./vendor/marked.js"
 *
 * @typedef {object} Cut
 * @property {number} length How much of the text the piece takes.
 * @property {string} opening What the next piece must start with to go on with the same block: a fence, or the head
 *   of a table.
 */

/** Characters in a piece that can be cut between blocks, list items, table rows or lines of code. */
export const USUAL_PIECE = 4000;
/** A single list item, quotation or line is kept whole up to this length. */
export const LONGEST_PIECE = 24_000;
const LONGEST_OPENING = 1000;

/** HTML is not recognised, so it is shown as the text that it is. */
export const markdown = new Marked({ gfm: true, tokenizer: { html: () => undefined, tag: () => undefined } });

/**
 * Where the first piece of `text` ends, or nothing if it takes all of it.
 * @param {string} opening The last cut's.
 * @param {string} text With line feeds for its line breaks.
 * @returns {Cut | undefined}
 */
export function firstCut(opening, text) {
  for (const size of [USUAL_PIECE, LONGEST_PIECE]) {
    if (text.length <= size) {
      return undefined;
    }
    const cut = cutAmong(opening, text.slice(0, text.lastIndexOf("\n", size - 1) + 1));
    if (cut && cut.length > 0 && cut.opening.length <= LONGEST_OPENING) {
      return cut;
    }
  }
  const start = text.slice(0, LONGEST_PIECE);
  const splitsLetter = /[\ud800-\udbff]$/.test(start);
  const length = start.lastIndexOf("\n") + 1 || start.lastIndexOf(" ") + 1 || LONGEST_PIECE - Number(splitsLetter);
  return { length, opening: isFence(opening) ? opening : "" };
}

/**
 * @param {string} opening
 * @returns {boolean}
 */
export function isFence(opening) {
  return /^ {0,3}(```|~~~)/.test(opening);
}

/**
 * @param {string} opening
 * @param {string} lines Whole lines.
 * @returns {Cut | undefined}
 */
function cutAmong(opening, lines) {
  const source = opening + lines;
  const blocks = blocksOf(source);
  const last = blocks.at(-1);
  if (!last) {
    return undefined;
  }
  const lineCount = (/** @type {Token} */ { raw }) => raw.trimEnd().split("\n").length;
  /** Leaves these last lines for the next piece, as the text to come may add to their block or change its kind. */
  const leave = (/** @type {number} */ count, next = "") => ({
    length: startOfLastLines(source, count) - opening.length,
    opening: next,
  });
  const firstLines = (/** @type {number} */ count) => `${last.raw.split("\n", count).join("\n")}\n`;

  if (blocks.length > 1) {
    return leave(lineCount(last));
  }
  if (last.type === "list") {
    return last.items.length > 1 ? leave(lineCount(last.items.at(-1))) : undefined;
  }
  if (last.type === "table") {
    return last.rows.length > 1 ? leave(1, firstLines(2)) : undefined;
  }
  if (last.type === "code" && !last.codeBlockStyle) {
    // The last line may be the closing fence, and the next piece needs a line of code before that.
    return lineCount(last) > 3 ? leave(2, firstLines(1)) : undefined;
  }
  return last.type === "paragraph" || last.type === "code" ? leave(1) : undefined;
}

/**
 * Without blank lines. None if they nest too deeply for the parser's stack.
 * @param {string} source
 * @returns {Token[]}
 */
function blocksOf(source) {
  try {
    return markdown.lexer(source).filter(({ type }) => type !== "space");
  } catch {
    return [];
  }
}

/**
 * Where the last `count` lines start, not counting blank ones at the very end.
 * @param {string} source
 * @param {number} count
 * @returns {number}
 */
function startOfLastLines(source, count) {
  const earlier = source.trimEnd().split("\n").slice(0, -count);
  return earlier.reduce((length, line) => length + line.length + 1, 0);
}
