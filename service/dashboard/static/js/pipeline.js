import { Activity } from "./activity.js";
import { byId } from "./dom.js";
import { DropZone } from "./dropzone.js";

const id = byId("running")?.dataset.pipeline;

async function run(named, outcome, signal) {
  const body = new FormData();
  for (const [name, file] of named) body.append("files", file, name);
  const job = await outcome.finished(await outcome.upload(`/pipelines/${id}/run`, body, signal), "Running…", signal);
  location.assign(`/dashboard/pipelines/${id}?run=${job.id}`);
}

/** By this column, and the other way round on a second press. */
function sortRows(header) {
  const body = header.closest("table").tBodies[0];
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  const compare = (a, b) => (a && b && Number.isFinite(a - b) ? a - b : a.localeCompare(b, undefined, { numeric: true }));
  const textOf = (row) => row.cells[header.cellIndex].textContent;
  for (const each of header.parentElement.cells) each.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  body.append(...[...body.rows].sort((a, b) => sign * compare(textOf(a), textOf(b))));
}

document.addEventListener("click", ({ target }) => target.matches(".record th button") && sortRows(target.parentElement));

if (id) {
  const outcome = new Activity(byId("outcome"));
  // Each drop is a run of its own, so the zone keeps no list.
  new DropZone(byId("images"), (named) => outcome.run((signal) => run(named, outcome, signal)));
}
