// Renders openapi.json as forms. Whatever the server says is set as text, never as HTML.

import { call } from "./api.js";

function operationCard(path, method, operation) {
  const card = document.querySelector("#operation").content.firstElementChild.cloneNode(true);
  const part = (selector) => card.querySelector(selector);
  const bodies = operation.requestBody?.content ?? {};
  part(".method").textContent = method.toUpperCase();
  part(".path").textContent = path;
  part(".summary").textContent = operation.summary;
  part(".description").textContent = operation.description ?? "";
  part(".body").hidden = !bodies["application/json"];
  part(".file").hidden = !bodies["application/octet-stream"];
  part("textarea").value = JSON.stringify(bodies["application/json"]?.example) ?? "";
  part("textarea").addEventListener("input", () => (part("input").value = ""));
  part("form").addEventListener("submit", async (event) => {
    event.preventDefault();
    const body = method === "get" ? undefined : (part("input").files[0] ?? part("textarea").value);
    try {
      const reply = await call(path, { method, body });
      // As it came: parsing it would sort labels such as "7" by number, not best first.
      part("pre").textContent = `${reply.status}\n${await reply.text()}`;
    } catch (error) {
      part("pre").textContent = `The request failed: ${error.message}`;
    }
  });
  return card;
}

async function render() {
  const reply = await call("/openapi.json");
  const described = await reply.json();
  document.querySelector("#notice").textContent = reply.status === 401 ? "Enter the server's API key." : "";
  const elements = [];
  let section;
  for (const [path, methods] of Object.entries(described.paths ?? {})) {
    for (const [method, operation] of Object.entries(methods)) {
      if (operation.tags[0] !== section) {
        section = operation.tags[0];
        elements.push(Object.assign(document.createElement("h2"), { textContent: section }));
      }
      elements.push(operationCard(path, method, operation));
    }
  }
  document.querySelector("main").replaceChildren(...elements);
}

document.querySelector("#login").addEventListener("submit", (event) => {
  event.preventDefault();
  render();
});
render();
