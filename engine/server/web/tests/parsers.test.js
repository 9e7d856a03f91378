// Seeded properties of the page's parsers, which need no browser.

import assert from "node:assert/strict";
import { test } from "node:test";
import { fromFile, titleOf, toFile, toRequest } from "../conversation.js";
import { firstCut, LONGEST_PIECE, markdown } from "../pieces.js";

/** Returns a function that draws a whole number below its argument. */
function seeded(seed) {
  let state = seed;
  return (bound) => (state = (state * 48271) % 2147483647) % bound;
}

/** The source of each piece, and where it ends in the text. */
function piecesOf(text) {
  const pieces = [];
  for (let start = 0, opening = ""; ;) {
    const cut = firstCut(opening, text.slice(start));
    const end = cut ? start + cut.length : text.length;
    pieces.push({ source: opening + text.slice(start, end), end });
    if (!cut) {
      return pieces;
    }
    assert.ok(cut.length > 0 && cut.length <= LONGEST_PIECE);
    [start, opening] = [end, cut.opening];
  }
}

/** Each marked word, with the tags around it. */
function meaning(sources) {
  const words = [];
  for (const source of sources) {
    const open = [];
    for (const [, closes, tag, word] of markdown.parse(source).matchAll(/<(\/?)(\w+)[^>]*>|(w\d+)/g)) {
      if (word) {
        // A list is loose, with paragraphs in its items, by the part of it that is in the piece.
        words.push(`${open.filter((tag) => tag !== "p").join(" ")} ${word}`);
      } else if (closes) {
        open.pop();
      } else if (tag !== "hr" && tag !== "br") {
        open.push(tag);
      }
    }
  }
  return words;
}

function randomAnswer(below) {
  let count = 0;
  const word = () => `w${count++}`;
  const lines = (line, most = 600) => Array.from({ length: 1 + below([3, most][below(2)]) }, line).join("\n");
  const code = () => lines(() => [`  # ${word()}`, "", `- ${word()}`, `**${word()}**`][below(4)]);
  const blocks = [
    () => lines(() => `${word()} and **${word()}**`),
    () => `## ${word()}`,
    () => `\`\`\`js\n${code()}\n\`\`\``,
    () => `~~~~\n\`\`\`\n${code()}\n~~~~`,
    () => lines(() => [`- ${word()}`, `- ${word()}\n  - ${word()}`, `- ${word()}\n`][below(3)]),
    () => `1. ${word()}\n   \`\`\`\n${lines(() => `   ${word()} *${word()}*`)}\n   \`\`\`\n2. ${word()}`,
    () => `| a | b |\n|---|---|\n${lines(() => `| ${word()} | \`${word()}\` |`)}`,
    () => lines(() => `> ${word()}`),
  ];
  return Array.from({ length: 12 }, () => blocks[below(blocks.length)]()).join("\n\n");
}

test("an answer in pieces means what it does whole, and is cut in the same places as it streams", () => {
  for (let seed = 1; seed <= 100; seed++) {
    const below = seeded(seed);
    const text = randomAnswer(below);
    const pieces = piecesOf(text);
    assert.deepEqual(meaning(pieces.map(({ source }) => source)), meaning([text]), `seed ${seed}`);
    const settled = piecesOf(text.slice(0, below(text.length))).slice(0, -1);
    assert.deepEqual(settled, pieces.slice(0, settled.length), `seed ${seed}`);
  }
});

test("any text is cut into bounded pieces, between letters", () => {
  const scraps = ["\n", "\n\n", "```", "~~~", "- ", "1. ", "|", "|-|", "    ", "\t", "[a]: b", "===", "🦌", "x", " "];
  for (let seed = 1; seed <= 60; seed++) {
    const below = seeded(seed);
    const run = () => scraps[below(scraps.length)].repeat(below(40) === 0 ? below(300) : 1);
    const long = ["🦌", "\n", "word "][seed % 3].repeat(30_000);
    const text = `${Array.from({ length: 1000 }, run).join("")}x${long}`;
    assert.ok(
      piecesOf(text).every(({ source }) => source.isWellFormed()),
      `seed ${seed}`,
    );
  }
});

test("a file comes back as it was exported, and a damaged one is refused by name or is fit to use", () => {
  const attachments = [
    { name: "a.txt", text: "b" },
    { name: "a.png", image: "data:image/png;base64,AA==" },
  ];
  const messages = [
    { role: "user", content: "🦌".repeat(99), attachments },
    { role: "assistant", content: "c", reasoning: "d", stats: { speed: 1.5, tokens: 2 }, ending: "stopped" },
  ];
  const conversations = [{ id: "one", updated: 5, system: "s", messages }];
  assert.deepEqual(fromFile(toFile(conversations)), conversations);
  assert.equal(titleOf(conversations[0]), "🦌".repeat(80));

  const wrong = [null, 7, "http://127.0.0.1:9/a.png", [], [null], {}, true, undefined];
  const below = seeded(22);
  for (let round = 0; round < 2000; round++) {
    const damage = (_, value) => (below(30) === 0 ? wrong[below(wrong.length)] : value);
    const text = JSON.stringify(JSON.parse(toFile(conversations)), damage) ?? "null";
    let loaded = [];
    try {
      loaded = fromFile(text);
    } catch (error) {
      assert.match(error.message, /^(it|the file|conversations\S*) (is not|is neither|has version) /);
    }
    for (const conversation of loaded) {
      assert.ok(titleOf(conversation).length > 0);
      assert.doesNotMatch(JSON.stringify(toRequest(conversation.system, conversation.messages)), /"url":"http/);
    }
  }
});
