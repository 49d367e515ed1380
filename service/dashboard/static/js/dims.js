// The ranges of dynamic dimensions: a row for each name that the form's shapes have.

import { badField } from "./api.js";
import { unlessEmpty, valueOf } from "./json.js";

const KEYS = ["min", "max", "step", "typical"];

export class Dims {
  #place; #rows = new Map(); #given; #shown = [];

  constructor(place) {
    this.#place = place;
    this.#given = new Map(Object.entries(JSON.parse(place.dataset.given)));
  }

  /** A name that comes back gets its row again, with what was typed there. */
  show(names) {
    const wanted = [...new Set(names)];
    if (JSON.stringify(wanted) === JSON.stringify(this.#shown)) return;
    this.#shown = wanted;
    this.#place.hidden = !wanted.length;
    this.#place.querySelector("[data-rows]").replaceChildren(...wanted.map((name) => this.#row(name)));
  }

  /** An export may leave a dimension open. */
  read(needsMax) {
    const ranges = this.#shown.map((name) => {
      const boxes = [...this.#row(name).querySelectorAll("input")];
      const range = unlessEmpty(Object.fromEntries(KEYS.map((key, index) => [key, valueOf("number", boxes[index])])));
      if (!range?.max && (range || needsMax)) {
        throw badField(boxes[KEYS.indexOf("max")].dataset.field, `"${name}" needs a largest size; fill it in, or put a number in its place in the shapes`);
      }
      return [name, range];
    });
    return unlessEmpty(Object.fromEntries(ranges));
  }

  #row(name) {
    if (!this.#rows.has(name)) {
      const row = this.#place.querySelector("template").content.firstElementChild.cloneNode(true);
      row.querySelector("code").textContent = name;
      row.querySelectorAll("input").forEach((box, index) => {
        box.ariaLabel = `${box.ariaLabel} of ${name}`;
        box.dataset.field = `dims.${name}.${KEYS[index]}`;
        box.value = this.#given.get(name)?.[KEYS[index]] ?? "";
      });
      this.#rows.set(name, row);
    }
    return this.#rows.get(name);
  }
}
