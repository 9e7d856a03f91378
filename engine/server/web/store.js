// Conversations in IndexedDB. Each write is one transaction, so a write that fails leaves what was saved as it was.
// What could not be written stays in memory, where it is still listed, searched and exported.

import { matches, newId, titleOf, VERSION } from "./conversation.js";
import { byId, messageOf, notify } from "./dom.js";

/**
 * @import { Conversation } from "./conversation.js"
 *
 * @typedef {object} Summary Kept apart from its conversation, so that listing reads little.
 * @property {string} id
 * @property {string} title
 * @property {number} updated
 * @property {number} revision Counts the writes, so that a tab can tell when another has written.
 */

const NAME = "pronghorn";
const SUMMARIES = "summaries";
const CONVERSATIONS = "conversations";

/**
 * @template T
 * @param {IDBRequest<T>} request
 * @returns {Promise<T>}
 */
function result(request) {
  return new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

/** @returns {Promise<IDBDatabase>} */
async function openDatabase() {
  const request = indexedDB.open(NAME, VERSION);
  request.onupgradeneeded = () => {
    request.result.createObjectStore(SUMMARIES, { keyPath: "id" });
    request.result.createObjectStore(CONVERSATIONS, { keyPath: "id" });
  };
  const database = await result(request);
  // A newer page in another tab must be able to upgrade it.
  database.onversionchange = () => database.close();
  return database;
}

/**
 * @param {Conversation} conversation
 * @param {number} revision
 * @returns {Summary}
 */
function summarise(conversation, revision) {
  return { id: conversation.id, title: titleOf(conversation), updated: conversation.updated, revision };
}

/**
 * @param {unknown} error
 * @returns {string}
 */
export function describeStorageError(error) {
  const name = error instanceof DOMException ? error.name : "";
  if (name === "QuotaExceededError") {
    return "The browser's storage is full";
  }
  if (name === "VersionError") {
    return "The browser's storage was written by a newer Pronghorn";
  }
  return `The browser's storage failed (${messageOf(error)})`;
}

/** Fires "change" when the list of conversations may have changed, in this tab or another. */
export class Store extends EventTarget {
  #database = openDatabase();
  #otherTabs = new BroadcastChannel(NAME);
  /** @type {Map<string, Conversation>} */
  #unsaved = new Map();
  /**
   * The revision that each conversation had when this tab last read or wrote it.
   * @type {WeakMap<Conversation, number>}
   */
  #revisions = new WeakMap();
  /** Writes take turns, as each needs the revision that the last one left. */
  #lastWrite = Promise.resolve();

  constructor() {
    super();
    this.#database.catch((error) => this.#warn(`${describeStorageError(error)}, so conversations are not saved.`));
    this.#otherTabs.onmessage = () => this.dispatchEvent(new Event("change"));
    addEventListener("beforeunload", (event) => {
      if (this.#unsaved.size > 0) {
        event.preventDefault();
      }
    });
  }

  /**
   * Newest first.
   * @param {string} query Empty for all.
   * @returns {Promise<Summary[]>}
   */
  async list(query) {
    /** @type {Summary[]} */
    const stored = (await this.#read(SUMMARIES, (table) => table.getAll())) ?? [];
    const unsaved = Array.from(this.#unsaved.values(), (conversation) => summarise(conversation, 0));
    const summaries = [...stored.filter(({ id }) => !this.#unsaved.has(id)), ...unsaved];
    summaries.sort((a, b) => b.updated - a.updated);
    if (query === "") {
      return summaries;
    }
    // Each is read and searched in a task of its own, so that typing goes on meanwhile.
    const found = await Promise.all(
      summaries.map(async ({ id }) => {
        const conversation = await this.get(id);
        return conversation !== undefined && matches(conversation, query);
      }),
    );
    return summaries.filter((_, index) => found[index]);
  }

  /**
   * @param {string} id
   * @returns {Promise<Conversation | undefined>}
   */
  async get(id) {
    const unsaved = this.#unsaved.get(id);
    if (unsaved) {
      return unsaved;
    }
    /** @type {{ conversation: Conversation, revision: number } | undefined} */
    const record = await this.#read(CONVERSATIONS, (table) => table.get(id));
    if (record) {
      this.#revisions.set(record.conversation, record.revision);
    }
    return record?.conversation;
  }

  /** @returns {Promise<Conversation[]>} */
  async all() {
    const conversations = await Promise.all((await this.list("")).map(({ id }) => this.get(id)));
    return conversations.filter((conversation) => conversation !== undefined);
  }

  /**
   * If another tab has changed the conversation meanwhile, both are kept, and this one gets a new id.
   * A failure is shown, not thrown.
   * @param {Conversation} conversation
   * @returns {Promise<void>}
   */
  save(conversation) {
    this.#lastWrite = this.#lastWrite.then(() => this.#saveNow(conversation));
    return this.#lastWrite;
  }

  /** @param {Conversation} conversation */
  async #saveNow(conversation) {
    const revision = this.#revisions.get(conversation) ?? 0;
    const { id } = conversation;
    try {
      await this.#write(async (transaction) => {
        /** @type {Summary | undefined} */
        const stored = await result(transaction.objectStore(SUMMARIES).get(conversation.id));
        if (stored && stored.revision !== revision) {
          conversation.id = newId();
          notify("Another tab changed this conversation, so both versions are kept in the list.");
        }
        put(transaction, conversation, revision + 1);
      });
      this.#revisions.set(conversation, revision + 1);
      this.#unsaved.delete(id);
      if (this.#unsaved.size === 0) {
        this.#warn("");
      }
    } catch (error) {
      this.#unsaved.delete(id);
      this.#unsaved.set(conversation.id, conversation);
      this.#warn(
        `${describeStorageError(error)}, so the latest messages are only in this tab. What was saved before is ` +
          "safe. Export the conversation, or delete others to make room.",
      );
    }
    this.#announce();
  }

  /**
   * Adds all or, by throwing, none. Nothing is overwritten, and what is already here is passed over.
   * @param {Conversation[]} conversations
   * @returns {Promise<number>} How many were new.
   */
  async addAll(conversations) {
    const words = (/** @type {Conversation} */ { system, messages }) =>
      JSON.stringify([system, messages.map(({ role, content }) => [role, content])]);
    let added = 0;
    await this.#write(async (transaction) => {
      for (const conversation of conversations) {
        const stored = await result(transaction.objectStore(CONVERSATIONS).get(conversation.id));
        if (!stored || words(stored.conversation) !== words(conversation)) {
          put(transaction, stored ? { ...conversation, id: newId() } : conversation, 1);
          added += 1;
        }
      }
    });
    this.#announce();
    return added;
  }

  /**
   * Then tries again to save what did not fit.
   * @param {string} id
   */
  async delete(id) {
    await this.#lastWrite;
    this.#unsaved.delete(id);
    try {
      await this.#write(async (transaction) => {
        transaction.objectStore(SUMMARIES).delete(id);
        transaction.objectStore(CONVERSATIONS).delete(id);
      });
      this.#warn("");
    } finally {
      this.#announce();
    }
    await Promise.all(Array.from(this.#unsaved.values(), (conversation) => this.save(conversation)));
  }

  /**
   * A database that cannot be opened, which has been reported, holds nothing.
   * @template T
   * @param {string} table
   * @param {(table: IDBObjectStore) => IDBRequest<T>} ask
   * @returns {Promise<T | undefined>}
   */
  async #read(table, ask) {
    const database = await this.#database.catch(() => undefined);
    return database && result(ask(database.transaction(table).objectStore(table)));
  }

  /** @param {(transaction: IDBTransaction) => Promise<void>} change */
  async #write(change) {
    const transaction = (await this.#database).transaction([SUMMARIES, CONVERSATIONS], "readwrite");
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error);
      change(transaction).catch((error) => {
        if (!transaction.error) {
          reject(error);
          transaction.abort();
        }
      });
    });
  }

  #announce() {
    this.dispatchEvent(new Event("change"));
    this.#otherTabs.postMessage("change");
  }

  /** @param {string} text Empty when all is saved. */
  #warn(text) {
    const banner = byId("storage", HTMLElement);
    banner.hidden = text === "";
    if (banner.textContent !== text) {
      banner.textContent = text;
    }
  }
}

/**
 * @param {IDBTransaction} transaction
 * @param {Conversation} conversation
 * @param {number} revision
 */
function put(transaction, conversation, revision) {
  transaction.objectStore(CONVERSATIONS).put({ id: conversation.id, version: VERSION, revision, conversation });
  transaction.objectStore(SUMMARIES).put(summarise(conversation, revision));
}
