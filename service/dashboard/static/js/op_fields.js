// An op's inputs and attrs: their fields, and their part of the request. `op` is an OpForm of op_forms.py.

import { badField } from "./api.js";
import { button, byId, element, options, redraw } from "./dom.js";
import { namesInShape, unlessEmpty } from "./json.js";

const small = (text, properties = {}) => element("small", properties, text);
const stack = (...children) => element("fieldset", { className: "stack tight" }, ...children);

/** Rows that the user adds have ids, so that removing one moves no other's values. */
const idsOf = (draft, list, least = 0) => draft.get(list, least ? [0] : []);

function adder(draft, label, list, least, firstKey, copied = () => ({})) {
  return element("div", {}, button(label, () => {
    const ids = idsOf(draft, list, least);
    const id = Math.max(-1, ...ids) + 1;
    const stale = draft.keys.filter((key) => key.startsWith(`${list}.${id}.`)).map((key) => [key, undefined]);
    draft.set({ ...Object.fromEntries(stale), ...copied(id, ids.at(-1)), [list]: [...ids, id] });
    document.querySelector(`[name="${list}.${id}.${firstKey}"]`).focus();
  }, { id: `add-${list}` }));
}

function remover(draft, label, list, least, id) {
  const remove = () => {
    draft.set({ [list]: idsOf(draft, list, least).filter((each) => each !== id) });
    byId(`add-${list}`).focus();
  };
  return button("Remove", remove, { className: "quiet", ariaLabel: `Remove ${label}` });
}

/** One for each position in the request. */
const operandsOf = (draft, op) =>
  op.inputs.flatMap((input) =>
    input.repeats
      ? idsOf(draft, "rows", !input.optional).map((id, n) => ({ ...input, id, key: `rows.${id}`, name: `${input.name}[${n}]`, optional: false }))
      : { ...input, key: `input.${input.name}` },
  );

export const dimensionsOf = (draft, op) => operandsOf(draft, op).flatMap(({ key }) => namesInShape(draft.get(`${key}.shape`)));

function operandRow(draft, { name, key, id, hint, optional, repeats, dtypes, usual_dtype }, position, least) {
  const control = (tag, part, label, { dataset, ...properties }, ...children) =>
    element(tag, { name: `${key}.${part}`, ariaLabel: `${label} of ${name}`, dataset: { field: `inputs[${position}].${part}`, ...dataset }, ...properties }, ...children);
  return element(
    "div",
    { className: "operand" },
    element("span", { className: "mono", title: hint }, name, " ", optional && small("optional"), repeats && remover(draft, name, "rows", least, id)),
    control("input", "shape", "Shape", { className: "shape", placeholder: optional ? "Left out" : "Such as 8, 64" }),
    control("select", "dtype", "Dtype", { dataset: { default: usual_dtype } }, ...options(dtypes)),
    control("input", "value", "Constant value", { placeholder: "Not a constant" }),
  );
}

function inputFields(draft, op) {
  const [operands, repeated] = [operandsOf(draft, op), op.inputs.find((each) => each.repeats)];
  const least = repeated && !repeated.optional;
  const titles = ["Shape, with names for sizes that change, or [] for a scalar", "Dtype", "Value, such as [1, 2]"].map((each) => small(each));
  const sameDtype = (id, last) => ({ [`rows.${id}.dtype`]: draft.get(`rows.${last}.dtype`, null) ?? undefined });
  return stack(
    element("legend", {}, "Inputs"),
    repeated?.optional && small(repeated.hint),
    operands.length && element("div", { className: "operand titles", ariaHidden: "true" }, element("span"), ...titles),
    ...operands.map((each, position) => operandRow(draft, each, position, least)),
    repeated && adder(draft, "Add an input", "rows", least, "shape", sameDtype),
  );
}

