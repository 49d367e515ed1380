import { Activity } from "./activity.js";
import { ApiError, call, send } from "./api.js";
import { drawDims } from "./dims.js";
import { button, byId, options, parsed, redraw } from "./dom.js";
import { Draft } from "./draft.js";
import { DropZone } from "./dropzone.js";
import { GraphView } from "./graph_view.js";
import { jsonOf, textOfNames, unlessEmpty } from "./json.js";
import { buildOptions, drawOptions, marking, openJobs, quoted, sendAll } from "./options.js";
import { cutOf, dimensionsOf, drawPorts, endsOf, portOptions, startsOf } from "./ports.js";
import { Uploads } from "./uploads.js";

const MAX_SUGGESTIONS = 2000;
const form = byId("convert");
const draft = new Draft(form);
const uploads = new Uploads(draft);
const [checking, outcome] = ["checking", "outcome"].map((id) => new Activity(byId(id)));
const zone = new DropZone(byId("files"), (named) => changeFiles(() => uploads.add(named)));
const graph = new GraphView(byId("graph"), cutButtons);

const kind = () => draft.get("to", "native");
const isNative = () => ["native", "tvm"].includes(kind());
/** Tells whether a check was of these files and options. */
const signatureOf = (checked) => jsonOf([uploads.records.map((each) => each.id), checked]);
// The ports of the latest cut that was checked.
const found = () => draft.get("found", null);
const hasPorts = () => found()?.of === signatureOf(cutOf(draft));
// The signature of the report on the page.
let reported;

function stateOf() {
  const text = draft.read("text", "state");
  return text === "variables" ? text : draft.read("json", "state");
}

const checkedOptions = (needsSizes) => ({ ...portOptions(draft, found(), needsSizes), state: isNative() ? stateOf() : undefined });

function requests() {
  if (!hasPorts()) throw new ApiError({ code: "not_checked", message: "the files or the cut have changed; press Check again" });
  const casts = draft.read("text", "output_dtype");
  const goal = (key) => draft.read("number", key, `accuracy.${key}`);
  const own = {
    to: kind(),
    ...checkedOptions(isNative()),
    output_dtype: casts?.startsWith("{") ? draft.read("json", "output_dtype") : casts,
    precision: draft.read("text", "precision"),
    accuracy: unlessEmpty({ min_cosine: goal("min_cosine"), max_top1_drop: goal("max_top1_drop") }),
    ...(kind() === "onnx" && { opset: draft.read("number", "opset"), weights: draft.read("text", "weights") }),
  };
  return buildOptions(draft, isNative()).map((each) => ({ ...own, ...each }));
}

/** Put a check's report and graph on the page, and give its facts. */
async function showCheck(id, signature, signal) {
  const report = parsed(await send("GET", `/dashboard/convert/checks/${id}`, { signal })).getElementById("report");
  const facts = JSON.parse(report.dataset.facts);
  const outline = facts.outline && (await call("GET", facts.outline, { signal }));
  byId("report").replaceWith(report);
  graph.show(outline, { refused: facts.refused });
  reported = signature;
  return { ...facts, own: outline?.outputs ?? facts.outputs.map((port) => port.name) };
}

async function check(checked, signal) {
  const signature = signatureOf(checked);
  const sent = await uploads.submit({ to: "check", ...checked }, checking, signal);
  const { artifact } = await checking.finished(sent, "Reading the model, and checking each node…", signal);
  const { hashes, inputs, outputs, own } = await showCheck(artifact.id, signature, signal);
  uploads.noteHashes(hashes);
  draft.set({ report: { id: artifact.id, of: signature } });
  return { of: signature, inputs, outputs, own };
}

/** The cut is checked alone first, as it decides which inputs there are to have settings. */
async function findPorts(signal) {
  try {
    if (!hasPorts()) draft.set({ found: await check(cutOf(draft), signal) });
  } catch (error) {
    if (signal.aborted) throw error;
    byId("report").replaceChildren();
    reported = undefined;
    if (error.details?.graph) graph.show(error.details.graph);
    draw(false);
    throw error;
  }
}

