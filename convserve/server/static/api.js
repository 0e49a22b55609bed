// Calls to the server, with the key from the page's form. The key is kept nowhere else.

import { $ } from "./dom.js";

const PATIENCE_SECONDS = 30;
const SLOW_UPLOAD = 50_000; // bytes a second

let key = "";

export const hasKey = () => key !== "";

/** The form appears whenever the server asks for a key. */
export function onNewKey(resume) {
  $("login").addEventListener("submit", (event) => {
    event.preventDefault();
    key = $("key").value.trim();
    resume();
  });
}

/** Resolves to the reply's status and text. The error that it throws has no status if there was no reply. */
export async function call(path, { method = "GET", body, signal } = {}) {
  const seconds = Math.round(PATIENCE_SECONDS + (body?.size ?? 0) / SLOW_UPLOAD);
  const request = new AbortController();
  const timer = setTimeout(() => request.abort(), 1000 * seconds);
  signal?.addEventListener("abort", () => request.abort());
  // A header holds bytes, and not letters.
  const headers = key ? { Authorization: `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` } : {};
  try {
    const reply = await fetch(`.${path}`, { method, body, headers, signal: request.signal });
    $("login").hidden = reply.status !== 401;
    return { status: reply.status, text: await reply.text() };
  } catch {
    throw new Error(request.signal.aborted ? `The server did not answer in ${seconds} seconds.` : "The server cannot be reached.");
  } finally {
    clearTimeout(timer);
  }
}

/** Resolves to the reply's JSON. A refusal is thrown in the server's words. */
export async function json(path, options) {
  const { status, text } = await call(path, options);
  if (status === 200) return JSON.parse(text);
  throw Object.assign(new Error(reasonFor(status, text)), { status });
}

function reasonFor(status, text) {
  if (status === 401) return key ? "That API key is wrong. Enter another." : "Enter the server's API key.";
  try {
    const { message, error } = JSON.parse(text);
    return message ?? error;
  } catch {
    return `The server answered ${status}.`; // A proxy answers in HTML.
  }
}

/** Whether the same request may succeed a little later. */
export const mayPass = (error) => !error.status || error.status >= 500;

export const forShell = (text) => (/^[\w./:=@%+,-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** The start of a curl command. The key stays out of it. */
export function curl(path) {
  const url = new URL(`.${path}`, location).href;
  const words = ["curl", forShell(url)];
  if (/[[\]]/.test(url)) words.push("--globoff");
  if (key) words.push('-H "Authorization: Bearer $CONVSERVE_API_KEY"');
  return words.join(" ");
}
