import { inPageWords } from "./wording.js";

export const byId = (id) => document.getElementById(id);

/** A string among the children becomes text, never markup. Those that are false or empty are left out. */
export function element(tag, { dataset = {}, ...properties } = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  Object.assign(made.dataset, dataset);
  made.append(...children.filter(Boolean));
  return made;
}

export const button = (label, onclick, properties = {}) => element("button", { type: "button", onclick, ...properties }, label);

/** A choice is a value, or a value and its label. */
export const options = (choices) => choices.map((each) => [each].flat()).map(([value, label = value]) => new Option(label, value));

const signatures = new WeakMap();

/** Fill the place with `make()`, unless it was last made from the same facts. The focus stays with its field. */
export function redraw(place, facts, make) {
  if (signatures.get(place) === JSON.stringify(facts)) return;
  signatures.set(place, JSON.stringify(facts));
  const focused = place.contains(document.activeElement) && document.activeElement.name;
  place.replaceChildren(...make().filter(Boolean));
  if (focused) place.querySelector(`[name="${CSS.escape(focused)}"]`)?.focus();
}

/** Of the service's own HTML, in which its templates have escaped users' text. */
export const parsed = (html) => new DOMParser().parseFromString(html, "text/html");

export function errorNote({ code = "page_error", message, extras = [] }) {
  const title = element("strong", { className: "sentence" }, String(code).replaceAll("_", " "));
  const note = element("div", { className: "note bad" }, title, element("p", {}, inPageWords(message)), ...extras);
  const back = new URLSearchParams({ next: location.pathname + location.search });
  if (code === "unauthorized") note.append(element("a", { href: `/sign-in?${back}` }, "Sign in, and come back to this page"));
  return note;
}

export function size(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), 3);
  return `${(bytes / 1024 ** power).toFixed(power ? 1 : 0)} ${["Bytes", "KiB", "MiB", "GiB"][power]}`;
}
