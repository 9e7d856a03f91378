// The two charts, drawn as SVG at their container's width so that their text keeps its size.

import { formatNumber } from "./dom.js";

const HEIGHT = 180;
const MARGIN = { top: 22, right: 8, bottom: 24, left: 48 };
const BASELINE = HEIGHT - MARGIN.bottom;
const LABEL_GAP = 6;
/** Of the room that each bar has. */
const BAR_SHARE = 0.6;

/**
 * @param {string} tag
 * @param {Record<string, string | number>} attributes
 * @param {(Element | string)[]} children
 * @returns {SVGElement}
 */
function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, String(value)));
  made.append(...children);
  return made;
}

/**
 * Draws the axis for these values, and then the shapes that `marks` makes.
 * @param {HTMLElement} container
 * @param {string} description For those who cannot see it.
 * @param {number[]} values
 * @param {(x: (share: number) => number, y: (value: number) => number) => SVGElement[]} marks
 */
function plot(container, description, values, marks) {
  const width = container.clientWidth;
  if (width === 0) {
    return;
  }
  const highest = Math.max(10, ...values);
  const magnitude = 10 ** Math.floor(Math.log10(highest));
  const top = magnitude * ([1, 2, 3, 4, 6, 8].find((step) => step * magnitude >= highest) ?? 10);
  const x = (/** @type {number} */ share) => MARGIN.left + share * (width - MARGIN.left - MARGIN.right);
  const y = (/** @type {number} */ value) => BASELINE - (value / top) * (BASELINE - MARGIN.top);
  const axis = [0, top / 2, top].flatMap((value) => [
    shape("line", { class: "grid", x1: x(0), x2: x(1), y1: y(value), y2: y(value) }),
    shape("text", { x: x(0) - LABEL_GAP, y: y(value), dy: "0.35em", "text-anchor": "end" }, formatNumber(value)),
  ]);
  const frame = { viewBox: `0 0 ${width} ${HEIGHT}`, height: HEIGHT, role: "img", "aria-label": description };
  container.replaceChildren(shape("svg", frame, ...axis, ...marks(x, y)));
}

/**
 * @param {number} x
 * @param {"start" | "middle" | "end"} anchor
 * @param {string} text
 * @returns {SVGElement}
 */
function footLabel(x, anchor, text) {
  return shape("text", { x, y: HEIGHT - LABEL_GAP, "text-anchor": anchor }, text);
}

/**
 * @param {HTMLElement} container
 * @param {{ secondsAgo: number, rate: number }[]} points Oldest first.
 * @param {number} seconds The span of the chart.
 */
export function drawHistory(container, points, seconds) {
  const rates = points.map(({ rate }) => rate);
  const description = `Tokens a second over the last ${seconds} seconds, at most ${formatNumber(Math.max(0, ...rates))}`;
  plot(container, description, rates, (x, y) => {
    const trace = points.map(({ secondsAgo, rate }) => [x(1 - secondsAgo / seconds), y(rate)]);
    const floor = [trace.at(-1), trace.at(0)].flatMap((point) => (point ? [[point[0], BASELINE]] : []));
    return [
      shape("polygon", { class: "area", points: [...trace, ...floor].join(" ") }),
      shape("polyline", { class: "trace", points: trace.join(" ") }),
      footLabel(x(0), "start", `${seconds} s ago`),
      footLabel(x(1), "end", "now"),
    ];
  });
}

/**
 * @param {HTMLElement} container
 * @param {{ requests: number, rate?: number }[]} rungs One that has not been measured has no rate.
 */
export function drawLadder(container, rungs) {
  const said = rungs.map(({ requests, rate }) => `${requests} at once: ${rate ? formatNumber(rate) : "not measured"}`);
  const rates = rungs.map(({ rate }) => rate ?? 0);
  plot(container, `Tokens a second. ${said.join("; ")}`, rates, (x, y) =>
    rungs.flatMap(({ requests, rate }, index) => {
      const middle = x((index + 0.5) / rungs.length);
      const width = ((x(1) - x(0)) / rungs.length) * BAR_SHARE;
      const label = footLabel(middle, "middle", String(requests));
      if (rate === undefined) {
        return [label];
      }
      return [
        label,
        shape("rect", { class: "bar", x: middle - width / 2, y: y(rate), width, height: BASELINE - y(rate), rx: 3 }),
        shape(
          "text",
          { class: "value", x: middle, y: y(rate) - LABEL_GAP, "text-anchor": "middle" },
          formatNumber(rate),
        ),
      ];
    }),
  );
}
