// Whatever comes from the server or from a file is set as text, never as HTML.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const fromTemplate = (id) => $(id).content.firstElementChild.cloneNode(true);

export const percent = (share) => `${(100 * share).toFixed(1)}%`;

export const counted = (count, one, many = `${one}s`) => `${count.toLocaleString("en")} ${count === 1 ? one : many}`;

/** Copy an element's text, and have the button say so for a moment. */
export async function copy(button, source) {
  button.dataset.title ??= button.textContent;
  let isCopied;
  try {
    await navigator.clipboard.writeText(source.textContent);
    isCopied = true;
  } catch {
    // Browsers offer the clipboard only to HTTPS and localhost.
    getSelection().selectAllChildren(source);
    document.oncopy = (event) => {
      // By itself, Firefox would copy from the text box that was used last.
      event.clipboardData.setData("text/plain", source.textContent);
      event.preventDefault();
    };
    isCopied = document.execCommand("copy");
    document.oncopy = null;
    if (isCopied) getSelection().removeAllRanges();
  }
  button.textContent = isCopied ? "Copied" : "Press Ctrl+C";
  setTimeout(() => (button.textContent = button.dataset.title), 1500);
}
