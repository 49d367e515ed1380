// What the forms for /compile and /convert share: build options, the curl line, marking a fault, and going to the jobs.

import { badField } from "./api.js";
import { byId, element } from "./dom.js";
import { namesIn, unlessEmpty } from "./json.js";
import { inPageWords } from "./wording.js";

const listedTargets = () => [...document.querySelectorAll("[name=target]")].map((box) => box.value);

function verifyOf(draft) {
  const how = draft.get("verify");
  const [rtol, atol] = ["rtol", "atol"].map((key) => draft.read("number", key, `verify.${key}`));
  return how === "off" ? false : unlessEmpty({ rtol, atol, required: how === "required" || undefined });
}

/** The options for each chosen target, or the one set of an export. */
export function buildOptions(draft, isNative = true) {
  const shared = { name: draft.read("text", "name"), verify: verifyOf(draft) };
  if (!isNative) return [shared];
  const ticked = listedTargets().filter((name) => draft.get("target", []).includes(name));
  const targets = new Set([...ticked, ...namesIn(draft.get("others"))]);
  if (!targets.size) throw badField("target", "no target is chosen; tick at least one");
  return [...targets].map((target) => ({
    target,
    ...shared,
    kernels: draft.read("text", "kernels"),
    weights: draft.read("text", "weights"),
    fallback: draft.get("fallback") ? false : undefined,
    dump: draft.get("dump") || undefined,
    profile: draft.get("profile") || undefined,
    tune: draft.read("number", "tune"),
    max_dynamic_size: draft.read("number", "max_dynamic_size"),
  }));
}

export const quoted = (text) => (/^[\w@=./+-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** Draw the targets' remarks, and a curl line for each of `requests()`. `bodyOf` gives a request's own arguments. */
export function drawOptions(draft, route, stem, requests, bodyOf) {
  for (const remark of document.querySelectorAll("[data-remark]")) remark.hidden = !draft.get("target", []).includes(remark.dataset.remark);
  const headers = '-H "Authorization: Bearer $OPFORGE_TOKEN" -H "Accept: application/zip"';
  const line = (request) => {
    const file = `${request.name ?? stem}-${request.target ?? request.to}.zip`;
    const start = `curl --fail -o ${quoted(file)} ${quoted(`${location.origin}${route}?wait=300`)}`;
    return [start, headers, ...bodyOf(request)].join(" \\\n  ");
  };
  try {
    byId("curl").textContent = requests().map(line).join("\n\n");
  } catch (error) {
    if (!error.details) throw error;
    byId("curl").textContent = `# ${inPageWords(byLabel(error, controlsAtFault(document, error)[0])).replaceAll(/[\r\n]/g, " ")}`;
  }
}

function controlsAtFault(root, error) {
  const path = (field) => `${field}.`.replaceAll("[", ".[");
  const field = error?.details?.field?.replace(/^options\./, "");
  return [...root.querySelectorAll(":is(input, select)[data-field]")].filter(({ dataset }) => field && path(field).startsWith(path(dataset.field)));
}

/** The message, with the control's label in place of the request's key. */
function byLabel({ message, details }, control) {
  // A label goes on with a remark or a hint.
  const words = [...(control?.labels[0]?.childNodes ?? [])].find((node) => node !== control)?.textContent;
  const title = control?.ariaLabel ?? words?.replace(/:.*| required$/, "").trim();
  return title ? message.replace(`${details.field}: `, () => `${title}: `) : message;
}

/** Mark the field that an error names, and go to it. With no error, clear the marks. */
export function markFault(form, error) {
  const faulty = controlsAtFault(form, error);
  for (const each of form.querySelectorAll(":is(input, select)[data-field]")) each.ariaInvalid = faulty.includes(each) ? "true" : null;
  if (!faulty.length) return;
  error.message = byLabel(error, faulty[0]);
  faulty[0].closest("details")?.setAttribute("open", "");
  faulty[0].focus();
}

/** A task for `Activity.run`, whose failure marks its field. */
export const marking = (form, task) => async (signal) => {
  markFault(form);
  try {
    await task(signal);
  } catch (error) {
    if (!signal.aborted) markFault(form, error);
    throw error;
  }
};

const pageOf = (job) => `/dashboard/jobs/${job.id}`;

/** Send every request, and give the jobs. If some are refused, the error tells what became of each target. */
export async function sendAll(requests, submit) {
  const outcomes = [];
  for (const request of requests) {
    const { target } = request;
    outcomes.push(await submit(request).then((job) => ({ target, job }), (error) => ({ target, error })));
  }
  const refusal = outcomes.find((each) => each.error)?.error;
  if (!refusal) return outcomes.map((each) => each.job);
  const fate = ({ target, job, error }) =>
    job
      ? element("li", {}, element("a", { href: pageOf(job) }, `${target} was accepted: see its job`))
      : element("li", {}, `${target} was refused${error.message === refusal.message ? "" : `: ${error.message}`}`);
  if (outcomes.length > 1) refusal.extras = [element("ul", {}, ...outcomes.map(fate))];
  throw refusal;
}

export function openJobs(jobs) {
  const query = new URLSearchParams(jobs.map((job) => ["id", job.id]));
  location.assign(jobs.length > 1 ? `/dashboard/jobs?${query}` : pageOf(jobs[0]));
}
