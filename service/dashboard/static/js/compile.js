import { Activity } from "./activity.js";
import { ApiError, call } from "./api.js";
import { makeSearchable } from "./catalogue.js";
import { dimsOf, drawDims } from "./dims.js";
import { button, byId, element, errorNote, options, redraw } from "./dom.js";
import { Draft } from "./draft.js";
import { Editor } from "./editor.js";
import { jsonOf } from "./json.js";
import { dimensionsOf, drawFields, fieldsOf } from "./op_fields.js";
import { buildOptions, drawOptions, markFault, marking, openJobs, quoted, sendAll } from "./options.js";

const PAUSE_MS = 400;
const form = byId("compile");
const draft = new Draft(form);
const editor = byId("source") && new Editor(byId("source"));
const [outcome, reading] = ["outcome", "reading"].map((id) => new Activity(byId(id)));
const isTvm = () => draft.get("language") === "tvm";

/** What decides which fields there are. The service describes them, and the draft keeps that as `op`. */
function definition() {
  if (!editor) return { op: form.dataset.op, opset: draft.get("opset") || undefined };
  return { source: draft.get("source"), ...(isTvm() && { language: "tvm", entry: draft.read("text", "entry") }) };
}

const opening = JSON.parse(form.dataset.form);
// A restored draft's own fields stand until the service has given today's.
const currentOp = () => draft.get("op", null) ?? opening;
let [asked, described] = Array(2).fill(draft.isRestored ? undefined : JSON.stringify(definition()));
let [timer, hasOpened] = [undefined, false];

function specs() {
  if (described !== JSON.stringify(definition())) {
    throw new ApiError({ code: "not_read", message: `the fields do not follow the ${editor ? "source" : "opset"} yet` });
  }
  const { opset, ...what } = definition();
  const dims = dimsOf(draft, dimensionsOf(draft, currentOp()), true);
  const spec = { ...what, ...fieldsOf(draft, currentOp()), dims, to: draft.get("as_module") ? "tvm" : undefined };
  return buildOptions(draft).map((each) => ({ ...spec, ...each }));
}

/** Gives the error, if the definition has one. */
async function describe() {
  clearTimeout(timer);
  const wanted = (asked = JSON.stringify(definition()));
  const error = await reading.run(async (signal) => {
    try {
      const op = await call("POST", "/dashboard/compile/fields", { body: wanted, signal });
      described = wanted;
      editor?.mark();
      draft.set({ op });
    } catch (fault) {
      if (fault.details?.language) fault.extras = [element("div", {}, button("Switch to TVM code", () => draft.set({ language: "tvm" })))];
      throw fault;
    }
  });
  if (error) editor?.mark(error.details?.line);
  return error;
}

function draw(isReplaced) {
  const op = currentOp();
  if (asked !== JSON.stringify(definition()) || (isReplaced && hasOpened)) {
    asked = JSON.stringify(definition());
    described = undefined;
    reading.stop();
    clearTimeout(timer);
    timer = setTimeout(describe, isReplaced ? 0 : PAUSE_MS);
  }
  hasOpened = true;
  if (editor) drawEditor(op);
  drawFields(draft, op);
  drawDims(dimensionsOf(draft, op));
  drawOptions(draft, "/compile", op.name, specs, (spec) => [`-d ${quoted(jsonOf(spec))}`]);
}

function drawEditor(op) {
  editor.draw(draft.get("source"));
  for (const part of form.querySelectorAll("[data-language]")) part.hidden = part.dataset.language !== draft.get("language");
  redraw(byId("entries"), op.entries, () => options(op.entries));
  form.elements.entry.placeholder = op.is_tvm_code ? op.name : "";
}

/** One in the source goes under the editor. Gives whether it was one. */
function showInSource(error) {
  if (!editor || !error?.details?.line) return false;
  outcome.clear();
  reading.place.replaceChildren(errorNote(error));
  editor.mark(error.details.line);
  editor.goTo(error.details.line, error.details.column);
  return true;
}

async function compile(signal) {
  const fault = described !== JSON.stringify(definition()) && (await describe());
  if (fault) throw fault;
  reading.clear();
  editor?.mark();
  const jobs = await sendAll(specs(), (spec) => call("POST", "/compile", { body: jsonOf(spec) }));
  // Only its job runs TVM code, so its faults come late. Those that have no line are for the job's page.
  if (isTvm() && jobs.length === 1) {
    const link = element("a", { href: `/dashboard/jobs/${jobs[0].id}` }, "See its job");
    outcome.show("Sent.");
    outcome.place.append(link);
    await outcome.finished(jobs[0], "Running the source, and building it…", signal).catch((error) => {
      if (error.details?.line) throw error;
    });
  }
  if (!signal.aborted) openJobs(jobs);
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  showInSource(await outcome.run(marking(form, compile), event.submitter));
});

for (const sample of form.querySelectorAll("[data-sample]")) {
  sample.addEventListener("click", () => {
    draft.replace({ ...JSON.parse(sample.dataset.sample), target: draft.get("target", []) }, "The sample has replaced your draft.");
  });
}

draft.follow(draw);
if (!editor) makeSearchable(byId("search"));
if (form.dataset.error && !draft.isRestored) {
  const error = JSON.parse(form.dataset.error);
  markFault(form, error);
  if (!showInSource(error)) outcome.place.replaceChildren(errorNote(error));
}
