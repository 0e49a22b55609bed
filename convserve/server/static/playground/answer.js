// One version's answer for one sample or window.

import { element, fromTemplate, percent } from "../dom.js";

const LISTED_LABELS = 12;

export class AnswerPanel {
  section = fromTemplate("answer");
  #version;
  #subject;
  #invitation = "The answer appears here.";

  constructor(card, isCompared, onRetry) {
    this.#version = isCompared ? `Version ${card.version}` : "";
    this.#subject = card.input.windows ? "window" : "sample";
    if (card.labels.length <= LISTED_LABELS) this.#invitation += ` The labels are ${card.labels.join(", ")}.`;
    this.#part(".retry").addEventListener("click", onRetry);
  }

  showBusy() {
    this.#fill({ note: "Asking the model…", isBusy: true });
  }

  showNothing() {
    this.#fill({ note: this.#invitation });
  }

  showProblem(error, mayRetry = false) {
    this.#fill({ error, mayRetry });
  }

  show({ label, probabilities, unfamiliar, error }, isOneOfMany) {
    const title = isOneOfMany ? `Answer for this ${this.#subject}` : "Answer";
    if (error) return this.#fill({ title, error });
    // They are sorted again, since JavaScript puts keys such as "7" in the order of their numbers.
    const ranking = Object.entries(probabilities).sort((a, b) => b[1] - a[1]);
    const note = unfamiliar ? "This is unlike the training data, so do not rely on these labels." : "";
    this.#fill({ title, best: unfamiliar ? "Unfamiliar" : label, note, ranking, unfamiliar });
  }

  #part(selector) {
    return this.section.querySelector(selector);
  }

  #fill({ title = "Answer", best = "", note = "", error = "", ranking = [], isBusy = false, mayRetry = false, unfamiliar = false }) {
    this.section.setAttribute("aria-busy", isBusy);
    this.section.classList.toggle("unfamiliar", Boolean(unfamiliar));
    this.#part("h2").textContent = this.#version || title;
    this.#part(".best").textContent = best;
    this.#part(".note").textContent = note;
    this.#part(".error").textContent = error;
    this.#part(".retry").hidden = !mayRetry;
    this.#part(".ranking").replaceChildren(...ranking.map(rankingRow));
  }
}

function rankingRow([label, probability]) {
  const bar = element("div");
  bar.style.width = percent(probability);
  return element("li", {}, element("span", { title: label }, label), element("b", {}, percent(probability)), element("div", { className: "bar" }, bar));
}
