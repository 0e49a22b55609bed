// The tensor that the server made, with its explanation. The page itself never parses or resizes input.

import { element, fromTemplate } from "../dom.js";
import { channelName, isImage } from "./card.js";
import { place, plot, roundTicks } from "./plot.js";

const FOR = [255, 106, 0];
const AGAINST = [0, 140, 255];
const FAINT = 0.5; // A weaker explanation than these log-odds is not stretched to full colour.
const MOST_CHANNELS = 12;

export class SeenPanel {
  section = fromTemplate("seen");
  #card;
  #explanation = null;

  constructor(card, isCompared) {
    this.#card = card;
    this.section.classList.add(card.input.kind);
    this.#part("h2").textContent = isCompared ? `What version ${card.version} sees` : "What the model sees";
    this.#part("input").addEventListener("input", () => this.show(this.#explanation));
  }

  showBusy() {
    this.#empty("Explaining…", true);
  }

  showNothing(reason = "Its input tensor appears here, with what drove the answer.") {
    this.#empty(reason, false);
  }

  show(explanation) {
    this.#explanation = explanation;
    const { input, label } = explanation;
    const importance = this.#part("input").checked ? explanation.importance : null;
    const isCut = !isImage(this.#card) && input.length > MOST_CHANNELS;
    const channels = isCut ? ` These are its first ${MOST_CHANNELS} channels.` : "";
    this.section.setAttribute("aria-busy", false);
    this.#part(".tensor").replaceChildren(isImage(this.#card) ? image(input, importance) : signal(input, importance, this.#card));
    this.#part(".legend").classList.remove("invisible");
    this.#part(".for").textContent = `for ${label}`;
    this.#part(".against").textContent = `against ${label}`;
    this.#part(".shape").textContent = `A tensor of shape [${this.#card.input.shape.join(", ")}].${channels}`;
  }

  #part(selector) {
    return this.section.querySelector(selector);
  }

  #empty(note, isBusy) {
    this.section.setAttribute("aria-busy", isBusy);
    this.#part(".tensor").replaceChildren(element("p", { className: "note" }, note));
    this.#part(".legend").classList.add("invisible");
  }
}

/** Returns a function from a value of importance to its colour and opacity. */
function tint(importance, mostOpacity) {
  const strongest = importance.flat().reduce((most, value) => Math.max(most, Math.abs(value)), FAINT);
  return (value) => [value > 0 ? FOR : AGAINST, (mostOpacity * Math.abs(value)) / strongest];
}

/** Under an explanation a photo is grey, so that every colour is the explanation's. */
function image(input, importance) {
  const [height, width] = [input[0].length, input[0][0].length];
  const picture = new ImageData(width, height);
  const colourOf = importance && tint(importance, 0.7);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      let pixel = [0, 1, 2].map((channel) => 255 * input[channel % input.length][y][x]);
      if (colourOf) {
        const grey = 0.3 * pixel[0] + 0.59 * pixel[1] + 0.11 * pixel[2];
        const [colour, opacity] = colourOf(importance[y][x]);
        pixel = colour.map((level) => opacity * level + (1 - opacity) * grey);
      }
      picture.data.set([...pixel, 255], 4 * (y * width + x));
    }
  }
  const canvas = canvasOf(picture);
  canvas.setAttribute("role", "img");
  canvas.setAttribute("aria-label", "The model's input tensor");
  return canvas;
}

function signal(input, importance, card) {
  const steps = input[0].length;
  const lanes = input.slice(0, MOST_CHANNELS).map((values, channel) => ({ name: channelName(card, channel), low: values, high: values }));
  const ticks = roundTicks(0, steps, 5, 1).map((step) => ({ at: step / steps, text: step.toLocaleString("en") }));
  const axis = card.input.rate ? `step, at ${Number(card.input.rate.toPrecision(5)).toLocaleString("en")} Hz` : "step";
  return plot({ lanes, ticks, axis, backdrop: importance ? [place(shading(importance), 0, 1)] : [] });
}

function shading(importance) {
  const picture = new ImageData(Math.min(importance.length, 1024), 1);
  const colourOf = tint(importance, 0.5);
  for (let x = 0; x < picture.width; x++) {
    const [colour, opacity] = colourOf(importance[Math.floor((x * importance.length) / picture.width)]);
    picture.data.set([...colour, 255 * opacity], 4 * x);
  }
  return canvasOf(picture);
}

function canvasOf(picture) {
  const canvas = element("canvas", { width: picture.width, height: picture.height });
  canvas.getContext("2d").putImageData(picture, 0, 0);
  return canvas;
}
