// Which of the chosen files is a pipeline's config, and which one each of its paths means.

import { badField } from "./api.js";

const segmentsOf = (path) => path.split("://").at(-1).split(/[\\/]/).filter((each) => !["", ".", ".."].includes(each));
// The value of a key such as `model_path`. The service names any other path that it misses.
const PATH = /^[^#\n]*?\w*(?:path|file|dict|list)\w*["']?\s*:[ \t]*["']?([^\s"'#,{}][^\n"'#,{}]*\.[a-z]\w*)["']?\s*(?:[#,}]|$)/gim;

/** How many segments the two have in common at their ends. */
function overlap(path, name) {
  const [wanted, given] = [path, name].map((each) => segmentsOf(each).reverse());
  const count = wanted.findIndex((each, at) => each !== given[at]);
  return count < 0 ? wanted.length : count;
}

export class PipelineFiles {
  // Each has a `name` to show, which no other has, its `path` and its `blob`.
  files = [];
  // The config's paths, and the name of the file that the user chose for some.
  paths = [];
  chosen = new Map();

  /** A namesake of an earlier file is kept beside it. Gives its name. */
  add(path, blob) {
    let name = path;
    for (let n = 2; this.files.some((each) => each.name === name); n += 1) name = `${path} (${n})`;
    this.files.push({ name, path, blob, size: blob.size });
    return name;
  }

  remove(name) {
    this.files = this.files.filter((each) => each.name !== name);
    for (const [path, each] of this.chosen) if (each === name) this.chosen.delete(path);
  }

  /** A model's folder may have a YAML file of its own, so the outermost ones count. */
  get configs() {
    const all = this.files.filter(({ path }) => /\.ya?ml$/i.test(path));
    const depth = ({ path }) => segmentsOf(path).length;
    return all.filter((each) => depth(each) === Math.min(...all.map(depth)));
  }

  async readConfig() {
    const text = this.configs.length === 1 ? await this.configs[0].blob.text() : "";
    this.paths = [...new Set([...text.matchAll(PATH)].map((match) => match[1]))];
  }

  /** The files that fit a path best, less those that fit another path better. */
  #candidates(path) {
    const best = Math.max(1, ...this.files.map((file) => overlap(path, file.path)));
    const isTaken = (file) => [...this.chosen].some(([other, name]) => other !== path && name === file.name);
    return this.files.filter((file) => overlap(path, file.path) === best && !isTaken(file) && this.paths.every((other) => overlap(other, file.path) <= best));
  }

  /** Undefined where there is none, or where it would be a guess. */
  fileFor(path) {
    if (this.chosen.has(path)) return this.files.find((each) => each.name === this.chosen.get(path));
    const [only, ...others] = this.#candidates(path);
    const isRival = (other) => other !== path && !this.chosen.has(other) && this.#candidates(other).includes(only);
    return others.length || this.paths.some(isRival) ? undefined : only;
  }

  isInDoubt(path) {
    return !this.fileFor(path) && this.#candidates(path).length > 0;
  }

  /** Other files are named from the config's own folder, as its paths are. */
  get body() {
    const [config, rival] = this.configs;
    if (!config) throw badField("config", "there is no .yml file among these; add the config");
    if (rival) throw badField("config", `it could be "${config.name}" or "${rival.name}"; remove one`);
    const doubtful = this.paths.find((path) => this.isInDoubt(path));
    if (doubtful) throw badField(`paths.${this.paths.indexOf(doubtful)}`, "the files' names do not tell which one this is; choose it");
    const assigned = this.paths.filter((path) => this.fileFor(path)).map((path) => [segmentsOf(path).join("/"), this.fileFor(path)]);
    const folder = config.path.replace(/[^/]*$/, "");
    const rest = this.files.filter((file) => file !== config && !assigned.some(([, each]) => each === file));
    const named = rest.map((file) => [file.name.startsWith(folder) ? file.name.slice(folder.length) : file.name, file]);
    const body = new FormData();
    body.append("config", config.blob, config.path.slice(folder.length));
    for (const [name, { blob }] of new Map([...named, ...assigned])) body.append("files", blob, name);
    return body;
  }
}
