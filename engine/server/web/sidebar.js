// The list of conversations, with search, import and export.

import { readFile } from "./attachments.js";
import { fromFile, toFile } from "./conversation.js";
import { button, byId, counted, download, element, messageOf, notify } from "./dom.js";
import { describeStorageError } from "./store.js";

/**
 * @import { Store, Summary } from "./store.js"
 *
 * @typedef {object} Actions
 * @property {() => string} openId
 * @property {(id: string) => void} open
 * @property {(id: string) => Promise<void>} delete
 */

/** A search starts when typing has paused for this long. */
const SEARCH_DELAY_MS = 150;

export class Sidebar {
  #store;
  #actions;
  #search = byId("search", HTMLInputElement);
  /** Counts the refreshes, so that a slow search never replaces a later one. */
  #refreshes = 0;
  /** What the list shows. Drawing it again unchanged would only lose the focus. */
  #shown = "";

  /**
   * @param {Store} store
   * @param {Actions} actions
   */
  constructor(store, actions) {
    this.#store = store;
    this.#actions = actions;
    store.addEventListener("change", () => void this.refresh());

    let timer = 0;
    this.#search.addEventListener("input", () => {
      clearTimeout(timer);
      timer = setTimeout(() => void this.refresh(), SEARCH_DELAY_MS);
    });
    byId("export-all", HTMLElement).addEventListener("click", async () => {
      download("chats.json", toFile(await store.all()));
    });
    const picker = byId("import-file", HTMLInputElement);
    byId("import", HTMLElement).addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      Array.from(picker.files ?? []).forEach((file) => void this.#import(file));
      picker.value = "";
    });
  }

  async refresh() {
    const turn = ++this.#refreshes;
    const query = this.#search.value.trim();
    const summaries = await this.#store.list(query);
    const shown = JSON.stringify([query, this.#actions.openId(), summaries.map(({ id, title }) => [id, title])]);
    if (turn !== this.#refreshes || shown === this.#shown) {
      return;
    }
    this.#shown = shown;
    const nothing = element("li", { className: "empty" }, query ? "Nothing matches." : "No conversations yet.");
    const items = summaries.length > 0 ? summaries.map((summary) => this.#item(summary)) : [nothing];
    byId("conversations", HTMLElement).replaceChildren(...items);
  }

  /**
   * @param {Summary} summary
   * @returns {HTMLElement}
   */
  #item({ id, title }) {
    const ariaCurrent = id === this.#actions.openId() ? "page" : null;
    const open = button(title, () => this.#actions.open(id), { className: "quiet title", title, ariaCurrent });
    const confirmDelete = async () => {
      if (confirm(`Delete “${title}”? This cannot be undone.`)) {
        await this.#actions.delete(id);
        byId("new-chat", HTMLElement).focus();
      }
    };
    const remove = button("✕", confirmDelete, { className: "quiet delete", ariaLabel: `Delete ${title}` });
    return element("li", {}, open, remove);
  }

  /** @param {File} file */
  async #import(file) {
    try {
      const conversations = fromFile(await readFile(file, "readAsText"));
      const added = await this.#store.addAll(conversations);
      const known = conversations.length - added;
      notify(`Imported ${counted(added, "conversation")}${known > 0 ? `, and had ${known} already` : ""}.`);
    } catch (error) {
      const cause = error instanceof DOMException ? describeStorageError(error) : messageOf(error);
      notify(`Nothing was imported from ${file.name}: ${cause}.`);
    }
    // On a phone the list covers the notice.
    document.body.classList.remove("browsing");
  }
}
