// A model's inputs and outputs: their fields, and their part of the request. `found` is what a check said of them.

import { badField } from "./api.js";
import { dimsOf } from "./dims.js";
import { byId, element, options, redraw } from "./dom.js";
import { namesIn, namesInShape, read, shapeText, textOfNames, unlessEmpty } from "./json.js";

const DTYPES = JSON.parse(byId("ports").dataset.dtypes);
const keyOf = (port, part) => `input.${port.name}.${part}`;
const small = (text) => element("small", {}, text);

export const startsOf = (draft) => namesIn(draft.get("starts"));
export const endsOf = (draft) => namesIn(draft.get("ends"));

/** What decides which ports there are. */
export function cutOf(draft) {
  const [starts, ends] = [startsOf(draft), endsOf(draft)];
  return { format: draft.read("text", "format"), inputs: starts.length ? starts.map((name) => ({ name })) : undefined, outputs: ends.length ? ends : undefined };
}

function sizeBoxes(port, field) {
  const box = (part, properties, dataset) => element("input", { name: keyOf(port, part), dataset: { field, ...dataset }, ...properties });
  if (!port.shape) return [box("shape", { className: "any-rank", ariaLabel: `Shape of ${port.name}`, placeholder: "Such as 1, 3, 224, 224" })];
  return port.shape.flatMap((size, axis) => {
    const name = port.axes?.[axis];
    const properties = { ariaLabel: `Size ${axis} of ${port.name}`, placeholder: name ?? "?", title: name ?? "", className: name ? "named" : "" };
    return [axis && "×", box(`size${axis}`, properties, { default: size ?? "" })];
  });
}

function inputRow(port, position) {
  const control = (tag, part, field, properties, ...children) =>
    element(tag, { name: keyOf(port, part), dataset: { field: `inputs[${position}].${field}` }, ...properties }, ...children);
  const labelled = (label, input) => element("label", { className: "field" }, label, input);
  const choice = (part, field, choices) => control("select", part, field, {}, ...options([["", "The model's"], ...choices]));
  const folded = (title, ...children) => element("details", {}, element("summary", {}, small(title)), ...children);
  const steps = [
    labelled("Takes the dtype", choice("dtype", "dtype", DTYPES)),
    labelled("Takes the layout", choice("layout", "preprocess.layout", ["NCHW", "NHWC"])),
    labelled("Subtract the mean", control("input", "mean", "preprocess.mean", { placeholder: "Such as 104, 117, 123" })),
    labelled("Then divide by", control("input", "std", "preprocess.std", { placeholder: "Such as 58.4" })),
    element("label", { className: "tick" }, control("input", "reverse_channels", "preprocess.reverse_channels", { type: "checkbox" }), "Reverse the channels first"),
    labelled("Takes a camera's frame", control("input", "frame", "preprocess", { placeholder: '{"pixel_format": "NV12", "size": [1080, 1920], "resize": "linear"}' })),
  ];
  const sizes = element("span", { className: "row sizes" }, ...sizeBoxes(port, `inputs[${position}].shape`), element("code", {}, port.dtype));
  return element(
    "div",
    { className: "port stack tight" },
    element("div", { className: "spread" }, element("span", { className: "mono" }, port.name), sizes),
    folded("Preprocessing", element("div", { className: "fields" }, ...steps)),
    folded("Make it a constant", control("input", "value", "value", { ariaLabel: `Value of ${port.name}`, placeholder: "Such as 16000, true or [1, 3]" })),
  );
}

/** The ticks are a view of "End at", where blank means the model's own outputs. */
function outputRows(draft, found, onTick) {
  const chosen = endsOf(draft).length ? endsOf(draft) : found.own;
  return [...new Set([...found.own, ...chosen])].map((name) => {
    const onchange = ({ target }) => {
      const next = target.checked ? [...chosen, name] : chosen.filter((each) => each !== name);
      const isWhole = next.length === found.own.length && found.own.every((each) => next.includes(each));
      draft.set({ ends: isWhole ? "" : textOfNames(next) });
      byId("outputs").querySelector(`[value="${CSS.escape(name)}"]`)?.focus();
      onTick();
    };
    const checked = chosen.includes(name);
    const box = element("input", { type: "checkbox", value: name, checked, disabled: checked && chosen.length === 1, onchange });
    const port = found.outputs.find((each) => each.name === name);
    const type = port && element("code", { className: "muted" }, `${shapeText(port.shape)} ${port.dtype.replace("unknown", "")}`);
    return element("div", { className: "port spread" }, element("label", { className: "tick mono" }, box, name), type);
  });
}

