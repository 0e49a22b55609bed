// Whatever comes from the server or from a file is set as text, never as HTML.

import { apiKey, json } from "./api.js";
import { curl, python } from "./calls.js";
import { Pad } from "./pad.js";
import { Sound } from "./sound.js";
import { drawImage, drawSignal } from "./tensor.js";

const $ = (id) => document.getElementById(id);
const element = (tag, properties, ...children) => {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
};
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const QUOTED_BYTES = 200_000; // of a dropped table, in the text box

let model = null; // its card, with its name
let input = null; // { name, body(), isOnDisk, decoded }
let parts = []; // an explanation or an error for each sample or window
let modelChoices = 0;
let inputChoices = 0;
let isAsking = false;
let isStale = false;

const pad = new Pad($("pad"), () => setInput({ name: "drawing.png", body: () => pad.png() }));
const sound = new Sound($("player"), $("spectrogram"));
const route = (verb) => `/${verb}/${model.name}/${model.version}`;
const isImage = () => model.input.kind === "image";

async function listModels() {
  const { models } = await json("/v1/models");
  $("model").replaceChildren(...models.map((name) => new Option(name)));
  if (!models.length) throw new Error("The store has no models yet. Train one with convserve train, then reload.");
  await chooseModel();
}

async function chooseModel(version) {
  const [name, choice] = [$("model").value, ++modelChoices];
  const card = await json(`/playground/${name}${version ? `/${version}` : ""}`);
  if (choice !== modelChoices) return; // another was picked meanwhile
  const isAnother = model?.name !== name || model.input.kind !== card.input.kind;
  model = { name, ...card };
  showCard();
  if (isAnother) clear();
  else setInput(input);
}

function showCard() {
  const { input: contract, accuracy } = model;
  const columns = channelNames().length ? ` Columns: ${channelNames().join(", ")}.` : "";
  $("notice").textContent = "";
  $("version").replaceChildren(...model.versions.map((version) => new Option(version, version, false, version === model.version)));
  $("takes").textContent = `${model.takes[0].toUpperCase()}${model.takes.slice(1)}.${columns}`;
  $("labels").textContent = model.labels.join(", ");
  $("accuracy").textContent =
    model.agreement ? `In int8, ${percent(model.agreement)} of labels agree with float32's`
    : accuracy === null ? "Not measured"
    : `${percent(accuracy)} on ${model.measured_on?.toLocaleString("en") ?? "its"} held-out samples`;
  $("hint").textContent = isImage() ? "Draw here, or drop or paste an image." : "Or drop a sound, or a CSV, JSON, .mat or .npy file.";
  $("panels").className = contract.kind;
  $("pad").hidden = !isImage();
  $("examples").replaceChildren(...model.examples.map(exampleButton));
  pad.setBackground(contract.background);
  document.querySelector("main").hidden = false;
}

function channelNames() {
  const { kind, columns } = model.input;
  return kind === "signal" && columns?.rows === "steps" && !columns.width ? columns.features : [];
}

function exampleButton({ label, png, signal }) {
  const content = png ? Uint8Array.from(atob(png), (letter) => letter.charCodeAt(0)) : JSON.stringify(signal);
  const file = new File([content], png ? "sample.png" : "sample.json");
  const face = png ? element("img", { src: URL.createObjectURL(file), alt: label }) : label;
  return element("button", { title: label, onclick: () => useFile(file, false) }, face);
}

async function useFile(file, isOnDisk) {
  if (!file || !model) return;
  const choice = ++inputChoices;
  const preview = await (isImage() ? createImageBitmap(file) : file.slice(0, QUOTED_BYTES).text()).catch(() => null);
  const isBinary = !isImage() && preview?.includes("\0");
  const decoded = isBinary ? await Sound.decode(file, model.input.rate) : null;
  if (choice !== inputChoices) return;
  if (isImage()) pad.show(preview);
  else $("signal").value = !preview || file.size > QUOTED_BYTES || isBinary ? "" : preview;
  setInput({ name: file.name, body: () => file, isOnDisk, decoded });
}

function clear() {
  pad.clear();
  $("signal").value = "";
  setInput(null);
}

function setInput(next) {
  input = next;
  inputChoices++;
  sound.show(input?.decoded && input.body(), input?.decoded);
  $("signal").hidden = isImage() || Boolean(input?.decoded);
  $("file-name").textContent = input?.isOnDisk ? input.name : "";
  const call = [new URL(`.${route("predictions")}`, location).href, input?.name ?? (isImage() ? "image.png" : "signal.csv"), Boolean(apiKey())];
  $("curl").textContent = curl(...call);
  $("python").textContent = python(...call);
  if (!input) {
    $("download").hidden = true;
    showParts([]);
  }
  ask();
}

