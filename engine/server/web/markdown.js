// Shows a model's Markdown. Three things keep it harmless: the parser takes no HTML and makes no images, the sanitiser
// passes only the tags below, and the page's content policy lets nothing else run or load.

import "./vendor/purify.js";
import { copy, element } from "./dom.js";
import { firstCut, isFence, markdown } from "./pieces.js";

/** How long one task may go on rendering before the browser gets a turn. */
const BUDGET_MS = 8;

const SANITISER = {
  ALLOWED_TAGS: [
    ...["p", "br", "hr", "blockquote", "h1", "h2", "h3", "h4", "h5", "h6", "ul", "ol", "li", "pre", "code"],
    ...["a", "em", "strong", "del", "table", "thead", "tbody", "tr", "th", "td"],
  ],
  ALLOWED_ATTR: ["href", "title", "class", "start", "align"],
  ADD_URI_SAFE_ATTR: ["start", "align"],
  ALLOW_DATA_ATTR: false,
  ALLOW_ARIA_ATTR: false,
  ALLOWED_URI_REGEXP: /^(https?:\/\/|mailto:)/i,
  RETURN_DOM_FRAGMENT: /** @type {const} */ (true),
};

markdown.use({
  renderer: {
    // An image becomes a link to it, which fetches nothing until it is clicked.
    image({ raw, href, title, text }) {
      const label = text ? `Image: ${text}` : "Image";
      const tokens = [{ type: "text", raw: label, text: label }];
      return this.link({ type: "link", raw, href, title, text: label, tokens });
    },
    checkbox: ({ checked }) => (checked ? "☑ " : "☐ "),
  },
});

/**
 * @param {string} source
 * @returns {DocumentFragment | null} Null if it nests too deeply for the parser's stack.
 */
function parse(source) {
  try {
    return DOMPurify.sanitize(markdown.parse(source, { async: false }), SANITISER);
  } catch {
    return null;
  }
}

/**
 * @param {string} source
 * @returns {Node[]}
 */
function render(source) {
  const fragment = parse(source);
  if (!fragment) {
    return [element("p", { className: "plain" }, source)];
  }
  for (const link of fragment.querySelectorAll("a")) {
    if (link.hasAttribute("href")) {
      link.target = "_blank";
      link.rel = "noopener noreferrer";
    } else {
      link.replaceWith(...link.childNodes);
    }
  }
  for (const pre of fragment.querySelectorAll("pre")) {
    const language = pre.querySelector("code")?.className.replace("language-", "") ?? "";
    const copyButton = element("button", { type: "button", className: "quiet" }, "Copy");
    const head = element("div", { className: "code-head" }, element("span", {}, language), copyButton);
    const block = element("div", { className: "code" }, head);
    pre.replaceWith(block);
    block.append(pre);
  }
  return Array.from(fragment.children);
}

/**
 * Gives `parent` these children, but keeps the nodes that are the same, so that a selection or a click in them survives.
 * @param {Node} parent
 * @param {Node[]} children
 */
function patch(parent, children) {
  children.forEach((child, index) => {
    const old = parent.childNodes[index];
    if (!old) {
      parent.appendChild(child);
    } else if (old instanceof Element && old.cloneNode().isEqualNode(child.cloneNode())) {
      patch(old, Array.from(child.childNodes));
    } else if (!old.isEqualNode(child)) {
      old.replaceWith(child);
    }
  });
  while (parent.childNodes.length > children.length) {
    parent.lastChild?.remove();
  }
}

/**
 * All of a code block, through the pieces that it runs over.
 * @param {Element} block
 * @returns {string}
 */
function codeOf(block) {
  const text = block.querySelector("code")?.textContent ?? "";
  const nextPiece = block.nextElementSibling ? null : block.parentElement?.nextElementSibling;
  const rest = nextPiece?.matches(".continues-code") ? nextPiece.firstElementChild : null;
  return rest ? text + codeOf(rest) : text.replace(/\n$/, "");
}

export class MarkdownView {
  element = element("div", { className: "markdown" });
  #text = "";
  /** The last piece: its element, where it starts in the text, and what its source opens with. */
  #piece = this.element.appendChild(element("div", { dir: "auto" }));
  #start = 0;
  #opening = "";
  #isBehind = false;

  constructor() {
    this.element.addEventListener("click", ({ target }) => {
      const block = target instanceof HTMLButtonElement && target.closest(".code");
      if (block) {
        void copy(codeOf(block), target);
      }
    });
  }

  /** @param {string} text Starts with the text that was last given. */
  show(text) {
    const normal = text.replace(/\r\n?/g, "\n");
    if (normal !== this.#text) {
      this.#text = normal;
      if (!this.#isBehind) {
        this.#catchUp();
      }
    }
  }

  #catchUp() {
    const deadline = performance.now() + BUDGET_MS;
    this.#isBehind = true;
    while (performance.now() < deadline) {
      const rest = this.#text.slice(this.#start);
      const cut = firstCut(this.#opening, rest);
      patch(this.#piece, render(this.#opening + rest.slice(0, cut?.length)));
      if (!cut) {
        this.#isBehind = false;
        return;
      }
      this.#start += cut.length;
      this.#opening = cut.opening;
      const className = isFence(cut.opening) ? "continues-code" : "";
      this.#piece = this.element.appendChild(element("div", { className, dir: "auto" }));
    }
    setTimeout(() => this.#catchUp());
  }
}
