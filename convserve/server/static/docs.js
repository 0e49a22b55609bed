// Renders openapi.json as a reference, with a form and a curl command for each route.

import { call, curl, forShell, json, onNewKey } from "./api.js";
import { $, copy, element, fromTemplate } from "./dom.js";

const code = (text) => element("code", {}, text);
const row = (...cells) => element("tr", {}, ...cells.map((content) => element("td", {}, ...[content].flat())));
const paragraphs = (text) => text.split("\n\n").map((paragraph) => element("p", {}, paragraph));

/** The server's own prose marks code with backticks. */
const prose = (text) => text.split("\n\n").map((paragraph) => element("p", {}, ...paragraph.split("`").map((part, index) => (index % 2 ? code(part) : part))));

/** A schema in a few words, with links to the objects that it names. */
function typeOf(schema) {
  if (schema.$ref) {
    const name = schema.$ref.split("/").at(-1);
    return [name === "Object" ? "a JSON object" : element("a", { href: `#object-${name}` }, name)];
  }
  if (schema.anyOf) return schema.anyOf.flatMap((one, index) => [index ? " or " : "", ...typeOf(one)]);
  if (schema.type === "array") return Object.keys(schema.items).length ? ["list of ", ...typeOf(schema.items)] : ["list"];
  return [[schema.type ?? "any"].flat().join(" or ")];
}

function objectEntry([name, schema]) {
  const fields = Object.entries(schema.properties ?? {}).map(([field, described]) =>
    row(code(field), [...typeOf(described), schema.required.includes(field) ? "" : ", optional"], described.description),
  );
  const either = schema.anyOf ? [...typeOf(schema), ". "] : [];
  const meaning = schema.description ? element("p", {}, ...either, schema.description) : "";
  return [element("h3", { id: `object-${name}` }, name), meaning, element("table", {}, ...fields)];
}

function errorRows({ responses }) {
  const inTorchServesShape = Object.entries(responses).filter(([name]) => name.startsWith("Error"));
  return inTorchServesShape.map(([name, { description }]) => {
    const [, type, meaning] = description.match(/^(\w+): (.*)/);
    return row(element("b", {}, name.slice("Error".length)), code(type), meaning);
  });
}

function operationCard(path, method, operation, paths) {
  const card = fromTemplate("operation");
  const part = (selector) => card.querySelector(selector);
  const versioned = operation["x-versioned-path"];
  const { parameters = [] } = versioned ? paths[versioned][method] : operation;
  const bodies = operation.requestBody?.content ?? {};
  const [takes, gives] = [bodies, operation.responses[200].content].map((content) => content["application/json"]?.schema);
  part(".method").textContent = method.toUpperCase();
  part(".path").textContent = path;
  part(".summary").textContent = operation.summary;
  if (versioned) part(".versioned").append("For one version: ", code(versioned));
  if (takes) part(".shapes").append("It takes ", bodies["application/octet-stream"] ? "a file or " : "", ...typeOf(takes), ". ");
  part(".shapes").append("It answers with ", ...typeOf(gives), ".", operation.security ? " It needs no key." : "");
  part(".parameters").append(...parameters.map(parameterRow));
  part(".body").hidden = !takes;
  part(".file").hidden = !bodies["application/octet-stream"];
  part("textarea").value = JSON.stringify(bodies["application/json"]?.example) ?? "";

  const file = () => part(".file input").files[0];
  function target() {
    const { version, ...options } = Object.fromEntries([...new FormData(part("form"))].filter(([, value]) => value));
    const query = new URLSearchParams(options).toString();
    return (version ? versioned.replace("{version}", encodeURIComponent(version)) : path) + (query && `?${query}`);
  }
  function showCurl() {
    const body = file() ? `@./${file().name}` : part("textarea").value;
    part(".curl").textContent = curl(target()) + (method === "get" ? "" : ` ${file() ? "--data-binary" : "--data-raw"} ${forShell(body)}`);
  }
  part("textarea").addEventListener("input", () => (part(".file input").value = ""));
  part("form").addEventListener("input", showCurl);
  card.addEventListener("toggle", showCurl);
  part(".copy").addEventListener("click", () => copy(part(".copy"), part(".curl")));
  part("form").addEventListener("submit", async (event) => {
    event.preventDefault();
    part(".reply").textContent = "Waiting for the server…";
    const body = method === "get" ? undefined : (file() ?? new Blob([part("textarea").value]));
    // The reply is shown as it came, since parsing it would sort labels such as "7" by number, and not best first.
    const shown = call(target(), { method, body }).then(({ status, text }) => `${status}\n${text}`);
    part(".reply").textContent = await shown.catch((error) => error.message);
  });
  return card;
}

function parameterRow({ name, description, schema, example, required }) {
  const field = element("input", { type: "text", name, ariaLabel: name, value: required ? "" : (example ?? ""), placeholder: schema.default ?? "" });
  return row(code(name), field, description);
}

function routeSection({ name, description }, paths) {
  const cards = Object.entries(paths)
    .filter(([path]) => !path.includes("{version}"))
    .flatMap(([path, methods]) => Object.entries(methods).map(([method, operation]) => [path, method, operation]))
    .filter(([, , operation]) => operation.tags[0] === name)
    .map((route) => operationCard(...route, paths));
  return element("section", { id: `routes-${name}` }, element("h2", {}, name), ...paragraphs(description), ...cards);
}

function render({ info, tags, paths, components }) {
  $("introduction").replaceChildren(...prose(info.description));
  $("routes").replaceChildren(...tags.map((tag) => routeSection(tag, paths)));
  $("errors").querySelector("table").replaceChildren(...errorRows(components));
  const objects = Object.entries(components.schemas).filter(([name]) => name !== "Object");
  $("objects").replaceChildren($("objects").firstChild, ...objects.flatMap(objectEntry));
  const headings = [...document.querySelectorAll("h2")];
  document.querySelector("nav").replaceChildren(...headings.map((heading) => element("a", { href: `#${heading.parentElement.id}` }, heading.textContent)));
  document.querySelector("main").hidden = false;
}

async function load() {
  try {
    render(await json("/openapi.json"));
    $("notice").textContent = "";
  } catch (error) {
    $("notice").textContent = error.message;
  }
}

onNewKey(load);
load();
