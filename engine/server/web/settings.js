// The system prompt, sampling, thinking and the theme.

import { apiKey } from "./api.js";
import { byId, element, formatNumber } from "./dom.js";
import { Kept } from "./kept.js";

/** @import { Props } from "./api.js" */

/** `name` is the request's field. */
const SAMPLING = [
  { name: "temperature", label: "Temperature", min: "0", step: "any" },
  { name: "top_k", label: "Top-k", min: "0", step: "1" },
  { name: "top_p", label: "Top-p", min: "0", max: "1", step: "any" },
  { name: "min_p", label: "Min-p", min: "0", max: "1", step: "any" },
  { name: "repeat_penalty", label: "Repeat penalty", min: "0", step: "any" },
  { name: "presence_penalty", label: "Presence penalty", step: "any" },
  { name: "n_predict", label: "Max tokens", min: "1", step: "1", unset: "no limit" },
  { name: "seed", label: "Seed", min: "0", step: "1", unset: "server's" },
];
const DEFAULT_DECIMALS = 3;

/**
 * A control of the dialog, and its stored value.
 * @param {string} name
 * @param {HTMLInputElement | HTMLSelectElement | HTMLTextAreaElement} control
 */
function setting(name, control) {
  return { name, control, kept: new Kept("localStorage", name, "the settings") };
}

export class Settings {
  #dialog = byId("settings", HTMLDialogElement);
  #system = setting("system", byId("system", HTMLTextAreaElement));
  #thinking = setting("thinking", byId("thinking", HTMLSelectElement));
  #theme = setting("theme", byId("theme", HTMLSelectElement));
  #sampling = SAMPLING.map(({ name, label, unset = "", ...range }) => {
    const input = element("input", { type: "number", ...range });
    byId("sampling", HTMLElement).append(element("label", {}, label, input));
    return { ...setting(name, input), unset };
  });
  #all = [this.#system, this.#thinking, this.#theme, ...this.#sampling];

  /** @param {(system: string) => void} onSave */
  constructor(onSave) {
    document.documentElement.dataset.theme = this.#theme.kept.value;
    byId("settings-form", HTMLFormElement).addEventListener("submit", (event) => {
      event.preventDefault();
      this.#all.forEach(({ control, kept }) => (kept.value = control.value));
      document.documentElement.dataset.theme = this.#theme.kept.value;
      this.#dialog.close();
      onSave(this.system);
    });
    byId("cancel-settings", HTMLElement).addEventListener("click", () => this.#dialog.close());
    byId("forget-key", HTMLElement).addEventListener("click", () => {
      apiKey.value = "";
      this.#dialog.close();
    });
  }

  /**
   * For a new conversation.
   * @returns {string}
   */
  get system() {
    return this.#system.kept.value;
  }

  /**
   * @param {string} system The open conversation's.
   * @param {Props | undefined} props
   */
  open(system, props) {
    this.#all.forEach(({ control, kept }) => (control.value = kept.value));
    this.#system.control.value = system;
    for (const { name, control, unset } of this.#sampling) {
      const value = props?.default_generation_settings.params[name];
      const isSet = value !== undefined && (value >= 0 || unset === "");
      control.setAttribute("placeholder", isSet ? formatNumber(value, DEFAULT_DECIMALS) : unset);
    }
    byId("forget-key", HTMLElement).hidden = apiKey.value === "";
    this.#dialog.showModal();
  }

  /**
   * Only what the user has set, so that the rest follows the server.
   * @returns {object}
   */
  requestFields() {
    const given = this.#sampling.filter(({ kept }) => kept.value !== "");
    const fields = Object.fromEntries(given.map(({ name, kept }) => [name, Number(kept.value)]));
    const thinking = this.#thinking.kept.value;
    return thinking ? { ...fields, chat_template_kwargs: { enable_thinking: thinking === "on" } } : fields;
  }
}
