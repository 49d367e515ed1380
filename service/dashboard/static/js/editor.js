// A text area over numbered lines, of which one may be marked.

import { element, redraw } from "./dom.js";

export class Editor {
  #marked = 0;

  constructor(area) {
    this.area = area;
    area.addEventListener("keydown", (event) => this.#indent(event));
  }

  /** Number the lines of this text, which the area is to show. */
  draw(text = this.area.value) {
    const count = text.split("\n").length;
    const line = (_, n) => element("li", { className: n + 1 === this.#marked ? "bad" : "" });
    redraw(this.area.previousElementSibling, [count, this.#marked], () => Array.from({ length: count }, line));
    this.area.scrollTop = 0;
  }

  /** Lines count from 1. With none, the mark goes. */
  mark(line = 0) {
    this.#marked = line;
    this.area.ariaInvalid = line ? "true" : null;
    this.draw();
  }

  goTo(line, column) {
    const before = this.area.value.split("\n").slice(0, line - 1);
    const position = before.reduce((sum, text) => sum + text.length + 1, (column || 1) - 1);
    this.area.setSelectionRange(position, position);
    this.area.focus({ preventScroll: true });
    this.area.previousElementSibling.children[line - 1]?.scrollIntoView({ block: "center" });
  }

  /** Enter indents. Tab is left to move the focus. */
  #indent(event) {
    if (event.key !== "Enter" || event.isComposing) return;
    const line = this.area.value.slice(0, this.area.selectionStart).split("\n").at(-1);
    event.preventDefault();
    // Unlike a change of the value, this can be undone.
    document.execCommand("insertText", false, `\n${line.match(/^[ \t]*/)[0]}${line.endsWith(":") ? "    " : ""}`);
  }
}
