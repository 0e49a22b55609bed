// What happened when: a recording's states as coloured stretches over its signal.

import { $, counted, element, percent } from "../dom.js";
import { channelName } from "./card.js";
import { place, plot, roundTicks } from "./plot.js";
import { dateAndClock, keyOf, nameOf, recordingAt, whenOf, windowNear, windowOf } from "./stretches.js";

const COLOURS = ["#2563eb", "#d97706", "#059669", "#9333ea", "#0891b2", "#92400e", "#65a30d", "#db2777", "#6366f1", "#0f766e"];
const LETTER_PIXELS = 7;

export class Timeline {
  #onSelect;
  #versions = [];
  #shown = null; // This is the index of the recording that is drawn.
  #marker = element("div", { className: "marker" });

  constructor(onSelect) {
    this.#onSelect = onSelect;
    $("recording").addEventListener("change", () => onSelect(this.#overview.recordings[$("recording").selectedIndex].parts[0]));
  }

  get #overview() {
    return this.#versions[0].overview;
  }

  /** It keeps its room, so that the page does not jump with every key that is typed. */
  showBusy() {
    $("timeline").setAttribute("aria-busy", true);
  }

  /** Each version has a card and an overview. The first one's windows can be picked. */
  show(versions) {
    const recordings = versions[0]?.overview.recordings ?? [];
    this.#versions = versions.filter(({ overview }) => overview.recordings.length === recordings.length);
    this.#shown = null;
    $("timeline").hidden = !recordings.length;
    $("timeline").setAttribute("aria-busy", false);
    $("recording").replaceChildren(...recordings.map(({ name }, index) => new Option(name || `${index + 1} of ${recordings.length}`)));
    $("recording").closest("label").hidden = recordings.length < 2;
    if (recordings.length) $("problems").replaceChildren(...problemsOf(this.#overview).map((problem) => this.#problemRow(problem)));
  }

  mark(part) {
    const index = recordingAt(this.#overview, part);
    if (index < 0) return;
    if (index !== this.#shown) this.#draw(index);
    const { steps, parts } = this.#overview.recordings[index];
    const { start = 0, end = 0 } = this.#overview.parts[part];
    place(this.#marker, start / steps, end / steps).hidden = parts.length < 2;
  }

  #draw(index) {
    this.#shown = $("recording").selectedIndex = index;
    const [{ card }] = this.#versions;
    const recording = this.#overview.recordings[index];
    const { steps, stretches } = recording;
    const unfamiliar = recording.parts.map((part) => this.#overview.parts[part]).filter((part) => part.unfamiliar && part.end);
    const painted = painter(card.labels, this.#versions.flatMap(({ overview }) => overview.recordings[index].stretches));
    const placed = (made, stretch) => place(painted(made, stretch), stretch.start / steps, stretch.end / steps);
    const bands = this.#versions.map((version) => {
      const own = version.overview.recordings[index].stretches.map((stretch) => placed(this.#stretchButton(recording, stretch), stretch));
      const name = this.#versions.length > 1 ? `v${version.card.version}` : "";
      return element("div", { className: "band" }, element("span", { className: "scale" }, name), ...own);
    });
    const signal = plot({
      lanes: recording.low.map((low, channel) => ({ name: channelName(card, channel), low, high: recording.high[channel] })),
      ...timeAxis(recording, card, $("chart").clientWidth),
      backdrop: [
        ...stretches.map((stretch) => placed(element("div", { className: "tint" }), stretch)),
        // One unfamiliar window is too short to be a stretch, so each gets a mark of its own.
        ...unfamiliar.map(({ start, end }) => place(element("div", { className: "odd" }), start / steps, end / steps)),
        ...recording.gaps.map((step) => place(element("div", { className: "gap" }), step / steps)),
        this.#marker,
      ],
    });
    signal.querySelector(".lanes").addEventListener("click", ({ currentTarget, clientX }) => {
      const box = currentTarget.getBoundingClientRect();
      this.#onSelect(windowNear(this.#overview, recording, (steps * (clientX - box.left)) / box.width));
    });
    $("chart").replaceChildren(...bands, signal);
    $("shares").replaceChildren(element("li", { className: "quiet" }, "Share of the time:"), ...shares(recording).map(({ stretch, share }) => shareRow(stretch, share, painted)));
    $("shares").hidden = $("stretch-count").parentElement.hidden = stretches.length < 2;
    $("stretch-count").textContent = `List the ${counted(stretches.length, "stretch", "stretches")}`;
    $("stretches").replaceChildren(...stretches.map((stretch) => this.#stretchRow(recording, stretch, painted)));
  }

  #pick(recording, stretch) {
    return () => this.#onSelect(windowOf(this.#overview, recording, stretch));
  }

  /** The keyboard reaches the stretches through their list. */
  #stretchButton(recording, stretch) {
    const title = `${nameOf(stretch)}, ${whenOf(stretch, recording)}`;
    return element("button", { title, tabIndex: -1, onclick: this.#pick(recording, stretch) }, element("span", {}, nameOf(stretch)));
  }

  #stretchRow(recording, stretch, painted) {
    const when = element("button", { className: "link", onclick: this.#pick(recording, stretch) }, whenOf(stretch, recording));
    const cells = [[when], [painted(element("i", { className: "swatch" }), stretch), nameOf(stretch)], [stretch.reason ?? (stretch.kind === "state" ? percent(stretch.probability) : "")]];
    return element("tr", {}, ...cells.map((content) => element("td", {}, ...content)));
  }

  #problemRow({ text, part }) {
    const show = part === undefined ? [] : [" ", element("button", { className: "link", onclick: () => this.#onSelect(part) }, "Show it")];
    return element("li", {}, text, ...show);
  }
}

/** Returns a function that gives an element its stretch's look. With few labels, each always has the same colour. */
function painter(labels, stretches) {
  const order = labels.length <= COLOURS.length ? labels : [];
  const coloured = [...new Set([...order, ...stretches.map((stretch) => stretch.label).filter(Boolean)])];
  return (made, stretch) => {
    made.classList.add("painted", stretch.kind);
    if (stretch.kind === "state") made.style.setProperty("--colour", COLOURS[coloured.indexOf(stretch.label) % COLOURS.length]);
    return made;
  };
}

function shares({ stretches, steps }) {
  const totals = new Map();
  for (const stretch of stretches) {
    const before = totals.get(keyOf(stretch))?.share ?? 0;
    totals.set(keyOf(stretch), { stretch, share: before + (stretch.end - stretch.start) / steps });
  }
  return [...totals.values()].sort((a, b) => b.share - a.share);
}

function shareRow(stretch, share, painted) {
  const swatch = painted(element("i", { className: "swatch" }), stretch);
  return element("li", {}, swatch, element("b", {}, nameOf(stretch)), ` ${percent(share)}`);
}

/** These are said at once, however small their mark on the timeline is. */
function problemsOf({ parts, recordings }) {
  const problems = [];
  for (const [matches, words] of [[(part) => part.error, "failed"], [(part) => part.unfamiliar, "unfamiliar"]]) {
    const [count, part] = [parts.filter(matches).length, parts.findIndex(matches)];
    if (!count || parts.length < 2) continue;
    const cause = parts[part].error ?? "";
    problems.push({ part, text: `${count.toLocaleString("en")} of ${counted(parts.length, "window")} ${words}, first at ${whenOf(parts[part], recordings[0])}. ${cause}` });
  }
  const gaps = recordings.flatMap((recording) => recording.gaps).length;
  if (gaps) problems.push({ text: `The clock jumps in ${counted(gaps, "place")}, marked by a dashed line.` });
  const unused = recordings.flatMap(({ stretches }) => stretches.filter(({ kind }) => kind === "unused"));
  const steps = unused.reduce((sum, { start, end }) => sum + end - start, 0);
  if (steps) problems.push({ text: `${counted(steps, "step")} not used. ${unused[0].reason}` });
  return problems;
}

/** The axis runs evenly in steps, and a tick has the time of the step where it stands. */
function timeAxis({ times, steps, has_time_column: hasColumn }, card, pixels) {
  const room = (longest) => Math.max(2, Math.floor((pixels - 80) / (LETTER_PIXELS * longest + 40)));
  if (!times.some(Boolean)) {
    const ticks = roundTicks(0, steps, room(6), 1).map((step) => ({ at: step / steps, text: step.toLocaleString("en") }));
    return { ticks, axis: "step" };
  }
  const column = card.input.columns?.time;
  const axis = !hasColumn ? "seconds" : typeof column === "string" ? column : "time";
  const numbers = times.map((time) => (time ? Number(time) : NaN));
  const rises = numbers.every((time, index) => time >= (numbers[index - 1] ?? -Infinity));
  if (rises) return { ticks: numberTicks(numbers, room(String(Math.round(numbers.at(-1))).length + 3)), axis };
  const [firstDate, lastDate] = [times[0], times.at(-1)].map((time) => dateAndClock(time).date);
  const isOneDay = Boolean(firstDate) && firstDate === lastDate;
  const texts = isOneDay ? times.map((time) => dateAndClock(time).clock) : times;
  const count = room(texts[0].length);
  const points = Array.from({ length: count }, (_, index) => Math.floor(((index + 0.5) * texts.length) / count));
  return { ticks: points.map((point) => ({ at: point / texts.length, text: texts[point] })), axis: isOneDay ? `${axis}, on ${firstDate}` : axis };
}

/** A round time that falls in a gap has no place. Gaps also crowd the others, so some may be left out. */
function numberTicks(times, count) {
  const moves = times.slice(1).map((time, index) => time - times[index]).sort((a, b) => a - b);
  const usualMove = moves[Math.floor(moves.length / 2)] ?? 0;
  const ticks = [];
  const step = roundTicks(0, usualMove * times.length, count)[1];
  times.forEach((time, point) => {
    const round = step ? Number((Math.ceil(time / step - 1e-9) * step).toPrecision(15)) : time;
    const at = (point + (usualMove ? (round - time) / usualMove : 0)) / times.length;
    const hasRoom = !ticks.length || at - ticks.at(-1).at > 0.8 / count;
    const isHere = round === time || (round < times[point + 1] && round - time <= 2 * usualMove);
    if (isHere && hasRoom) ticks.push({ at, text: String(round) });
  });
  return ticks;
}
