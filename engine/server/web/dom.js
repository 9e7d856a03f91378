// Small helpers for the document. Text always enters it as text nodes.

const COPIED_MS = 1500;

/**
 * The element of index.html with this id.
 * @template {Element} T
 * @param {string} id
 * @param {new () => T} type
 * @returns {T}
 */
export function byId(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) {
    throw new Error(`the page has no ${type.name} with the id ${id}`);
  }
  return found;
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Partial<HTMLElementTagNameMap[Tag]>} properties
 * @param {(Node | string)[]} children
 * @returns {HTMLElementTagNameMap[Tag]}
 */
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

/**
 * @param {string} label
 * @param {(button: HTMLButtonElement) => void} action
 * @param {Partial<HTMLButtonElement>} properties
 * @returns {HTMLButtonElement}
 */
export function button(label, action, properties = {}) {
  const made = element("button", { type: "button", className: "quiet", ...properties }, label);
  made.addEventListener("click", () => action(made));
  return made;
}

/**
 * Says something above the view, until it is dismissed. The empty text dismisses it.
 * @param {string} text
 */
export function notify(text) {
  byId("notice", HTMLElement).hidden = text === "";
  byId("notice-text", HTMLElement).textContent = text;
}

/**
 * @param {unknown} error
 * @returns {string}
 */
export function messageOf(error) {
  return error instanceof Error ? error.message || error.name : String(error);
}

/**
 * @param {number} value
 * @param {number} decimals The most that are shown.
 * @returns {string}
 */
export function formatNumber(value, decimals = 0) {
  return value.toLocaleString("en", { maximumFractionDigits: decimals });
}

/**
 * @param {number} count
 * @param {string} noun
 * @returns {string}
 */
export function counted(count, noun) {
  return `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
}

/**
 * Copies the text, and says so on the button that asked for it.
 * @param {string} text
 * @param {HTMLButtonElement} source
 */
export async function copy(text, source) {
  try {
    await writeClipboard(text);
    source.textContent = "Copied";
    setTimeout(() => (source.textContent = "Copy"), COPIED_MS);
  } catch (error) {
    notify(`The browser refused to copy: ${messageOf(error)}`);
  }
}

/**
 * Plain HTTP to another machine is not a secure context, and has only the older way to copy.
 * @param {string} text
 */
async function writeClipboard(text) {
  if (isSecureContext) {
    return navigator.clipboard.writeText(text);
  }
  /** @param {ClipboardEvent} event */
  const fill = (event) => {
    event.clipboardData?.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  if (!copied) {
    throw new Error("select the text and copy it by hand");
  }
}

/**
 * @param {string} name
 * @param {string} json
 */
export function download(name, json) {
  const href = URL.createObjectURL(new Blob([json], { type: "application/json" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href));
}

/**
 * Whether this key sends a text box. On a touch screen, and while an input method is composing, Enter is for typing.
 * @param {KeyboardEvent} event
 * @returns {boolean}
 */
export function isSendKey(event) {
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches;
}