function attrField({ name, required, written_default, hint, choices }) {
  const key = `attrs.${name}`;
  const labelled = choices.map((each) => [JSON.stringify(each), String(each)]);
  const control = choices.length
    ? element("select", { name: key, dataset: { field: key, default: written_default } }, ...options(written_default ? labelled : ["", ...labelled]))
    : element("input", { name: key, dataset: { field: key }, placeholder: written_default });
  const title = element("span", { className: "mono" }, name, required && " ", required && small("required"));
  return element("label", { className: "field" }, title, control, hint && small(hint.length > 110 ? `${hint.slice(0, 109)}…` : hint, { title: hint }));
}

const field = (label, name, hint, properties) =>
  element("label", { className: "field" }, label, element("input", { name, ...properties, dataset: { field: name, ...properties.dataset } }), small(hint));

function freeAttrRow(draft, id, n) {
  const box = (part, label, placeholder) =>
    element("input", { name: `free.${id}.${part}`, dataset: { field: `free.${id}.${part}` }, ariaLabel: `${label} of other attribute ${n + 1}`, placeholder });
  const remove = remover(draft, `other attribute ${n + 1}`, "free", 0, id);
  return element("div", { className: "pair" }, box("name", "Name", "Name"), box("value", "Value", "Such as 2.5, [8, 64] or float16"), remove);
}

function attrFields(draft, op) {
  const fields = [
    ...op.attrs.map(attrField),
    op.opset && field("Opset", "opset", "The fields follow it", { type: "number", dataset: { default: op.opset } }),
    op.has_optional_outputs && field("Outputs", "outputs", "How many to build", { placeholder: "The required ones" }),
  ].filter(Boolean);
  const free = op.is_tvm_code ? [...idsOf(draft, "free").map((id, n) => freeAttrRow(draft, id, n)), adder(draft, "Add an attribute", "free", 0, "name")] : [];
  const known = fields.length && element("div", { className: "fields" }, ...fields);
  return (known || free.length) && stack(element("legend", {}, "Attributes"), known, ...free);
}

export function drawFields(draft, op) {
  redraw(byId("fields"), [op, draft.get("rows"), draft.get("free")], () => [op.inputs.length && inputFields(draft, op), attrFields(draft, op)]);
}

function inputOf(draft, { key, optional, repeats, usual_dtype }, position) {
  const [shape, value] = [["shape", "shape"], ["json", "value"]].map(([kind, part]) => draft.read(kind, `${key}.${part}`, `inputs[${position}].${part}`));
  if (shape || value) return { shape, dtype: draft.get(`${key}.dtype`, usual_dtype), value };
  if (optional) return null;
  throw badField(`inputs[${position}].shape`, `is empty; give the input's sizes, such as 8, 64${repeats ? ", or remove its row" : ""}`);
}

function attrsOf(draft, op) {
  const attrs = new Map(op.attrs.map(({ name, kind }) => [name, draft.read(kind, `attrs.${name}`)]));
  for (const id of op.is_tvm_code ? idsOf(draft, "free") : []) {
    const [name, value] = [draft.read("text", `free.${id}.name`), draft.read("any", `free.${id}.value`)];
    if (name === undefined && value === undefined) continue;
    if (name === undefined || value === undefined) throw badField(`free.${id}.${name ? "value" : "name"}`, "is empty; fill it in, or remove its row");
    if (attrs.get(name) !== undefined) throw badField(`free.${id}.name`, `"${name}" is given twice; remove one`);
    attrs.set(name, value);
  }
  return unlessEmpty(Object.fromEntries(attrs));
}

export function fieldsOf(draft, op) {
  const all = operandsOf(draft, op).map((each, position) => inputOf(draft, each, position));
  const inputs = all.slice(0, all.findLastIndex(Boolean) + 1);
  return {
    inputs: op.is_tvm_code && !inputs.length ? undefined : inputs,
    attrs: attrsOf(draft, op),
    opset: op.opset ? draft.read("number", "opset") ?? op.opset : undefined,
    outputs: op.has_optional_outputs ? draft.read("number", "outputs") : undefined,
  };
}
