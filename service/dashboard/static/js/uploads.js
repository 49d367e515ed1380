// A conversion's files. The draft has their names and hashes, so after a reload the service's copies serve.

import { ApiError } from "./api.js";
import { newId } from "./draft.js";
import { jsonOf } from "./json.js";

const baseName = (path) => path.split("/").at(-1);

export class Uploads {
  #draft;
  // The Files that this page was given, by the ids of their records.
  #held = new Map();

  constructor(draft) {
    this.#draft = draft;
  }

  get records() {
    return this.#draft.get("files", []);
  }

  isLost({ id, sha256 }) {
    return !sha256 && !this.#held.has(id);
  }

  /** The service knows a file by its last name alone, so a new one takes the place of its namesake. */
  add(named) {
    const added = named.map(([name, file]) => {
      const id = newId();
      this.#held.set(id, file);
      return { id, name, size: file.size };
    });
    const names = new Set(added.map(({ name }) => baseName(name)));
    this.#draft.set({ files: [...this.records.filter(({ name }) => !names.has(baseName(name))), ...added] });
  }

  remove(name) {
    this.#draft.set({ files: this.records.filter((each) => each.name !== name) });
  }

  /** A lone file's hit may be on an artifact that knows it by another name. */
  noteHashes(hashes) {
    const [known, isLone] = [new Map(Object.entries(hashes)), this.records.length === 1];
    this.#draft.set({ files: this.records.map((each) => ({ ...each, sha256: isLone ? Object.values(hashes)[0] : known.get(baseName(each.name)) })) });
  }

  /** Files that the service has are only named. If it has dropped some since, they are sent after all. */
  async submit(options, activity, signal) {
    const lost = this.records.filter((each) => this.isLost(each)).map(({ name }) => `"${name}"`);
    if (lost.length) {
      throw new ApiError({ code: "files_needed", message: `Drop ${lost.join(", ")} above once more. Your settings are kept.` });
    }
    const [body, stored] = [new FormData(), this.records.filter((each) => each.sha256)];
    for (const { id, name } of this.records.filter((each) => !each.sha256)) body.append("files", this.#held.get(id), name);
    body.append("stored", JSON.stringify(Object.fromEntries(stored.map(({ name, sha256 }) => [name, sha256]))));
    body.append("options", jsonOf(options));
    try {
      return await activity.upload("/convert", body, signal);
    } catch (error) {
      const isGone = ({ name, sha256 }) => sha256 && error.details.files.includes(baseName(name));
      if (error.code !== "files_needed" || !this.records.some(isGone)) throw error;
      this.#draft.set({ files: this.records.map((each) => (isGone(each) ? { ...each, sha256: undefined } : each)) });
      return this.submit(options, activity, signal);
    }
  }
}
