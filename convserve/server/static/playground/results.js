// Asks each version on screen about the input, and shows the replies.
// Every change first withdraws the answers and abandons their requests, so no answer outlives its input.

import { json, mayPass } from "../api.js";
import { $, percent } from "../dom.js";
import { AnswerPanel } from "./answer.js";
import { SeenPanel } from "./seen.js";
import { agreement, firstToShow, nearestPart, whenOf } from "./stretches.js";
import { Timeline } from "./timeline.js";

const PAUSE_MILLISECONDS = 80; // A slider that rests this long gets its explanation.

export class Results {
  #versions = []; // Each has a card, two panels, and in time an overview.
  #input = null;
  #asking = new AbortController();
  #explaining = new AbortController();
  #timeline = new Timeline((part) => this.#select(part));

  constructor() {
    $("part").addEventListener("input", () => this.#select(Number($("part").value)));
  }

  open(cards) {
    const isCompared = cards.length > 1;
    this.#versions = cards.map((card) => ({
      card,
      answer: new AnswerPanel(card, isCompared, () => this.ask(this.#input)),
      seen: new SeenPanel(card, isCompared),
    }));
    $("answers").replaceChildren(...this.#versions.map(({ answer }) => answer.section));
    $("tensors").replaceChildren(...this.#versions.map(({ seen }) => seen.section));
    $("results").classList.toggle("compared", isCompared);
    this.#showOverviews();
  }

  showBusy() {
    this.#asking.abort();
    this.#explaining.abort();
    this.#timeline.showBusy();
    $("verdict").textContent = "";
    $("picker").inert = true;
    for (const version of this.#versions) {
      version.overview = null;
      version.answer.showBusy();
      version.seen.showBusy();
    }
  }

  showProblem(message) {
    for (const { answer } of this.#versions) answer.showProblem(message);
  }

  /** Without an input this is done on return, so a problem that is shown next stays. */
  async ask(input) {
    this.showBusy();
    this.#input = input;
    const { signal } = (this.#asking = new AbortController());
    const replies = input ? await Promise.allSettled(this.#versions.map(({ card }) => this.#post("playground", card, signal))) : [];
    if (signal.aborted) return;
    this.#versions.forEach((version, index) => {
      const { value, reason } = replies[index] ?? {};
      version.overview = value;
      if (value) return;
      version.seen.showNothing();
      if (reason) version.answer.showProblem(reason.message, mayPass(reason));
      else version.answer.showNothing();
    });
    this.#showOverviews();
  }

  #post(route, card, signal, options = "") {
    return json(`/${route}/${card.name}/${card.version}${options}`, { method: "POST", body: new Blob([this.#input.bytes]), signal });
  }

  get #answered() {
    return this.#versions.filter((version) => version.overview);
  }

  #showOverviews() {
    const parts = this.#answered[0]?.overview.parts ?? [];
    $("part").max = Math.max(0, parts.length - 1);
    Object.assign($("picker"), { hidden: parts.length < 2, inert: false });
    this.#timeline.show(this.#answered);
    if (parts.length) this.#select(firstToShow(this.#answered[0].overview));
  }

  /** Show one sample or window of the first version, and of another version the one that is nearest to it. */
  #select(index) {
    this.#explaining.abort();
    const { signal } = (this.#explaining = new AbortController());
    const [{ card, overview }] = this.#answered;
    const isWindow = Boolean(card.input.windows);
    const when = isWindow ? `, ${whenOf(overview.parts[index], overview.recordings[0])}` : "";
    $("part").value = index;
    $("part-name").textContent = `${isWindow ? "Window" : "Sample"} ${index + 1} of ${overview.parts.length}${when}`;
    this.#timeline.mark(index);
    const parts = this.#answered.map((version) => {
      const own = version.overview === overview ? index : nearestPart(version.overview, overview, index);
      const part = version.overview.parts[own];
      version.answer.show(part, version.overview.parts.length > 1);
      if (part.error) version.seen.showNothing();
      else this.#explain(version, own, signal);
      return part;
    });
    $("verdict").textContent = parts.length > 1 ? verdict(parts, this.#answered) : "";
  }

  async #explain({ card, overview, seen }, index, signal) {
    seen.showBusy();
    if (overview.parts.length > 1) await new Promise((resolve) => setTimeout(resolve, PAUSE_MILLISECONDS));
    if (signal.aborted) return;
    try {
      const explanation = await this.#post("explanations", card, signal, `?sample=${index}`);
      if (!signal.aborted) seen.show(explanation);
    } catch (error) {
      if (!signal.aborted) seen.showNothing(error.message);
    }
  }
}

function verdict([first, second], versions) {
  const share = agreement(...versions.map((version) => version.overview));
  if (share !== null) return `The versions agree on ${percent(share)} of this input.`;
  const isSame = first.label === second.label && Boolean(first.unfamiliar) === Boolean(second.unfamiliar);
  return isSame ? "The versions agree." : "The versions differ.";
}
