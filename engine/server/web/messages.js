// How one message looks.

import { chip } from "./attachments.js";
import { button, copy, counted, element, formatNumber, isSendKey } from "./dom.js";
import { MarkdownView } from "./markdown.js";

/**
 * @import { Ending, Message, Stats } from "./conversation.js"
 * @import { Progress } from "./progress.js"
 */

/** @type {Record<Ending, string>} */
const ENDINGS = {
  stopped: "Stopped.",
  interrupted: "The answer was interrupted.",
  limit: "The answer reached its limit of tokens.",
  context: "The context is full, so the answer ends here. Edit an earlier message or start a new chat.",
};
const EDITOR_ROWS = 4;

/**
 * @param {Message} message
 * @param {number} laterMessages How many an edit would replace.
 * @param {(content: string) => void} resend
 * @returns {HTMLElement}
 */
export function questionView(message, laterMessages, resend) {
  const view = element("article", { className: "message user", ariaLabel: "Your message" });
  const files = element("ul", { className: "attachments" }, ...(message.attachments ?? []).map(chip));
  const bubble = element("div", { className: "bubble", dir: "auto", hidden: !message.content }, message.content);

  const edit = button("Edit", () => {
    const box = element("textarea", { value: message.content, rows: EDITOR_ROWS, ariaLabel: "Edited message" });
    const cancel = () => {
      view.replaceChildren(files, bubble, footer);
      edit.focus();
    };
    const send = () => {
      if (box.value.trim() !== "" || message.attachments) {
        resend(box.value);
      }
    };
    box.addEventListener("keydown", (event) => {
      if (isSendKey(event)) {
        event.preventDefault();
        send();
      } else if (event.key === "Escape") {
        event.stopPropagation();
        cancel();
      }
    });
    const warning = element("p", {}, `This replaces ${counted(laterMessages, "later message")}.`);
    const actions = [button("Cancel", cancel), button("Send edit", send, { className: "primary" })];
    const row = element("div", { className: "row" }, warning, ...actions);
    view.replaceChildren(files, element("div", { className: "editor" }, box, row));
    box.focus();
  });
  const footer = element("footer", {}, copyButton(message), edit);
  view.append(files, bubble, footer);
  return view;
}

/**
 * @param {Message} message
 * @returns {HTMLButtonElement}
 */
function copyButton(message) {
  return button("Copy", (source) => void copy(message.content, source));
}

/**
 * @param {Stats} stats
 * @returns {HTMLElement[]}
 */
function statsView({ speed, firstTokenMs, tokens, prompt, cached, drafted, accepted = 0 }) {
  const figures = [];
  if (speed) {
    figures.push(element("span", { className: "speed" }, `${formatNumber(speed, 1)} tokens/s`));
  }
  const texts = [
    tokens !== undefined && counted(tokens, "token"),
    firstTokenMs !== undefined && `first token in ${formatNumber(firstTokenMs)} ms`,
    prompt !== undefined && `${formatNumber(cached ?? 0)} of ${formatNumber(prompt)} cached`,
    drafted !== undefined && drafted > 0 && `${formatNumber(accepted)} of ${counted(drafted, "draft")} accepted`,
  ];
  return [...figures, ...texts.filter((text) => text !== false).map((text) => element("span", {}, text))];
}

export class AnswerView {
  #message;
  #summary = element("summary");
  #reasoning = new MarkdownView();
  #thinking = element("details", { className: "thinking" }, this.#summary, this.#reasoning.element);
  #content = new MarkdownView();
  #readingText = element("span");
  #readingBar = element("progress", { ariaLabel: "Progress through the prompt" });
  #reading = element("p", { className: "reading" }, this.#readingText, this.#readingBar);
  #ending = element("p", { className: "ending" });
  #stats = element("span", { className: "stats" });
  #actions = element("span");

  /**
   * @param {Message} message
   * @param {() => void} regenerate Offered only while this is the last message.
   */
  constructor(message, regenerate) {
    this.#message = message;
    this.#actions.append(copyButton(message), button("Regenerate", regenerate, { className: "quiet regenerate" }));
    this.#thinking.addEventListener("toggle", () => this.#reasoning.show(message.reasoning ?? ""));
    const footer = element("footer", {}, this.#stats, this.#actions);
    const parts = [this.#reading, this.#thinking, this.#content.element, this.#ending, footer];
    this.element = element("article", { className: "message assistant", ariaLabel: "Answer" }, ...parts);
  }

  /**
   * Shows the message as it now is.
   * @param {boolean} isStreaming
   * @param {Progress} [progress]
   */
  update(isStreaming, progress) {
    const { content, reasoning = "", stats = {}, ending } = this.#message;
    this.element.ariaBusy = String(isStreaming);
    this.#reading.hidden = !isStreaming || stats.firstTokenMs !== undefined;
    this.#readingText.textContent = progress?.text ?? "Reading the prompt…";
    this.#readingBar.hidden = !progress;
    this.#readingBar.value = progress?.share ?? 0;

    this.#thinking.hidden = reasoning === "";
    const summary = isStreaming && content === "" ? "Thinking…" : "Thinking";
    if (this.#summary.textContent !== summary) {
      this.#summary.textContent = summary;
    }
    if (this.#thinking.open) {
      this.#reasoning.show(reasoning);
    }
    this.#content.show(content);

    this.#ending.hidden = isStreaming || !ending;
    this.#ending.textContent = ending && !isStreaming ? ENDINGS[ending] : "";
    this.#stats.replaceChildren(...statsView(stats));
    this.#actions.hidden = isStreaming;
  }
}
