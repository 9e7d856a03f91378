// The load under which typing must stay smooth, for its test and its benchmark.

import { setTimeout as sleep } from "node:timers/promises";

export const LINES = 5000;
const numbered = (line) => Array.from({ length: LINES }, (_, index) => line(index + 1));

/** Each has the words `line N` on its Nth line. */
export const LONG_ANSWERS = {
  code: ["```python", ...numbered((n) => `    print("line ${n}", x < ${n})`), "```"],
  list: numbered((n) => `${n}. This is **line ${n}** of a list`),
  table: ["| Text | Number |", "|---|--:|", ...numbered((n) => `| line ${n} | \`${n}\` |`)],
  paragraph: numbered((n) => `This is *line ${n}* of a paragraph`),
  prose: numbered((n) => [`## line ${n}`, `Some *text* in line ${n}.\n`, `- line ${n}`, `> line ${n}\n`][n % 4]),
};

export const STORED = Array.from({ length: 200 }, (_, index) => ({
  messages: [
    { role: "user", content: `Question ${index}` },
    { role: "assistant", content: `Answer number${index}x. ${"Some words. ".repeat(500)}` },
  ],
}));

export async function* streamLines(lines, linesASecond) {
  const start = performance.now();
  for (const [index, line] of lines.entries()) {
    const early = start + (1000 * index) / linesASecond - performance.now();
    if (early > 0) {
      await sleep(early);
    }
    yield { content: `${line}\n` };
  }
}
