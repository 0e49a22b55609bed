// What the page says about a model, from the card that the server keeps for each version.

import { $, counted, percent } from "../dom.js";

export const isImage = (card) => card.input.kind === "image";

export function channelName(card, channel) {
  const { columns, shape } = card.input;
  const hasNames = columns?.rows === "steps" && !columns.width && columns.features.length === shape[0];
  if (shape[0] === 1) return "";
  return hasNames ? columns.features[channel] : `channel ${channel}`;
}

export function showPickers(card, other) {
  const option = (version, chosen) =>
    new Option(version === card.default ? `${version} (default)` : version, version, false, version === chosen);
  const others = card.versions.filter((version) => version !== card.version);
  $("version").replaceChildren(...card.versions.map((version) => option(version, card.version)));
  $("compare").replaceChildren(new Option("none", ""), ...others.map((version) => option(version, other?.version)));
  $("compare").closest("label").hidden = !others.length;
}

export function showCard(card) {
  $("card-title").textContent = `About ${card.name}:${card.version}`;
  $("takes").textContent = card.takes;
  $("labels").textContent = card.labels.join(", ");
  $("accuracy").textContent = accuracyOf(card);
  $("unknown").textContent = otherInputOf(card);
}

function otherInputOf(card) {
  if (!card.tells_unfamiliar) return "It cannot tell, and gives one of its labels to anything.";
  return `Input that is unlike its training data is called ${card.is_one_class ? "unusual" : "unfamiliar"}.`;
}

function accuracyOf(card) {
  if (card.agreement) return `In int8, ${percent(card.agreement)} of labels agree with float32's.`;
  if (card.accuracy === null) return "Not measured.";
  const samples = card.measured_on ? counted(card.measured_on, "held-out sample") : "its held-out samples";
  const interval = card.accuracy_low === null ? "" : `, with a 95% interval of ${percent(card.accuracy_low)} to ${percent(card.accuracy_high)}`;
  return `${percent(card.accuracy)} on ${samples}${interval}.${card.holds_for ? ` It holds for ${card.holds_for}.` : ""}`;
}
