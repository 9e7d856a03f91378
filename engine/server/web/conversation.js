// A conversation as it is stored, exported and sent. `pronghorn run` saves and loads the same file.

/**
 * @typedef {{ name: string, text: string } | { name: string, image: string }} Attachment An image is a data URL.
 *
 * @typedef {Partial<Record<(typeof STATS)[number], number>>} Stats
 *
 * @typedef {(typeof ENDINGS)[number]} Ending Why an answer is not whole.
 *
 * @typedef {object} Message
 * @property {"user" | "assistant"} role
 * @property {string} content
 * @property {string} [reasoning]
 * @property {Attachment[]} [attachments]
 * @property {Stats} [stats]
 * @property {Ending} [ending]
 *
 * @typedef {object} Conversation
 * @property {string} id
 * @property {number} updated Milliseconds since 1970.
 * @property {string} system
 * @property {Message[]} messages
 */

const FORMAT = "pronghorn-chat";
export const VERSION = 1;

const STATS = /** @type {const} */ (["speed", "firstTokenMs", "tokens", "prompt", "cached", "drafted", "accepted"]);
const ENDINGS = /** @type {const} */ (["stopped", "interrupted", "limit", "context"]);
const TITLE_LETTERS = 80;
const ID_WORDS = 4;
export const INLINE_IMAGE = /^data:image\/(png|jpeg|webp|gif);base64,/;

/**
 * `crypto.randomUUID` is missing over plain HTTP to another machine.
 * @returns {string}
 */
export function newId() {
  return Array.from(crypto.getRandomValues(new Uint32Array(ID_WORDS)), (word) => word.toString(36)).join("");
}

/**
 * @param {string} system
 * @returns {Conversation}
 */
export function newConversation(system) {
  return { id: newId(), updated: Date.now(), system, messages: [] };
}

/**
 * @param {Conversation} conversation
 * @returns {string}
 */
export function titleOf({ messages: [first] }) {
  const text = first?.content.trim() || first?.attachments?.[0]?.name || "Untitled";
  // A letter may take two code units, and must not be cut between them.
  const letters = Array.from(text.slice(0, 2 * TITLE_LETTERS));
  return letters.slice(0, TITLE_LETTERS).join("").replace(/\s+/g, " ");
}

/**
 * Whether every word of the query is somewhere in the conversation, in any case.
 * @param {Conversation} conversation
 * @param {string} query
 * @returns {boolean}
 */
export function matches(conversation, query) {
  const fold = (/** @type {string} */ text) => text.normalize("NFC").toLowerCase();
  const text = fold(conversation.messages.map(textOf).join("\n"));
  const words = fold(query).split(/\s+/);
  return words.every((word) => text.includes(word));
}

/**
 * A message's words, after its text files. Each file is in a fence longer than any run of backticks in it.
 * @param {Message} message
 * @returns {string}
 */
