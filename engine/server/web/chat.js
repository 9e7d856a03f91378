// The open conversation: sending, stopping, editing and regenerating. A conversation changes only once the server has
// taken the request, so a refusal costs nothing.

import { Composer } from "./composer.js";
import { explain } from "./connection.js";
import { newConversation, toFile, toRequest } from "./conversation.js";
import { byId, download, notify } from "./dom.js";
import { Generation } from "./generation.js";
import { AnswerView, questionView } from "./messages.js";

/**
 * @import { Connection } from "./connection.js"
 * @import { Conversation, Message } from "./conversation.js"
 * @import { Settings } from "./settings.js"
 * @import { Store } from "./store.js"
 */

const DRAW_MS = 50;
const SAVE_MS = 2000;
/** The view follows a growing answer while it is scrolled to within this many pixels of the end. */
const NEAR_END = 40;

export class Chat {
  /** @type {Conversation} */
  conversation;
  #store;
  #settings;
  #composer;
  /**
   * An answer goes on while another conversation is open.
   * @type {{ conversation: Conversation, generation: Generation, done: Promise<void> } | undefined}
   */
  #running;
  /** @type {Map<Message, AnswerView>} */
  #answers = new Map();
  #scroller = byId("scroller", HTMLElement);
  #isFollowing = true;

  /**
   * @param {Store} store
   * @param {Settings} settings
   * @param {Connection} connection
   */
  constructor(store, settings, connection) {
    this.#store = store;
    this.#settings = settings;
    this.conversation = newConversation(settings.system);
    this.#composer = new Composer(
      (question) => this.#ask([...this.conversation.messages, question], () => this.#composer.clear(question)),
      () => connection.props?.modalities.vision ?? false,
    );
    byId("stop", HTMLElement).addEventListener("click", () => this.#running?.generation.stop());
    byId("chat", HTMLElement).addEventListener("keydown", (event) => {
      if (event.key === "Escape" && !event.isComposing) {
        this.#running?.generation.stop();
      }
    });
    byId("export", HTMLElement).addEventListener("click", () => download("chat.json", toFile([this.conversation])));
    this.#followTheEnd();
  }

  /** @param {string} id One that is not stored starts a new conversation. */
  async open(id) {
    const running = this.#running?.conversation;
    const stored = id === running?.id ? running : id && (await this.#store.get(id));
    this.conversation = stored || newConversation(this.#settings.system);
    this.#answers.clear();
    this.#draw();
  }

  focus() {
    this.#composer.focus();
  }

  /** @param {string} system */
  setSystem(system) {
    if (system !== this.conversation.system) {
      this.conversation.system = system;
      if (this.conversation.messages.length > 0) {
        void this.#store.save(this.conversation);
      }
    }
  }

  /** @param {string} id */
  async delete(id) {
    if (id === this.#running?.conversation.id) {
      this.#running.generation.stop();
      await this.#running.done;
    }
    if (id === this.conversation.id) {
      await this.open("");
    }
    await this.#store.delete(id);
  }

  /**
   * @param {Message[]} messages What the conversation is to be, up to the answer.
   * @param {() => void} [onTaken]
   */
  #ask(messages, onTaken) {
    if (this.#running) {
      notify("An answer is still being written. Wait for it, or stop it first.");
      return;
    }
    notify("");
    const { conversation } = this;
    const generation = new Generation();
    const done = this.#generate(conversation, messages, generation, onTaken).finally(() => {
      this.#running = undefined;
      this.#answers.get(generation.answer)?.update(false);
      this.#drawButtons();
    });
    this.#running = { conversation, generation, done };
    this.#drawButtons();
  }

  /**
   * @param {Conversation} conversation
   * @param {Message[]} messages
   * @param {Generation} generation
   * @param {() => void} [onTaken]
   */
  async #generate(conversation, messages, generation, onTaken) {
    try {
      await generation.start({ ...this.#settings.requestFields(), messages: toRequest(conversation.system, messages) });
    } catch (error) {
      notify(generation.wasStopped ? "" : `${explain(error)} Nothing was sent.`);
      return;
    }
    onTaken?.();
    conversation.messages = [...messages, generation.answer];
    conversation.updated = Date.now();
    void this.#store.save(conversation);
    if (conversation === this.conversation) {
      this.#draw();
      this.#composer.focus();
    }

    const timers = [
      setInterval(() => this.#answers.get(generation.answer)?.update(true, generation.progress), DRAW_MS),
      setInterval(() => void this.#store.save(conversation), SAVE_MS),
    ];
    try {
      await generation.finish();
    } catch (error) {
      notify(`${explain(error)} The answer is kept as far as it came.`);
    }
    timers.forEach(clearInterval);
    await this.#store.save(conversation);
  }

  #draw() {
    const { messages } = this.conversation;
    const earlierViews = this.#answers;
    this.#answers = new Map();
    const views = messages.map((message, index) => {
      const before = () => messages.slice(0, index);
      if (message.role === "user") {
        const resend = (/** @type {string} */ content) => this.#ask([...before(), { ...message, content }]);
        return questionView(message, messages.length - index - 1, resend);
      }
      const view = earlierViews.get(message) ?? new AnswerView(message, () => this.#ask(before()));
      view.update(message === this.#running?.generation.answer);
      this.#answers.set(message, view);
      return view.element;
    });
    byId("messages", HTMLElement).replaceChildren(...views);
    byId("welcome", HTMLElement).hidden = messages.length > 0;
    byId("export", HTMLElement).hidden = messages.length === 0;
    this.#isFollowing = true;
    this.#scroller.scrollTop = this.#scroller.scrollHeight;
  }

  #drawButtons() {
    const stop = byId("stop", HTMLElement);
    const send = byId("send", HTMLElement);
    if (document.activeElement === stop || document.activeElement === send) {
      this.#composer.focus();
    }
    stop.hidden = !this.#running;
    send.hidden = !stop.hidden;
  }

  #followTheEnd() {
    const scroller = this.#scroller;
    let lastTop = 0;
    scroller.addEventListener("scroll", () => {
      const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < NEAR_END;
      // Text that has grown since the last scroll is no reason to stop following. Only a move upwards is.
      this.#isFollowing = isAtEnd || (this.#isFollowing && scroller.scrollTop >= lastTop);
      lastTop = scroller.scrollTop;
    });
    // What the user unfolds or edits must stay where they are looking.
    scroller.addEventListener("click", () => (this.#isFollowing &&= this.#running !== undefined));
    const observer = new ResizeObserver(() => {
      if (this.#isFollowing) {
        scroller.scrollTop = scroller.scrollHeight;
      }
    });
    observer.observe(byId("messages", HTMLElement));
    observer.observe(scroller);
  }
}
