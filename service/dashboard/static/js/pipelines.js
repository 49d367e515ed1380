import { Activity } from "./activity.js";
import { button, byId, element, options } from "./dom.js";
import { DropZone, withoutHidden } from "./dropzone.js";
import { marking } from "./options.js";
import { PipelineFiles } from "./pipeline_files.js";
import { unzipped } from "./zip.js";

const form = byId("new-pipeline");
const chosen = new PipelineFiles();
const outcome = new Activity(byId("outcome"));
const zone = new DropZone(byId("files"), (named) => change(() => add(named)));
// Changes take turns, as a zip takes a while to unpack.
let turn = Promise.resolve();

async function add(named) {
  for (const [name, file] of named) {
    for (const each of /\.zip$/i.test(name) ? withoutHidden(await unzipped(name, file)) : [[name, file]]) chosen.add(...each);
  }
}

function change(act) {
  const task = async () => {
    const [config] = chosen.configs;
    try {
      await act();
    } finally {
      if (chosen.configs[0] !== config || !chosen.paths.length) await chosen.readConfig();
      draw();
    }
  };
  turn = turn.then(() => outcome.run(task));
}

function pathRow(path, position) {
  const assign = (name) => (name ? chosen.chosen.set(path, name) : chosen.chosen.delete(path));
  const [file, id] = [chosen.fileFor(path), `path-${position}`];
  const names = options([["", "None yet"], ...chosen.files.filter((each) => !chosen.configs.includes(each)).map((each) => each.name)]);
  const list = element("select", { id, ariaLabel: `File for ${path}`, dataset: { field: `paths.${position}` } }, ...names);
  list.value = file?.name ?? "";
  list.onchange = () => change(() => assign(list.value));
  const picker = element("input", { type: "file" });
  picker.onchange = () => change(() => assign(chosen.add(picker.files[0].name, picker.files[0])));
  const [tone, state] = file ? ["good", "found"] : chosen.isInDoubt(path) ? ["warn", "choose one"] : ["plain", "no file"];
  const title = element("span", { className: "mono" }, path, " ", element("span", { className: `badge ${tone}` }, state));
  return element("div", { className: "pair wanted" }, title, list, button("Pick…", () => picker.click(), { ariaLabel: `Pick ${path}` }));
}

function draw() {
  const focused = document.activeElement.id;
  zone.list(chosen.files.map(({ name, size }) => ({ name, size })), (name) => change(() => chosen.remove(name)));
  byId("wanted").hidden = !chosen.paths.length;
  byId("paths").replaceChildren(...chosen.paths.map(pathRow));
  if (focused.startsWith("path-")) byId(focused)?.focus();
}

async function store(signal) {
  try {
    const reply = await outcome.upload("/pipelines?wait=0", chosen.body, signal);
    if (reply.status) await outcome.finished(reply, "Checking the config, and reading its models…", signal);
    location.assign(`/dashboard/pipelines/${reply.id}`);
  } catch (error) {
    const path = error.details?.path;
    if (path && error.code === "missing_file") {
      if (!chosen.paths.includes(path)) chosen.paths.push(path);
      draw();
      error.details.field = `paths.${chosen.paths.indexOf(path)}`;
      error.message = `The config needs "${path}". Pick its file above.`;
    }
    throw error;
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  await turn;
  outcome.run(marking(form, store), event.submitter);
});
