// The prediction on screen as commands to copy. They hold the input, so they run in any folder, and need no package.

import { curl, forShell, hasKey } from "../api.js";
import { $, copy, element } from "../dom.js";

const LARGEST_INCLUDED = 1_000_000; // A terminal is slow to take more.
const LINE_BYTES = 57; // These make 76 letters of base64.

let shown = null;

export function showCalls(card, input) {
  shown = { card, input };
  Object.assign($("calls"), { hidden: !input, inert: false });
  if (!input) return;
  const isTooLarge = input.bytes.length > LARGEST_INCLUDED;
  const isIncluded = $("include").checked && !isTooLarge;
  const path = `/predictions/${card.name}/${card.version}?details=true`;
  const lines = isIncluded ? base64Lines(input.bytes) : null;
  $("curl").replaceChildren(...curlCall(path, input.name, lines));
  $("python").replaceChildren(...pythonCall(path, input.name, lines));
  $("include").closest("label").hidden = isTooLarge;
  const where = isIncluded ? "They run as pasted, in any folder." : `Run them in the folder that holds ${input.name}.`;
  $("calls-note").textContent = hasKey() ? `${where} Set CONVSERVE_API_KEY first.` : where;
  URL.revokeObjectURL($("download").href);
  Object.assign($("download"), {
    href: URL.createObjectURL(new Blob([input.bytes])),
    download: input.name,
    textContent: `Save ${input.name}`,
    hidden: Boolean(input.isOnDisk),
  });
}

function base64Lines(bytes) {
  let lines = "";
  for (let start = 0; start < bytes.length; start += LINE_BYTES) {
    lines += `${btoa(String.fromCharCode(...bytes.subarray(start, start + LINE_BYTES)))}\n`;
  }
  return lines;
}

/** The style shows one line of it, and a selection still takes all. */
const folded = (lines) => element("span", { className: "folded" }, lines);

function curlCall(path, name, lines) {
  if (lines !== null) return [`base64 --decode <<'_END_' | ${curl(path)} --data-binary @-\n`, folded(lines), "_END_\n"];
  return [`${curl(path)} --data-binary ${forShell(`@./${name}`)}\n`];
}

function pythonCall(path, name, lines) {
  const modules = [lines !== null && "base64", "json", hasKey() && "os", "urllib.request"].filter(Boolean);
  const body = lines === null ? [`body = open(${JSON.stringify(name)}, "rb").read()\n`] : ['body = base64.b64decode("""\n', folded(lines), '""")\n'];
  const headers = hasKey() ? ', {"Authorization": "Bearer " + os.environ["CONVSERVE_API_KEY"]}' : "";
  return [
    `import ${modules.join(", ")}\n`,
    ...body,
    `url = ${JSON.stringify(new URL(`.${path}`, location).href)}\n`,
    `request = urllib.request.Request(url, body${headers})\n`,
    "print(json.load(urllib.request.urlopen(request)))\n",
  ];
}

$("include").addEventListener("change", () => showCalls(shown.card, shown.input));
for (const button of document.querySelectorAll("[data-copies]")) {
  button.addEventListener("click", () => copy(button, $(button.dataset.copies)));
}