function textOf({ content, attachments = [] }) {
  const files = attachments.filter((attachment) => "text" in attachment);
  const fenced = files.map(({ name, text }) => {
    const longestRun = (text.match(/`+/g) ?? []).reduce((longest, run) => Math.max(longest, run.length), 2);
    const fence = "`".repeat(longestRun + 1);
    return `File: ${name}\n${fence}\n${text.replace(/\n$/, "")}\n${fence}`;
  });
  return [...fenced, content].filter((text) => text !== "").join("\n\n");
}

/**
 * The `messages` of a chat completion.
 * @param {string} system
 * @param {Message[]} messages
 * @returns {object[]}
 */
export function toRequest(system, messages) {
  const turns = messages.map((message) => {
    const images = (message.attachments ?? []).filter((attachment) => "image" in attachment);
    const parts = images.map(({ image }) => ({ type: "image_url", image_url: { url: image } }));
    const text = textOf(message);
    const content = parts.length > 0 ? [...parts, { type: "text", text }] : text;
    return { role: message.role, content, reasoning_content: message.reasoning };
  });
  return system ? [{ role: "system", content: system }, ...turns] : turns;
}

/**
 * @param {Conversation[]} conversations
 * @returns {string}
 */
export function toFile(conversations) {
  return JSON.stringify({ format: FORMAT, version: VERSION, conversations }, null, 2);
}

/**
 * Takes all of a file or, by throwing the cause, none of it. Unknown fields are left out.
 * @param {string} text
 * @returns {Conversation[]}
 */
export function fromFile(text) {
  const file = asObject(JSON.parse(text), "the file");
  if (file.format !== FORMAT) {
    throw new Error("it is not a file of Pronghorn's conversations");
  }
  if (file.version !== VERSION) {
    throw new Error(`it has version ${JSON.stringify(file.version)}, and this page reads ${VERSION}`);
  }
  return asList(file.conversations, "conversations", readConversation);
}

/**
 * @param {Record<string, unknown>} fields
 * @param {string} path
 * @returns {Conversation}
 */
function readConversation(fields, path) {
  return {
    id: asText(fields.id ?? "", `${path}.id`) || newId(),
    updated: Number.isFinite(fields.updated) ? Number(fields.updated) : Date.now(),
    system: asText(fields.system ?? "", `${path}.system`),
    messages: asList(fields.messages, `${path}.messages`, readMessage),
  };
}

/**
 * @param {Record<string, unknown>} fields
 * @param {string} path
 * @returns {Message}
 */
function readMessage(fields, path) {
  if (fields.role !== "user" && fields.role !== "assistant") {
    throw new Error(`${path}.role is neither user nor assistant`);
  }
  /** @type {Message} */
  const message = { role: fields.role, content: asText(fields.content, `${path}.content`) };
  if (fields.reasoning) {
    message.reasoning = asText(fields.reasoning, `${path}.reasoning`);
  }
  if (fields.attachments) {
    message.attachments = asList(fields.attachments, `${path}.attachments`, readAttachment);
  }
  if (fields.stats) {
    const stats = asObject(fields.stats, `${path}.stats`);
    const known = STATS.filter((name) => Number.isFinite(stats[name]));
    message.stats = Object.fromEntries(known.map((name) => [name, Number(stats[name])]));
  }
  const ending = ENDINGS.find((ending) => ending === fields.ending);
  return ending ? { ...message, ending } : message;
}

/**
 * @param {Record<string, unknown>} fields
 * @param {string} path
 * @returns {Attachment}
 */
function readAttachment(fields, path) {
  const name = asText(fields.name, `${path}.name`);
  if (fields.image === undefined) {
    return { name, text: asText(fields.text, `${path}.text`) };
  }
  const image = asText(fields.image, `${path}.image`);
  if (!INLINE_IMAGE.test(image)) {
    throw new Error(`${path}.image is not the data URL of a PNG, JPEG, WebP or GIF`);
  }
  return { name, image };
}

/**
 * @param {unknown} value
 * @param {string} path
 * @returns {string}
 */
function asText(value, path) {
  if (typeof value !== "string") {
    throw new Error(`${path} is not text`);
  }
  return value;
}

/**
 * @param {unknown} value
 * @param {string} path
 * @returns {Record<string, unknown>}
 */
function asObject(value, path) {
  if (typeof value !== "object" || value === null || Array.isArray(value)) {
    throw new Error(`${path} is not a JSON object`);
  }
  return { ...value };
}

/**
 * @template T
 * @param {unknown} value A list of objects.
 * @param {string} path
 * @param {(fields: Record<string, unknown>, path: string) => T} read
 * @returns {T[]}
 */
function asList(value, path, read) {
  if (!Array.isArray(value)) {
    throw new Error(`${path} is not a list`);
  }
  return value.map((item, index) => read(asObject(item, `${path}[${index}]`), `${path}[${index}]`));
}