async function checkAll(signal) {
  // After a reload. If that artifact is gone by now, the check is made again.
  const last = !reported && hasPorts() && draft.get("report", null);
  if (last) await showCheck(last.id, last.of, signal).then(() => draw(false), () => signal.throwIfAborted());
  await findPorts(signal);
  const checked = checkedOptions(false);
  if (reported !== signatureOf(checked)) await check(checked, signal);
}

function recheck(pressed) {
  outcome.clear();
  if (uploads.records.length) checking.run(marking(form, checkAll), pressed);
  else checking.clear();
}

function changeFiles(change = () => {}) {
  reported = undefined;
  change();
  byId("report").replaceChildren();
  graph.show();
  recheck();
}

function cutButtons(tensor, model) {
  const name = model.nameFor(tensor);
  if (!name) return ["Another tensor goes by its name, so no cut can be made here."];
  const cut = (key, names) => () => {
    draft.set({ [key]: textOfNames(names) });
    recheck();
  };
  const [starts, ends] = [startsOf(draft), endsOf(draft)];
  const [otherStarts, otherEnds] = [starts.filter((each) => model.input(each) !== tensor), ends.filter((each) => model.output(each) !== tensor)];
  // A new start or end takes the place of those that it would make pointless.
  const related = new Set([...model.before([tensor]), ...model.after([tensor])]);
  const newStarts = [...starts.filter((each) => !related.has(model.input(each))), name];
  const newEnds = [...(ends.length ? ends : model.outline.outputs).filter((each) => !related.has(model.output(each))), name];
  return [
    otherStarts.length < starts.length ? button("Do not start here", cut("starts", otherStarts)) : button("Start here", cut("starts", newStarts)),
    otherEnds.length < ends.length ? button("Do not end here", cut("ends", otherEnds)) : button("End here", cut("ends", newEnds)),
  ];
}

function isReportStale() {
  try {
    return reported && reported !== signatureOf(hasPorts() ? checkedOptions(false) : cutOf(draft));
  } catch (error) {
    if (!error.details) throw error;
    return true;
  }
}

// Within quotes, curl gives commas and semicolons no meaning.
const curlName = (name) => (/[;,"\\]/.test(name) ? `"${name.replaceAll(/["\\]/g, "\\$&")}"` : name);

function draw(isReplaced) {
  const { records } = uploads;
  const listed = records.map((each) => ({ ...each, warning: uploads.isLost(each) && "drop it again" }));
  zone.list(listed, (name) => changeFiles(() => uploads.remove(name)));
  byId("formats").hidden = records.length > 0;
  byId("pre-check").hidden = !records.length;
  byId("checked").hidden = !records.length || !found();
  byId("stale").hidden = !isReportStale();
  for (const part of form.querySelectorAll("[data-for]")) part.hidden = !part.dataset.for.split(" ").includes(isNative() ? "native" : kind());
  graph.cut(startsOf(draft), endsOf(draft));
  const names = graph.tensorNames.slice(0, MAX_SUGGESTIONS);
  redraw(byId("tensors"), names, () => options(names));
  if (found()) {
    drawPorts(draft, found(), isNative(), recheck);
    drawDims(dimensionsOf(draft, found()));
  }
  drawOptions(draft, "/convert", "model", requests, (request) => [
    records.map(({ name }) => `-F ${quoted(`files=@${curlName(name)}`)}`).join(" "),
    `--form-string ${quoted(`options=${jsonOf(request)}`)}`,
  ]);
  if (isReplaced) queueMicrotask(() => changeFiles());
}

async function convert(signal) {
  if (!hasPorts()) {
    const error = await checking.run(marking(form, findPorts));
    if (error) throw error;
  }
  const jobs = await sendAll(requests(), async (request) => {
    const job = await uploads.submit(request, outcome, signal);
    // For "Convert again". The service forgets a failed job's files.
    draft.saveAs(`job/${job.id}`);
    return job;
  });
  openJobs(jobs);
}

byId("recheck").addEventListener("click", ({ target }) => recheck(target));
byId("cut").addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !event.target.matches("input")) return;
  event.preventDefault();
  recheck();
});
form.addEventListener("submit", (event) => {
  event.preventDefault();
  outcome.run(marking(form, convert), event.submitter);
});

draft.follow(draw);
