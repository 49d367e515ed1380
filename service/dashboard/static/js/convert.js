import { Activity } from "./activity.js";
import { badField, send } from "./api.js";
import { Dims } from "./dims.js";
import { parsed } from "./dom.js";
import { DropZone } from "./dropzone.js";
import { jsonOf, namesInShape, read, unlessEmpty, valueOf } from "./json.js";
import { buildOptions, curlLines, follow, markFault, namesIn, openJobs, quoted, ticked } from "./options.js";

const byId = (id) => document.getElementById(id);
const form = byId("convert");
const { elements } = form;
const [checking, rechecking, outcome] = ["checking", "rechecking", "outcome"].map((id) => new Activity(byId(id)));
const zone = new DropZone(byId("files"), checkFiles);
const dims = new Dims(byId("dims"));
// Of each File that the service has had.
const hashes = new WeakMap();
// Once the page shows the ports of a cut, the model's own are no longer what leaving them out would mean.
let isCut = false;

const baseName = (path) => path.split("/").at(-1);
const isNative = () => ["native", "tvm"].includes(elements.to.value);

/** A blank box keeps the name that the model gives its dimension, if any. */
function sizesIn(box) {
  if (!box.value.trim()) return [box.dataset.name ?? null];
  return box.matches(".any-rank") ? valueOf("shape", box) : [valueOf("size", box)];
}

function dimensionsOf(row) {
  if (row.querySelector("[name=value]").value.trim()) return [];
  return [...row.querySelectorAll("[name=sizes]")].flatMap((box) => (box.value.trim() ? namesInShape(box.value) : box.dataset.name ?? []));
}

function inputOf(row, position, needsSizes) {
  const control = (name) => row.querySelector(`[name=${name}]`);
  const [name, boxes] = [control("input").value, [...row.querySelectorAll("[name=sizes]")]];
  const field = `inputs[${position}]`;
  control("value").dataset.field = `${field}.value`;
  const value = valueOf("json", control("value"));
  if (value) return { name, value };
  for (const box of boxes) box.dataset.field = `${field}.shape`;
  const sizes = boxes.flatMap(sizesIn);
  if (needsSizes && sizes.includes(null)) {
    throw badField(`${field}.shape`, `"${name}" has open sizes, and a C library needs them all; fill them in, with a name for one that changes`);
  }
  const isChanged = boxes.some((box) => box.value !== box.defaultValue);
  const preprocess = control("layout") && {
    dtype: control("dtype").value || undefined,
    layout: control("layout").value || undefined,
    reverse_channels: control("reverse_channels").checked || undefined,
    mean: read("list", control("mean").value, `${field}.preprocess.mean`),
    std: read("list", control("std").value, `${field}.preprocess.std`),
  };
  const shape = isChanged || (isCut && !control("sizes")?.matches(".any-rank")) ? sizes : undefined;
  return { name, shape, preprocess: unlessEmpty(preprocess ?? {}) };
}

/** A side that the user has not touched is left out, so that the request is the one that curl alone would send. */
function portOptions(needsSizes) {
  const rows = [...form.querySelectorAll("[data-input]")];
  for (const box of form.querySelectorAll("[name=sizes], [name=value]")) delete box.dataset.field;
  const chosen = rows.filter((row) => ticked(row, "input").length);
  dims.show(chosen.flatMap(dimensionsOf));
  const kept = chosen.map((row, n) => inputOf(row, n, needsSizes));
  const [starts, ends] = [namesIn(elements.starts), namesIn(elements.ends)];
  const outputs = [...ticked(form, "output"), ...ends];
  if (!outputs.length) throw badField("outputs", "none is chosen; tick at least one");
  const isUnticked = (side) => form.querySelector(`[name=${side}]:not(:checked)`);
  const isChanged = (each) => each.shape || each.preprocess || each.value;
  const hasInputs = isCut || starts.length || isUnticked("input") || kept.some(isChanged);
  return {
    format: elements.format.value || undefined,
    inputs: hasInputs ? [...kept, ...starts.map((name) => ({ name }))] : undefined,
    dims: dims.read(needsSizes),
    outputs: isCut || ends.length || isUnticked("output") ? outputs : undefined,
  };
}