export function drawPorts(draft, found, needsSizes, onTick) {
  redraw(byId("inputs"), found.inputs, () => found.inputs.map(inputRow));
  redraw(byId("outputs"), [found.own, found.outputs, endsOf(draft)], () => outputRows(draft, found, onTick));
  for (const box of byId("inputs").querySelectorAll(".sizes input")) box.required = needsSizes && !box.matches(".named");
  const set = draft.keys.filter((key) => key.startsWith("input.") && draft.get(key)).map((key) => key.slice("input.".length, key.lastIndexOf(".")));
  const idle = [...new Set(set)].filter((name) => !found.inputs.some((port) => port.name === name));
  byId("idle").hidden = !idle.length;
  byId("idle").querySelector("code").textContent = idle.join(", ");
}

/** What each size box shows. A blank one keeps the name that the model gives its dimension. */
const sizeTexts = (draft, port) =>
  port.shape ? port.shape.map((size, axis) => draft.get(keyOf(port, `size${axis}`), String(size ?? "")).trim()) : [draft.get(keyOf(port, "shape"))];

export function dimensionsOf(draft, found) {
  const varying = found.inputs.filter((port) => !draft.get(keyOf(port, "value")).trim());
  const named = varying.flatMap((port) => sizeTexts(draft, port).flatMap((text, axis) => (text ? namesInShape(text) : port.axes?.[axis] ?? [])));
  return [...new Set([...named, ...(draft.read("text", "state") ? namesIn(draft.get("state_dims")) : [])])];
}

/** Undefined where the model's own will do. */
function shapeOf(draft, port, field, needsSizes) {
  const texts = sizeTexts(draft, port);
  const sizeAt = (text, axis) => (text ? read("size", text, field) : port.axes?.[axis] ?? null);
  const sizes = port.shape ? texts.map(sizeAt) : read("shape", texts[0], field);
  if (needsSizes && (!sizes || sizes.includes(null))) {
    throw badField(field, `"${port.name}" has open sizes, and a C library needs them all; fill them in, with a name for one that changes`);
  }
  const isGiven = !port.shape || port.shape.some((_, axis) => draft.get(keyOf(port, `size${axis}`), null) !== null);
  return isGiven ? sizes : undefined;
}

function inputOf(draft, port, position, needsSizes) {
  const part = (kind, key, field = key) => draft.read(kind, keyOf(port, key), `inputs[${position}].${field}`);
  const [name, value, dtype] = [port.name, part("json", "value"), part("text", "dtype")];
  const preprocess = unlessEmpty({
    ...part("object", "frame", "preprocess"),
    layout: part("text", "layout"),
    reverse_channels: draft.get(keyOf(port, "reverse_channels")) || undefined,
    mean: part("list", "mean", "preprocess.mean"),
    std: part("list", "std", "preprocess.std"),
  });
  if (value) return { name, dtype, preprocess, value };
  const shape = shapeOf(draft, port, `inputs[${position}].shape`, needsSizes);
  return preprocess ? { name, shape, preprocess: { dtype, ...preprocess } } : { name, shape, dtype };
}

/** The service adds the inputs that follow the last one named, so an untouched model's request names none. */
export function portOptions(draft, found, needsSizes) {
  // The sizes of state are the library's to count.
  const isStrict = needsSizes && !draft.read("text", "state");
  const inputs = found.inputs.map((port, position) => inputOf(draft, port, position, isStrict));
  const starts = startsOf(draft);
  const count = inputs.findLastIndex(({ name, ...settings }) => starts.includes(name) || unlessEmpty(settings)) + 1;
  return { ...cutOf(draft), inputs: count ? inputs.slice(0, count) : undefined, dims: dimsOf(draft, dimensionsOf(draft, found), isStrict) };
}
