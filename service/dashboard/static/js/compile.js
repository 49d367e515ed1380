import { Activity } from "./activity.js";
import { badField, call, send } from "./api.js";
import { makeSearchable } from "./catalogue.js";
import { Dims } from "./dims.js";
import { errorNote, parsed } from "./dom.js";
import { Editor } from "./editor.js";
import { jsonOf, namesInShape, unlessEmpty, valueOf } from "./json.js";
import { buildOptions, curlLines, follow, markFault, openJobs, quoted, ticked } from "./options.js";

const form = document.getElementById("compile");
const area = document.getElementById("source");
const outcome = new Activity(document.getElementById("outcome"));
const reading = area && new Activity(document.getElementById("source-error"));
const editor = area && new Editor(area, readSource);
const dims = new Dims(document.getElementById("dims"));
const rows = () => [...form.querySelectorAll(".operand:not(.titles)")];

function inputOf(row, position) {
  const [shape, dtype, value] = row.querySelectorAll("input, select");
  const input = { shape: valueOf("shape", shape), dtype: dtype.value, value: valueOf("json", value) };
  if (input.shape || input.value) return input;
  const isExtra = row.previousElementSibling.matches("[data-repeats]");
  if (isExtra || row.matches("[data-optional]")) return null;
  throw badField(`inputs[${position}].shape`, "is empty; give the input's sizes, such as 8, 64");
}

function specs() {
  dims.show(rows().flatMap((row) => namesInShape(row.querySelector("input").value)));
  const inputs = rows().map(inputOf);
  const given = [...form.querySelectorAll("[data-attr]")].filter((each) => each.value !== each.dataset.default);
  const spec = {
    ...(area ? { source: area.value } : { op: form.dataset.op }),
    inputs: inputs.slice(0, inputs.findLastIndex(Boolean) + 1),
    dims: dims.read(true),
    attrs: unlessEmpty(Object.fromEntries(given.map((each) => [each.dataset.attr, valueOf(each.dataset.kind, each)]))),
    opset: valueOf("number", form.querySelector("[name=opset]")),
    outputs: valueOf("number", form.querySelector("[name=outputs]")),
    to: ticked(form, "to")[0],
  };
  return buildOptions(form).map((options) => ({ ...spec, ...options }));
}

const update = follow(form, () =>
  curlLines("/compile", area ? "op" : form.dataset.op, specs(), (spec) => [`-d ${quoted(jsonOf(spec))}`]),
);

/** Take the fields of another definition. Those that stay keep what the user has changed, and the focus. */
function replaceFields(html) {
  const [old, fresh] = [document, parsed(html)].map((page) => page.getElementById("fields"));
  const twinOf = ({ dataset }) => fresh.querySelector(`[data-field="${CSS.escape(dataset.field)}"]`);
  const focused = old.contains(document.activeElement) && document.activeElement;
  for (const each of old.querySelectorAll("[data-field]")) {
    const twin = twinOf(each);
    const fits = twin && (!twin.options || [...twin.options].some((option) => option.value === each.value));
    if (fits && each.value !== each.dataset.default) twin.value = each.value;
  }
  old.replaceWith(fresh);
  if (focused) twinOf(focused)?.focus();
  update();
}

async function readSource() {
  const body = JSON.stringify({ source: area.value });
  const error = await reading.run(async (signal) => {
    replaceFields(await send("POST", "/dashboard/compile/fields", { body, signal }));
    editor.mark();
  });
  if (error) editor.mark(error.details?.line);
}

function readOpset(opset) {
  const query = new URLSearchParams({ op: form.dataset.op, opset });
  outcome.run(async (signal) => replaceFields(await send("GET", `?${query}`, { signal })));
}

function addInput() {
  const [last, position] = [rows().at(-1), rows().length];
  const row = last.cloneNode(true);
  for (const each of row.querySelectorAll("[data-field]")) each.dataset.field = `inputs[${position}].${each.name}`;
  row.querySelector("select").value = last.querySelector("select").value;
  last.after(row);
  row.querySelector("input").focus();
  update();
}

/** One in the source goes under the editor. */
function showFault(error) {
  markFault(form, error);
  if (!editor || !error?.details?.line) return;
  outcome.clear();
  reading.place.replaceChildren(errorNote(error));
  editor.mark(error.details.line);
  editor.goTo(error.details.line, error.details.column);
}

form.addEventListener("change", ({ target }) => target.name === "opset" && target.value && readOpset(target.value));
form.addEventListener("click", ({ target }) => target.id === "add-input" && addInput());
form.addEventListener("submit", async (event) => {
  event.preventDefault();
  await editor?.settle();
  const compile = (spec) => call("POST", "/compile", { body: jsonOf(spec) });
  showFault(await outcome.run(() => openJobs(specs(), compile), event.submitter));
});

if (!area) makeSearchable(document.getElementById("search"));
if (form.dataset.error) {
  const error = JSON.parse(form.dataset.error);
  outcome.place.replaceChildren(errorNote(error));
  showFault(error);
}
