// The one model of a form. The fields, the curl line and the request are drawn from it, and never from each other.
//
// A control shows the key that is its `name`, or else its `data-default`. A checkbox with a `value` is one item of a
// list. Keys hold the names of inputs and attrs, not their positions, and outlast their controls.

import { byId } from "./dom.js";
import { read } from "./json.js";
import * as storage from "./storage.js";

export const newId = () => Math.random().toString(36).slice(2, 12);
const isListed = (control) => control.type === "checkbox" && control.hasAttribute("value");

export class Draft {
  #form; #name; #seed; #state; #replaced;
  #onChange = () => {};

  /** A form that was filled in from an earlier request has no name: each visit is a draft of its own. */
  constructor(form) {
    const { seed, draft, sent } = form.dataset;
    [this.#form, this.#name] = [form, draft || this.#nameInAddress()];
    this.#seed = (sent && storage.load(sent)) || JSON.parse(seed);
    const kept = storage.load(this.#name);
    this.#state = kept ?? this.#seed;
    this.isRestored = JSON.stringify(this.#state) !== JSON.stringify(this.#seed);
    this.#say(this.isRestored ? "Your draft is restored." : "");
    form.addEventListener("input", ({ target }) => target.name && this.#take(target));
    byId("start-over").addEventListener("click", () => this.replace(this.#seed, "The form is as it began."));
    byId("undo").addEventListener("click", () => this.replace(this.#replaced));
  }

  #nameInAddress() {
    const address = new URL(location);
    if (!address.searchParams.has("draft")) address.searchParams.set("draft", newId());
    history.replaceState(null, "", address);
    return `copy/${address.searchParams.get("draft")}`;
  }

  /** `onChange(isReplaced)` makes the parts that depend on the state, now and after each change. */
  follow(onChange) {
    this.#onChange = onChange;
    this.#draw(true);
    // Browsers put their own memory of a form into it on Back.
    addEventListener("pageshow", () => this.#draw(false));
  }

  get keys() {
    return Object.keys(this.#state);
  }

  get(key, otherwise = "") {
    return this.#state[key] ?? otherwise;
  }

  /** The text as JSON of this kind, or undefined if it is blank. */
  read(kind, key, field = key) {
    return read(kind, this.get(key), field);
  }

  /** A key that is set to undefined goes. */
  set(changes, isReplaced = false) {
    const pairs = Object.entries({ ...this.#state, ...changes });
    this.#state = Object.fromEntries(pairs.filter(([, value]) => value !== undefined));
    if (!storage.save(this.#name, this.#state)) this.#say("This browser cannot keep the draft, so a reload would lose it.");
    this.#draw(isReplaced);
  }

  /** With a remark, it can be undone. */
  replace(state, remark) {
    [this.#replaced, this.#state] = [this.#state, state];
    this.#say(remark ?? "", Boolean(remark));
    this.set({}, true);
  }

  saveAs(name) {
    storage.save(name, this.#state);
  }

  #say(text, canUndo = false) {
    byId("draft-remark").textContent = text;
    byId("undo").hidden = !canUndo;
  }

  #take(control) {
    const { name, type, value, checked } = control;
    control.ariaInvalid = null;
    // It would now undo the user's own work too.
    if (!byId("undo").hidden) this.#say("");
    if (isListed(control)) this.set({ [name]: [...this.get(name, []).filter((each) => each !== value), ...(checked ? [value] : [])] });
    else this.set({ [name]: type === "checkbox" ? checked : value });
  }

  #draw(isReplaced) {
    this.#onChange(isReplaced);
    for (const control of this.#form.querySelectorAll(":is(input, select, textarea)[name]")) {
      const value = this.get(control.name, control.dataset.default ?? "");
      if (isListed(control)) control.checked = this.get(control.name, []).includes(control.value);
      else if (control.type === "checkbox") control.checked = Boolean(value);
      else if (control.type === "radio") control.checked = value === control.value;
      else if (control.value !== value) show(control, value);
      // What will be sent is never out of sight.
      if (value && (isReplaced || !control.dataset.isDrawn)) control.closest("details")?.setAttribute("open", "");
      control.dataset.isDrawn = "true";
    }
  }
}

function show(control, value) {
  if (control.options && ![...control.options].some((each) => each.value === value)) control.add(new Option(value, value));
  control.value = value;
}
