// A signal as a lane for each channel, each on its own marked scale, over one axis. It stretches with the page.

import { element } from "../dom.js";

const SVG = "http://www.w3.org/2000/svg";
const HEIGHT = 1000; // of a lane, in its own units

/** A lane has a name, and the lowest and the highest value at each point. A tick is `at` a share of the width. */
export function plot({ lanes, ticks, axis, backdrop }) {
  const area = element("div", { className: "lanes" }, ...backdrop, ...lanes.map(lane));
  const marks = ticks.map(({ at, text }) => place(element("span", {}, text), at));
  const made = element("div", { className: "plot" }, area, element("div", { className: "ticks" }, ...marks), element("p", { className: "axis" }, axis));
  made.style.setProperty("--lanes", lanes.length);
  return made;
}

/** Put an element between two shares of its parent's width. */
export function place(placed, from, to) {
  placed.style.left = `${100 * from}%`;
  if (to !== undefined) placed.style.width = `${100 * (to - from)}%`;
  return placed;
}

/** Up to about `count` round numbers between two others. */
export function roundTicks(first, last, count, leastStep = 0) {
  const rough = Math.max((last - first) / count, leastStep);
  if (!(rough > 0)) return [first];
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  const lowest = Math.ceil(first / step);
  return Array.from({ length: Math.floor(last / step) - lowest + 1 }, (_, index) => Number(((lowest + index) * step).toPrecision(15)));
}

function lane({ name, low, high }) {
  const known = [...low, ...high].filter((value) => value !== null);
  const [bottom, top] = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0] ?? 0));
  const y = (value) => Math.round(top === bottom ? HEIGHT / 2 : (HEIGHT * (top - value)) / (top - bottom));
  // The line is lifted where a value is missing.
  const moves = low.map((value, x) => (value === null ? "" : `${(low[x - 1] ?? null) === null ? "M" : "L"}${x} ${y(value)}V${y(high[x])}`));
  const [svg, line] = ["svg", "path"].map((tag) => document.createElementNS(SVG, tag));
  svg.setAttribute("viewBox", `-0.5 0 ${low.length} ${HEIGHT}`);
  svg.setAttribute("preserveAspectRatio", "none");
  line.setAttribute("d", moves.join(""));
  svg.append(line);
  const scale = element("div", { className: "scale" }, ...[top, bottom].map((value) => element("span", {}, short(value, top - bottom))));
  return element("div", { className: "lane" }, svg, scale, element("span", { className: "channel" }, name));
}

/** Write as few digits as tell the two ends of a scale apart. */
function short(value, range) {
  const extraDigits = range && value ? Math.max(0, Math.floor(Math.log10(Math.abs(value) / range))) : 0;
  const rounded = Number(value.toPrecision(Math.min(8, 2 + extraDigits)));
  return String(rounded).length > 7 && !extraDigits ? rounded.toExponential(1) : String(rounded);
}
