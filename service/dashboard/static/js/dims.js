// The ranges of dynamic dimensions: a row for each name that the form's shapes have.

import { badField } from "./api.js";
import { byId, element, redraw } from "./dom.js";
import { jsonOf, unlessEmpty } from "./json.js";

const COLUMNS = { min: ["Least", "1"], max: ["Largest", "512"], step: ["Step", "1"], typical: ["Typical", "Halfway"] };

function row(name) {
  const boxes = Object.entries(COLUMNS).map(([key, [title, placeholder]]) => {
    const field = `dims.${name}.${key}`;
    const hint = key === "max" ? `Such as ${placeholder}` : placeholder;
    return element("input", { name: field, dataset: { field }, inputMode: "numeric", ariaLabel: `${title} size of ${name}`, placeholder: hint });
  });
  return element("div", { className: "range" }, element("code", {}, name), ...boxes);
}

export function drawDims(names) {
  const titles = Object.values(COLUMNS).map(([title]) => element("small", {}, title));
  const head = element("div", { className: "range", ariaHidden: "true" }, element("span"), ...titles);
  byId("dims").hidden = !names.length;
  redraw(byId("ranges"), names, () => [head, ...[...new Set(names)].map(row)]);
}

/** An export may leave a dimension open. */
export function dimsOf(draft, names, needsMax) {
  const ranges = names.map((name) => {
    const range = unlessEmpty(Object.fromEntries(Object.keys(COLUMNS).map((key) => [key, draft.read("number", `dims.${name}.${key}`)])));
    if (!range?.max && (range || needsMax)) {
      throw badField(`dims.${name}.max`, `"${name}" needs a largest size; fill it in, or put a number in its place in the shapes`);
    }
    const isFixed = range?.min && jsonOf(range) === jsonOf({ min: range.max, max: range.max });
    return [name, isFixed ? range.max : range];
  });
  return unlessEmpty(Object.fromEntries(ranges));
}