/** One request at a time. Changes that come meanwhile are sent together after it. */
async function ask() {
  isStale = true;
  if (isAsking) return;
  isAsking = true;
  while (isStale && input) {
    isStale = false;
    const [asked, askedModel] = [input, model];
    const body = await asked.body();
    const answer = await explained(body).catch((error) => ({ error: error.message }));
    if (!input || model !== askedModel) continue;
    showParts([answer].flat(Infinity));
    URL.revokeObjectURL($("download").href);
    Object.assign($("download"), { href: URL.createObjectURL(body), download: asked.name, textContent: `Save ${asked.name}`, hidden: Boolean(asked.isOnDisk) });
  }
  isAsking = false;
}

/** More samples than the server explains at a time still get their answers. */
async function explained(body) {
  try {
    return await json(route("explanations"), { method: "POST", body });
  } catch (refusal) {
    if (refusal.status !== 413) throw refusal;
    const answers = [await json(route("predictions"), { method: "POST", body })].flat(Infinity);
    return answers.map((answer) => (typeof answer.error === "string" ? answer : { probabilities: answer, unexplained: refusal.message }));
  }
}

function showParts(next) {
  parts = next;
  $("part").max = Math.max(0, parts.length - 1);
  $("part-picker").hidden = parts.length < 2;
  showPart();
}

function showPart() {
  const index = Number($("part").value);
  const { probabilities = {}, input: tensor, importance, error, unexplained } = parts[index] ?? {};
  $("part-name").textContent = `${model.input.windows ? "Window" : "Sample"} ${index + 1} of ${parts.length}`;
  $("error").textContent = error ?? "";
  // Sorted again, since JavaScript puts keys such as "7" in the order of their numbers.
  const ranking = Object.entries(probabilities).sort((a, b) => b[1] - a[1]);
  $("best").textContent = ranking[0]?.[0] ?? "";
  $("ranking").replaceChildren(...ranking.map(rankingRow));
  const overlay = $("overlay").checked ? importance : undefined;
  let note = "";
  if (!tensor) Object.assign($("seen"), { width: 560, height: isImage() ? 560 : 300 });
  else if (isImage()) drawImage($("seen"), tensor, overlay);
  else note = drawSignal($("seen"), tensor, overlay, channelNames());
  $("legend").textContent = unexplained ?? `${note}A tensor of shape [${model.input.shape.join(", ")}].`;
}

function rankingRow([label, probability]) {
  const bar = element("div");
  bar.style.width = percent(probability);
  const figure = element("output", { ariaLive: "off" }, percent(probability));
  return element("li", {}, element("span", {}, label), figure, element("div", { className: "bar" }, bar));
}

function attempt(step) {
  step().catch((error) => {
    if (error.status === 401) $("login").hidden = false;
    $("notice").textContent = error.status === 401 && !apiKey() ? "Enter the server's API key." : error.message;
    document.querySelector("main").hidden = true;
  });
}

async function copy(button) {
  const [source, title] = [$(button.dataset.copies), button.textContent];
  getSelection().selectAllChildren(source);
  // Browsers offer the clipboard only to HTTPS and localhost.
  await (navigator.clipboard?.writeText(source.textContent) ?? document.execCommand("copy"));
  button.textContent = "Copied";
  button.addEventListener("blur", () => (button.textContent = title), { once: true });
}

$("login").addEventListener("submit", (event) => {
  event.preventDefault();
  attempt(listModels);
});
$("model").addEventListener("change", () => attempt(chooseModel));
$("version").addEventListener("change", () => attempt(() => chooseModel($("version").value)));
$("choose").addEventListener("click", () => $("file").click());
$("file").addEventListener("change", () => {
  useFile($("file").files[0], true);
  $("file").value = "";
});
$("clear").addEventListener("click", clear);
$("signal").addEventListener("input", () => {
  const text = $("signal").value;
  setInput(text.trim() ? { name: /^\s*[[{]/.test(text) ? "signal.json" : "signal.csv", body: () => new Blob([text]) } : null);
});
for (const id of ["overlay", "part"]) $(id).addEventListener("input", showPart);
for (const button of document.querySelectorAll("[data-copies]")) button.addEventListener("click", () => copy(button));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => model && showPart());
addEventListener("paste", ({ clipboardData: { files, types } }) => {
  // A spreadsheet copies its cells both as text and as a picture.
  if (model && (isImage() || !types.includes("text/plain"))) useFile(files[0], false);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") useFile(event.dataTransfer.files[0], true);
  });
}
attempt(listModels);
