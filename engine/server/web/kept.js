// Short texts that outlive a reload: settings, the API key, and what is being typed.

import { messageOf, notify } from "./dom.js";

export class Kept {
  #area;
  #key;
  #description;
  /** Still serves this page if the browser refuses to store it. */
  #value = "";
  #hasWarned = false;

  /**
   * @param {"localStorage" | "sessionStorage"} area
   * @param {string} key
   * @param {string} description For the user, if it cannot be stored.
   */
  constructor(area, key, description) {
    this.#area = area;
    this.#key = `pronghorn.v1.${key}`;
    this.#description = description;
    try {
      this.#value = window[area].getItem(this.#key) ?? "";
    } catch {
      // A browser that blocks storage is reported at the first write.
    }
  }

  /** @returns {string} */
  get value() {
    return this.#value;
  }

  /** @param {string} text */
  set value(text) {
    this.#value = text;
    try {
      window[this.#area].setItem(this.#key, text);
    } catch (error) {
      if (!this.#hasWarned) {
        notify(`A reload will lose ${this.#description}, which the browser refused to store: ${messageOf(error)}`);
      }
      this.#hasWarned = true;
    }
  }
}
