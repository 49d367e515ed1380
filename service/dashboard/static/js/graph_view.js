// The graph on a page: its sections, search, marks, and the details of what is picked.

import { button, element } from "./dom.js";
import { Graph } from "./graph.js";
import { drawSection } from "./graph_drawing.js";
import { shapeText } from "./json.js";
import { inPageWords } from "./wording.js";

const [MIN_ZOOM, MIN_FITTED_ZOOM, MAX_ZOOM] = [0.2, 0.9, 2];
const MAX_LINKS = 40;
const isTensor = (item) => typeof item === "string";
const percent = (share) => `${(100 * share).toFixed(1)}%`;

export class GraphView {
  tensorNames = [];
  #root; #actionsFor; #graph; #drawing; #picked; #section; #zoom; #refused; #times; #hottest; #stated; #text;
  #cut;

  /** `actionsFor(tensor, graph)` gives what a picked tensor offers. */
  constructor(root, actionsFor = () => []) {
    [this.#root, this.#actionsFor] = [root, actionsFor];
    this.#part("find").addEventListener("keydown", (event) => {
      if (event.key !== "Enter") return;
      event.preventDefault();
      this.#find(event.target.value.trim().toLowerCase());
    });
    this.#part("larger").onclick = () => this.#setZoom(this.#zoom * 1.25);
    this.#part("smaller").onclick = () => this.#setZoom(this.#zoom / 1.25);
    this.#part("refusals").onclick = () => this.#pickNext(this.#graph.nodes.filter((node) => this.#refused.has(node.name)));
    this.#part("slowest").onclick = () => this.#pickNext([...this.#stated].sort(([, a], [, b]) => b - a).map(([node]) => node));
    this.#part("canvas").addEventListener("keydown", (event) => this.#step(event));
  }

  /** `refused` has a report's nodes, and `kernels` a profile's. With no outline, there is nothing to show. */
  show(outline, { refused = [], kernels = [] } = {}) {
    this.#root.hidden = !outline?.nodes.length;
    if (this.#root.hidden) {
      [this.#graph, this.tensorNames] = [undefined, []];
      return;
    }
    // Another check of the same model leaves the user where they were.
    const text = JSON.stringify([outline.nodes, outline.inputs]);
    const [section, picked, canvas] = [this.#section, this.#picked, this.#part("canvas")];
    const place = text === this.#text && this.#graph && { left: canvas.scrollLeft, top: canvas.scrollTop };
    this.#text = text;
    // What is found in a branch or a loop's body shows on the node that holds it.
    const holders = new Map(outline.nodes.flatMap((node) => (node.inner ?? []).map((name) => [name, node.name])));
    const outer = (name) => holders.get(name) ?? name;
    this.#refused = new Map(refused.map(({ name, reason }) => [outer(name), holders.has(name) ? `Inside it, "${name}": ${reason}` : reason]));
    this.#times = new Map();
    for (const kernel of kernels) for (const name of new Set(kernel.nodes.map(outer))) this.#times.get(name)?.push(kernel) ?? this.#times.set(name, [kernel]);
    const graph = (this.#graph = new Graph(outline, (node) => this.#refused.has(node.name)));
    this.#root.hidden = !graph.nodes.length;
    if (this.#root.hidden) return this.show();
    this.tensorNames = [...graph.inputs, ...graph.nodes.flatMap((node) => node.outputs)].map((name) => graph.nameFor(name)).filter(Boolean);
    this.#hottest = graph.nodes.reduce((most, node) => Math.max(most, this.#shareOf(node)), 0);
    // Fused nodes share their kernel's time, so only the last of them states it.
    this.#stated = new Map();
    for (const [kernel, node] of new Map(graph.nodes.flatMap((each) => (this.#times.get(each.name) ?? []).map((kernel) => [kernel, each])))) {
      this.#stated.set(node, (this.#stated.get(node) ?? 0) + kernel.share);
    }
    this.#part("refusals").hidden = !graph.nodes.some((node) => this.#refused.has(node.name));
    this.#part("slowest").hidden = !this.#hottest;
    this.#cut = { of: "", starts: new Set(), ends: new Set() };
    this.#picked = place && isTensor(picked) ? picked : undefined;
    if (!place) this.#zoom = undefined;
    this.#drawSections();
    this.#open(place ? Math.min(section, graph.sections.length - 1) : 0);
    if (place) canvas.scrollTo(place);
    else if (!this.#part("refusals").hidden) this.#pick(graph.nodes.find((node) => this.#refused.has(node.name)));
  }

  /** Mark the ends of a request's cut, and fade what it leaves out. */
  cut(startNames, endNames) {
    const [graph, of] = [this.#graph, JSON.stringify([startNames, endNames])];
    if (!graph || of === this.#cut.of) return;
    const [starts, ends] = [new Set(startNames.map((name) => graph.input(name))), new Set(endNames.map((name) => graph.output(name)))];
    this.#cut = { of, starts, ends, kept: graph.before(ends.size ? ends : graph.outputs, starts) };
    this.#mark();
  }

  #part(name) {
    return this.#root.querySelector(`[data-part=${name}]`);
  }

  #shareOf(node) {
    return (this.#times.get(node.name) ?? []).reduce((sum, kernel) => sum + kernel.share, 0);
  }

  #typeOf(tensor) {
    const { shape, dtype } = this.#graph.types.get(tensor) ?? {};
    return [shapeText(shape), dtype].filter(Boolean).join(" ");
  }

  #caption(item) {
    if (isTensor(item)) {
      const name = this.#graph.nameFor(item) ?? item;
      return { lines: [name, shapeText(this.#graph.types.get(item)?.shape)].filter(Boolean), label: `Tensor ${name}` };
    }
    // A node may also end a small step, such as padding, that only prepares for its kernel.
    const time = 2 * this.#stated.get(item) >= this.#shareOf(item) ? percent(this.#stated.get(item)) : this.#times.has(item.name) && "fused";
    const remark = this.#refused.has(item.name) ? "refused" : time;
    return { lines: [[item.type, remark].filter(Boolean).join(" · "), item.name], label: [`${item.type} ${item.name}`, remark].filter(Boolean).join(", ") };
  }

  /** A button for each section, which shows where the refusals and the time are. */
  #drawSections() {
    const { sections, nodes } = this.#graph;
    const shares = sections.map((each) => [...new Set(each.flatMap((node) => this.#times.get(node.name) ?? []))].reduce((sum, { share }) => sum + share, 0));
    const cells = sections.map((each, number) => {
      const refusals = each.filter((node) => this.#refused.has(node.name)).length;
      const title = [`Section ${number + 1}`, refusals && `${refusals} refused`, shares[number] && percent(shares[number])].filter(Boolean).join(", ");
      const cell = button(String(number + 1), () => this.#open(number), { title, ariaLabel: title, className: refusals ? "refused" : "" });
      cell.style.setProperty("--heat", shares[number] / (Math.max(...shares) || 1));
      return cell;
    });
    this.#part("sections").replaceChildren(...(sections.length > 1 ? cells : []));
    const count = `${nodes.length.toLocaleString("en")} node${nodes.length === 1 ? "" : "s"}`;
    this.#part("count").textContent = sections.length > 1 ? `${count} in ${sections.length} sections` : count;
  }

  #open(section) {
    this.#section = section;
    this.#drawing = drawSection(this.#graph.sections[section], (item) => this.#caption(item));
    const { picture, shapes, all, width } = this.#drawing;
    for (const [item, shape] of all) {
      shape.addEventListener("click", () => this.#pick(item, false));
      if (!isTensor(item)) shape.style.setProperty("--heat", this.#shareOf(item) / (this.#hottest || 1));
    }
    const hadFocus = this.#part("canvas").contains(document.activeElement);
    this.#part("canvas").replaceChildren(picture);
    if (hadFocus) this.#part("canvas").focus({ preventScroll: true });
    [...this.#part("sections").children].forEach((cell, number) => (cell.ariaCurrent = number === section ? "true" : null));
    this.#setZoom(this.#zoom ?? Math.min(1, Math.max(MIN_FITTED_ZOOM, this.#part("canvas").clientWidth / width)));
    this.#centre(shapes.values().next().value);
    this.#mark();
  }

  #setZoom(zoom) {
    const canvas = this.#part("canvas");
    const middle = [(canvas.scrollLeft + canvas.clientWidth / 2) / canvas.scrollWidth, (canvas.scrollTop + canvas.clientHeight / 2) / canvas.scrollHeight];
    this.#zoom = Math.min(MAX_ZOOM, Math.max(MIN_ZOOM, zoom));
    this.#drawing.picture.setAttribute("width", this.#drawing.width * this.#zoom);
    canvas.scrollTo(middle[0] * canvas.scrollWidth - canvas.clientWidth / 2, middle[1] * canvas.scrollHeight - canvas.clientHeight / 2);
  }

  /** Within the canvas: the page itself stays where it is. */
  #centre(shape) {
    const [inner, outer] = [shape, this.#part("canvas")].map((each) => each.getBoundingClientRect());
    this.#part("canvas").scrollBy(inner.x + inner.width / 2 - outer.x - outer.width / 2, inner.y + inner.height / 2 - outer.y - outer.height / 2);
  }

  #mark() {
    const [{ starts, ends, kept }, graph] = [this.#cut, this.#graph];
    for (const [item, shape] of this.#drawing.all) {
      const isKept = !kept || (isTensor(item) ? kept.has(item) : item.outputs.some((name) => kept.has(name) && !starts.has(name)));
      shape.classList.toggle("picked", item === this.#picked);
      shape.classList.toggle("left-out", !isKept);
      shape.classList.toggle("refused", !isTensor(item) && this.#refused.has(item.name));
      shape.classList.toggle("outer", graph.inputs.has(item) || graph.outputs.has(item));
      shape.classList.toggle("cut", starts.has(item) || ends.has(item));
    }
    const hadFocus = this.#part("details").contains(document.activeElement);
    this.#part("details").replaceChildren(...this.#details(this.#picked).filter(Boolean));
    if (hadFocus) this.#part("details").focus({ preventScroll: true });
  }

  #pick(item, centres = true) {
    const graph = this.#graph;
    this.#picked = item;
    if (!this.#drawing.shapes.has(item)) {
      const section = graph.sectionOf.get(isTensor(item) ? graph.producers.get(item) ?? graph.readers.get(item)?.[0] : item);
      if (section !== undefined) this.#open(section);
    }
    if (centres && this.#drawing.shapes.has(item)) this.#centre(this.#drawing.shapes.get(item));
    this.#mark();
  }

  #pickNext(items) {
    const at = (items.indexOf(this.#picked) + 1) % items.length;
    this.#part("found").textContent = items.length ? `${at + 1} of ${items.length}` : "Nothing has that in its name.";
    if (items.length) this.#pick(items[at]);
  }

  /** Whole names come first. */
  #find(text) {
    const graph = this.#graph;
    const all = [...graph.inputs, ...graph.nodes.flatMap((node) => [...node.outputs, node])];
    const namesOf = (item) => (isTensor(item) ? [item, graph.nameFor(item) ?? item] : [item.name, item.type]).map((name) => name.toLowerCase());
    const matches = all.filter((item) => namesOf(item).some((name) => name.includes(text)));
    this.#pickNext([...new Set([...matches.filter((item) => namesOf(item).includes(text)), ...matches])]);
  }

  /** Up and down follow the data, and left and right go through the section. */
  #step(event) {
    const [graph, picked, items] = [this.#graph, this.#picked, [...this.#drawing.shapes.keys()]];
    const moves = {
      ArrowDown: () => (isTensor(picked) ? graph.readers.get(picked)?.[0] : picked.outputs[0]),
      ArrowUp: () => (isTensor(picked) ? graph.producers.get(picked) : picked.inputs[0]),
      ArrowRight: () => items[items.indexOf(picked) + 1],
      ArrowLeft: () => items[items.indexOf(picked) - 1],
    };
    if (!moves[event.key]) return;
    event.preventDefault();
    this.#pick(items.includes(picked) ? moves[event.key]() ?? picked : items[0]);
  }

  #details(item) {
    const graph = this.#graph;
    if (item === undefined) return [element("p", { className: "muted" }, this.#root.dataset.hint)];
    const links = (title, items) => {
      const link = (each) => button(isTensor(each) ? graph.nameFor(each) ?? each : each.name, () => this.#pick(each), { className: "quiet mono" });
      const rest = items.length > MAX_LINKS && element("small", {}, `and ${items.length - MAX_LINKS} more`);
      return items.length && element("div", { className: "links" }, element("small", {}, title), ...items.slice(0, MAX_LINKS).map(link), rest);
    };
    const head = (name, kind) => element("div", {}, element("h3", { className: "mono" }, name), element("small", {}, kind));
    if (isTensor(item)) {
      const [made, actions] = [graph.producers.get(item), element("div", { className: "row" }, ...this.#actionsFor(item, graph))];
      return [head(graph.nameFor(item) ?? item, this.#typeOf(item) || "Tensor"), actions, links("Made by", made ? [made] : []), links("Read by", graph.readers.get(item) ?? [])];
    }
    const timing = ({ kernel, microseconds, share, nodes }) =>
      element("p", {}, `${microseconds.toLocaleString("en")} µs, ${percent(share)} of a run, in ${kernel}${nodes.length > 1 ? `, which fuses ${nodes.length} nodes` : ""}.`);
    const refusal = this.#refused.has(item.name) && element("p", { className: "note bad sentence" }, inPageWords(this.#refused.get(item.name)));
    return [head(item.name, item.type), refusal, ...(this.#times.get(item.name) ?? []).map(timing), links("Reads", item.inputs), links("Makes", item.outputs)];
  }
}
