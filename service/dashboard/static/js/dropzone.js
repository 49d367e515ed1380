// Takes files and folders, by drop or by the pickers.

import { button, element, redraw, size } from "./dom.js";

const promised = (method) => new Promise(method);
const isHidden = (path) => /(^|\/)(\.|__MACOSX\/)/.test(path);

/** A folder gives each file in it, named by its path. */
async function filesOf(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await promised(entry.file.bind(entry))]];
  const reader = entry.createReader();
  const found = [];
  // Each call gives only some of them.
  for (let some; (some = await promised(reader.readEntries.bind(reader))).length; ) {
    for (const each of some) if (!isHidden(each.name)) found.push(...(await filesOf(each)));
  }
  return found;
}

export const withoutHidden = (named) => named.filter(([path]) => !isHidden(path));

export class DropZone {
  /** `onFiles` gets each batch, as pairs of a name and a File. */
  constructor(root, onFiles) {
    this.root = root;
    const [zone, picker] = [root.querySelector(".drop"), root.querySelector("input")];
    const take = (named) => named.length && onFiles(named);
    const folders = element("input", { type: "file", webkitdirectory: true });
    picker.addEventListener("change", () => {
      take([...picker.files].map((file) => [file.name, file]));
      picker.value = "";
    });
    folders.addEventListener("change", () => {
      take(withoutHidden([...folders.files].map((file) => [file.webkitRelativePath, file])));
      folders.value = "";
    });
    root.querySelector("[data-folder]").addEventListener("click", () => folders.click());
    zone.addEventListener("dragover", () => zone.classList.add("over"));
    zone.addEventListener("dragleave", () => zone.classList.remove("over"));
    zone.addEventListener("drop", async ({ dataTransfer }) => {
      zone.classList.remove("over");
      const dropped = [...dataTransfer.items].filter((item) => item.kind === "file");
      const found = dropped.map((item) => {
        const [entry, file] = [item.webkitGetAsEntry(), item.getAsFile()];
        return entry?.isDirectory ? filesOf(entry) : [[file.name, file]];
      });
      take((await Promise.all(found)).flat());
    });
    // Else the browser leaves the page for a file that is dropped on it.
    for (const kind of ["dragover", "drop"]) {
      addEventListener(kind, (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
    }
  }

  /** Each file has a `name`, and may have a `size` and a `warning`. */
  list(files, onRemove) {
    const row = ({ name, size: bytes, warning }) => {
      const remove = () => {
        onRemove(name);
        this.root.querySelector("input").focus();
      };
      const remark = warning ? element("span", { className: "badge warn" }, warning) : bytes >= 0 && element("small", {}, size(bytes));
      return element("li", {}, element("span", { className: "mono" }, name), remark, button("Remove", remove, { className: "quiet", ariaLabel: `Remove ${name}` }));
    };
    redraw(this.root.querySelector("ul"), files, () => files.map(row));
  }
}
