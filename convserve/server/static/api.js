// Calls to the server, with the key from the page's form. The key is kept nowhere else.

export const apiKey = () => document.querySelector("#key").value.trim();

export function call(path, options = {}) {
  return fetch(`.${path}`, { ...options, headers: apiKey() ? { Authorization: `Bearer ${apiKey()}` } : {} });
}

/** The reply's JSON. A refusal is thrown in the server's words. */
export async function json(path, options) {
  const reply = await call(path, options).catch((error) => {
    throw new Error(`The request did not reach the server (${error.message}).`);
  });
  const body = await reply.json().catch(() => ({}));
  if (reply.ok) return body;
  throw Object.assign(new Error(body.message ?? body.error ?? `The server answered ${reply.status}.`), { status: reply.status });
}
