// The playground: the address names a model, the input panel gives an input, and the results show what came of it.

import { json, mayPass, onNewKey } from "../api.js";
import { $ } from "../dom.js";
import { showCalls } from "./calls.js";
import { showCard, showPickers } from "./card.js";
import { InputPanel } from "./input.js";
import { Results } from "./results.js";

const RETRY_MILLISECONDS = 2000;
const NO_MODELS = "The store has no models yet. Make one with convserve train or convserve import. An archive that is served with --mar has no page here.";

let cards = []; // These are the version in the address, and any that it is compared with.
let loading = new AbortController();
const inputs = new Map(); // Each model keeps its input while the page is open.
const inputKey = (card) => `${card.name}/${card.input.kind}`;

const results = new Results();
const panel = new InputPanel({
  onChanging() {
    results.showBusy();
    $("calls").inert = true;
  },
  onReady: use,
  onProblem(message) {
    use(null);
    results.showProblem(message);
  },
});

function use(input) {
  inputs.set(inputKey(cards[0]), input);
  results.ask(input);
  showCalls(cards[0], input);
}

/** Show what the address names. While the server is away, this tries again by itself. */
async function load() {
  loading.abort();
  const { signal } = (loading = new AbortController());
  panel.suspend();
  results.showBusy();
  document.querySelector("main").inert = true;
  try {
    const loaded = await cardsOfAddress(signal);
    if (!signal.aborted) show(loaded);
  } catch (error) {
    if (signal.aborted) return;
    document.querySelector("main").hidden = true;
    $("notice").textContent = mayPass(error) ? `${error.message} This page keeps trying.` : error.message;
    if (mayPass(error)) setTimeout(() => signal.aborted || load(), RETRY_MILLISECONDS);
    if (error.status === 401) $("key").select();
    if (error.status === 404) $("model").value = ""; // Any choice is then a change.
  }
}

async function cardsOfAddress(signal) {
  const address = new URLSearchParams(location.search);
  const { models } = await json("/playground", { signal });
  if (!models.length) throw new Error(NO_MODELS);
  const name = address.get("model") ?? models[0];
  $("model").replaceChildren(...models.map((model) => new Option(model, model, false, model === name)));
  const versions = address.has("compare") ? [address.get("version"), address.get("compare")] : [address.get("version")];
  const path = (version) => `/playground/${[name, version].filter(Boolean).map(encodeURIComponent).join("/")}`;
  return Promise.all(versions.map((version) => json(path(version), { signal })));
}

function show(loaded) {
  cards = loaded;
  const [card, other] = cards;
  history.replaceState(null, "", addressOf(card.name, card.version, other?.version));
  document.title = `${card.name}:${card.version} · convserve`;
  $("notice").textContent = "";
  Object.assign(document.querySelector("main"), { hidden: false, inert: false });
  showPickers(card, other);
  showCard(card);
  results.open(cards);
  panel.open(card, inputs.get(inputKey(card)));
}

function addressOf(model, version, compare) {
  const fields = Object.entries({ model, version, compare: compare === version ? "" : compare });
  return `?${new URLSearchParams(fields.filter(([, value]) => value))}`;
}

function go(...address) {
  history.pushState(null, "", addressOf(...address));
  load();
}

$("model").addEventListener("change", () => go($("model").value));
for (const id of ["version", "compare"]) {
  $(id).addEventListener("change", () => go($("model").value, $("version").value, $("compare").value));
}
addEventListener("popstate", load);
onNewKey(load);
load();