function requests() {
  const own = {
    to: elements.to.value,
    ...portOptions(isNative()),
    output_dtype: elements.output_dtype.value || undefined,
    precision: elements.precision.value || undefined,
    accuracy: unlessEmpty({ min_cosine: valueOf("number", elements.min_cosine), max_top1_drop: valueOf("number", elements.max_top1_drop) }),
    opset: elements.to.value === "onnx" ? valueOf("number", elements.opset) : undefined,
  };
  return buildOptions(form, isNative()).map((options) => ({ ...own, ...options }));
}

/** Files that the service has are only named. If it has dropped some since, they are sent after all. */
async function submit(options, activity, signal) {
  const [body, stored] = [new FormData(), {}];
  for (const [name, file] of zone.files) {
    if (hashes.has(file)) stored[name] = hashes.get(file);
    else body.append("files", file, name);
  }
  body.append("stored", JSON.stringify(stored));
  body.append("options", jsonOf(options));
  try {
    return await activity.upload("/convert", body, signal);
  } catch (error) {
    if (error.code !== "files_needed") throw error;
    for (const file of zone.files.values()) hashes.delete(file);
    return submit(options, activity, signal);
  }
}

async function check(options, activity, signal, withPorts) {
  const sent = await submit({ to: "check", ...options }, activity, signal);
  const job = await activity.finished(sent, "Reading the model, and checking each node…", signal);
  const parts = parsed(await send("GET", `/dashboard/convert/checks/${job.artifact.id}`, { signal }));
  const known = new Map(Object.entries(JSON.parse(parts.getElementById("report").dataset.hashes)));
  for (const [name, file] of zone.files) if (known.has(baseName(name))) hashes.set(file, known.get(baseName(name)));
  for (const id of withPorts ? ["report", "ports"] : ["report"]) byId(id).replaceWith(parts.getElementById(id));
  if (withPorts) elements.starts.value = elements.ends.value = "";
}

async function checkFiles() {
  for (const activity of [checking, rechecking, outcome]) activity.clear();
  byId("checked").hidden = byId("retry").hidden = true;
  byId("formats").hidden = zone.files.size > 0;
  if (!zone.files.size) return;
  const error = await checking.run(async (signal) => {
    await check({ format: elements.format.value || undefined }, checking, signal, true);
    byId("checked").hidden = isCut = false;
    showKind();
  });
  if (error) byId("retry").hidden = false;
}

async function recheck(signal) {
  const cuts = [elements.starts, elements.ends].some((each) => namesIn(each).length);
  await check(portOptions(false), rechecking, signal, cuts);
  isCut ||= cuts;
  showKind();
}

function showKind() {
  for (const part of form.querySelectorAll("[data-native]")) part.hidden = !isNative();
  form.querySelector("[data-onnx]").hidden = elements.to.value !== "onnx";
  for (const box of form.querySelectorAll("[name=sizes]")) box.required = isNative() && !box.dataset.name;
  update();
}

// Within quotes, curl gives commas and semicolons no meaning.
const curlName = (name) => (/[;,"\\]/.test(name) ? `"${name.replaceAll(/["\\]/g, "\\$&")}"` : name);
const update = follow(form, () =>
  curlLines("/convert", "model", requests(), (options) => [
    [...zone.files.keys()].map((name) => `-F ${quoted(`files=@${curlName(name)}`)}`).join(" "),
    `--form-string ${quoted(`options=${jsonOf(options)}`)}`,
  ]),
);

form.addEventListener("change", ({ target }) => target.name === "to" && showKind());
byId("retry").querySelector("button").addEventListener("click", checkFiles);
byId("recheck").addEventListener("click", async ({ target }) => markFault(form, await rechecking.run(recheck, target)));
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  const convert = (signal) => openJobs(requests(), (options) => submit(options, outcome, signal));
  markFault(form, await outcome.run(convert, event.submitter));
});
