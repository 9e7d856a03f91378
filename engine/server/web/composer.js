// The box where a message is typed. It is emptied only once the server has taken the message.

import { chip, readAttachment } from "./attachments.js";
import { button, byId, isSendKey, messageOf, notify } from "./dom.js";
import { Kept } from "./kept.js";

/** @import { Attachment, Message } from "./conversation.js" */

export class Composer {
  #box = byId("prompt", HTMLTextAreaElement);
  #draft = new Kept("sessionStorage", "draft", "what is being typed");
  /** @type {Attachment[]} */
  #attachments = [];
  #takesImages;

  /**
   * @param {(message: Message) => void} send
   * @param {() => boolean} takesImages
   */
  constructor(send, takesImages) {
    this.#takesImages = takesImages;
    this.#box.value = this.#draft.value;
    this.#fit();
    this.#box.addEventListener("input", () => this.#changed());

    const form = byId("composer", HTMLFormElement);
    form.addEventListener("submit", (event) => {
      event.preventDefault();
      const content = this.#box.value;
      if (this.#attachments.length > 0) {
        send({ role: "user", content, attachments: [...this.#attachments] });
      } else if (content.trim() !== "") {
        send({ role: "user", content });
      }
    });
    this.#box.addEventListener("keydown", (event) => {
      if (isSendKey(event)) {
        event.preventDefault();
        form.requestSubmit();
      }
    });
    this.#listenForFiles();
  }

  focus() {
    this.#box.focus();
  }

  /**
   * Takes out what was sent, and leaves anything typed or attached since.
   * @param {Message} sent
   */
  clear({ content, attachments = [] }) {
    if (this.#box.value.startsWith(content)) {
      this.#box.value = this.#box.value.slice(content.length);
      this.#changed();
    }
    this.#setAttachments(this.#attachments.filter((attachment) => !attachments.includes(attachment)));
  }

  #changed() {
    this.#draft.value = this.#box.value;
    this.#fit();
  }

  #fit() {
    this.#box.style.height = "auto";
    // A hidden box has no height to measure.
    this.#box.style.height = this.#box.scrollHeight > 0 ? `${this.#box.scrollHeight}px` : "auto";
  }

  #listenForFiles() {
    const picker = byId("attach-files", HTMLInputElement);
    byId("attach", HTMLButtonElement).addEventListener("click", () => picker.click());
    picker.addEventListener("change", () => {
      void this.#attach(Array.from(picker.files ?? []));
      picker.value = "";
    });

    /**
     * @param {Event} event
     * @param {DataTransfer | null} data
     */
    const takeFiles = (event, data) => {
      if (data?.files.length) {
        event.preventDefault();
        void this.#attach(Array.from(data.files));
      }
    };
    this.#box.addEventListener("paste", (event) => {
      // Office programs copy a picture of the text along with it.
      if (!event.clipboardData?.types.includes("text/html") || !event.clipboardData.getData("text/plain")) {
        takeFiles(event, event.clipboardData);
      }
    });
    const chat = byId("chat", HTMLElement);
    chat.addEventListener("dragover", (event) => event.preventDefault());
    chat.addEventListener("drop", (event) => takeFiles(event, event.dataTransfer));
  }

  /** @param {File[]} files */
  async #attach(files) {
    const problems = [];
    for (const file of files) {
      try {
        const attachment = await readAttachment(file, this.#takesImages());
        this.#setAttachments([...this.#attachments, attachment]);
      } catch (error) {
        problems.push(`${file.name} cannot be attached: ${messageOf(error)}.`);
      }
    }
    notify(problems.join(" "));
  }

  /** @param {Attachment[]} attachments */
  #setAttachments(attachments) {
    this.#attachments = attachments;
    const chips = attachments.map((attachment) => {
      const remove = () => {
        this.#setAttachments(this.#attachments.filter((other) => other !== attachment));
        this.focus();
      };
      const item = chip(attachment);
      item.append(button("✕", remove, { ariaLabel: `Remove ${attachment.name}` }));
      return item;
    });
    byId("attachments", HTMLElement).replaceChildren(...chips);
  }
}
