// What the forms for /compile and /convert share: build options, the curl line, marking a fault, and going to the jobs.

import { badField } from "./api.js";
import { unlessEmpty, valueOf } from "./json.js";

export const namesIn = (input) => input.value.split(",").map((name) => name.trim()).filter(Boolean);
export const ticked = (root, name) => [...root.querySelectorAll(`[name=${name}]:checked`)].map((box) => box.value);
const control = (form, name) => form.querySelector(`[name=${name}]`);

function verifyOf(form) {
  const how = control(form, "verify").value;
  const [rtol, atol] = ["rtol", "atol"].map((name) => valueOf("number", control(form, name)));
  return how === "off" ? false : unlessEmpty({ rtol, atol, required: how === "required" || undefined });
}

/** The options for each chosen target, or the one set of an export. */
export function buildOptions(form, isNative = true) {
  const shared = { name: valueOf("text", control(form, "name")), verify: verifyOf(form) };
  if (!isNative) return [shared];
  const targets = new Set([...ticked(form, "target"), ...namesIn(control(form, "others"))]);
  if (!targets.size) throw badField("target", "none is chosen; tick at least one");
  return [...targets].map((target) => ({
    target,
    ...shared,
    kernels: control(form, "kernels").value || undefined,
    weights: control(form, "weights").value || undefined,
    fallback: control(form, "fallback").value ? false : undefined,
    dump: control(form, "dump").checked || undefined,
    profile: control(form, "profile").checked || undefined,
    tune: valueOf("number", control(form, "tune")),
    max_dynamic_size: valueOf("number", control(form, "max_dynamic_size")),
  }));
}

export const quoted = (text) => (/^[\w@=./+-]+$/.test(text) ? text : `'${text.replaceAll("'", "'\\''")}'`);

/** `bodyOf` gives a request's own arguments. */
export function curlLines(route, stem, requests, bodyOf) {
  const headers = '-H "Authorization: Bearer $OPFORGE_TOKEN" -H "Accept: application/zip"';
  const line = (request) => {
    const file = [request.name ?? stem, ...(requests.length > 1 ? [request.target] : [])].join("-");
    const start = `curl --fail -o ${quoted(`${file}.zip`)} ${quoted(`${location.origin}${route}?wait=300`)}`;
    return [start, headers, ...bodyOf(request)].join(" \\\n  ");
  };
  return requests.map(line).join("\n\n");
}

/** Keep the curl line and the targets' remarks in step with the form. Gives the function that does so. */
export function follow(form, curl) {
  const update = () => {
    const chosen = ticked(form, "target");
    for (const remark of form.querySelectorAll("[data-remark]")) remark.hidden = !chosen.includes(remark.dataset.remark);
    const place = document.getElementById("curl");
    try {
      place.textContent = curl();
    } catch (error) {
      if (!error.details) throw error;
      place.textContent = `# ${error.message}`;
    }
  };
  form.addEventListener("input", ({ target }) => {
    target.ariaInvalid = null;
    update();
  });
  update();
  return update;
}

/** Mark the field that an error names, and go to it. With no error, clear the marks. */
export function markFault(form, error) {
  const field = error?.details?.field?.replace(/^options\./, "");
  const isAtFault = ({ dataset }) => field && `${field}.`.replaceAll("[", ".[").startsWith(`${dataset.field}.`.replaceAll("[", ".["));
  const controls = [...form.querySelectorAll(":is(input, select)[data-field]")];
  for (const each of controls) each.ariaInvalid = isAtFault(each) ? "true" : null;
  const first = controls.find(isAtFault);
  if (first?.closest("details")) first.closest("details").open = true;
  first?.focus();
}

/** Send each request in turn. If one is refused, those before it go on, and sending again shares their jobs. */
export async function openJobs(requests, submit) {
  const ids = [];
  for (const request of requests) ids.push((await submit(request)).id);
  const query = new URLSearchParams(ids.map((id) => ["id", id]));
  location.assign(ids.length > 1 ? `/dashboard/jobs?${query}` : `/dashboard/jobs/${ids[0]}`);
}
