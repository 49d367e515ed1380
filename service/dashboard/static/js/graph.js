// A model's graph, from its graph.json: what leads to what, and its sections.

// Layout takes more than linear time, so a large model is drawn a section at a time.
const [MIN_SECTION, MAX_SECTION] = [80, 140];

/** All that `next` leads to from these, and these. */
function reached(starts, next) {
  const found = new Set(starts);
  for (const each of found) for (const other of next(each)) found.add(other);
  return found;
}

export class Graph {
  producers = new Map();
  readers = new Map();
  #aliases; #outputAliases; #spellings;

  /** Nodes that only compute constants are left out, unless `isKept` says otherwise. */
  constructor(outline, isKept) {
    this.outline = outline;
    [this.#aliases, this.#outputAliases, this.types] = [outline.aliases, outline.output_aliases, outline.tensors].map((each) => new Map(Object.entries(each)));
    this.#spellings = Map.groupBy(this.#aliases.keys(), (alias) => this.input(alias));
    this.inputs = new Set(outline.inputs.map((name) => this.input(name)));
    this.outputs = new Set(outline.outputs.map((name) => this.output(name)));
    this.#index(outline.nodes);
    const varying = this.after([...this.inputs, ...outline.nodes.filter(isKept).flatMap((node) => node.outputs)]);
    const isDrawn = (name) => varying.has(name) || this.outputs.has(name);
    const drawn = outline.nodes.filter((node) => node.outputs.some(isDrawn));
    this.#index(drawn.map((node) => ({ ...node, inputs: node.inputs.filter(isDrawn) })));
    // Such as a batch normalization's statistics, which nothing reads.
    for (const node of this.nodes) node.outputs = node.outputs.filter((name, at) => !at || this.readers.has(name) || this.outputs.has(name));
    this.#sort();
    this.sections = this.#split();
    this.sectionOf = new Map(this.sections.flatMap((nodes, number) => nodes.map((node) => [node, number])));
  }

  /** The tensor that a name means, among a request's inputs. */
  input(name) {
    return this.#aliases.get(name) ?? name;
  }

  output(name) {
    return this.#outputAliases.get(name) ?? this.input(name);
  }

  /** What a request calls a tensor, such as `conv` for `conv:0`. Undefined if its name means another. */
  nameFor(tensor) {
    const aliases = this.#spellings.get(tensor) ?? [];
    return aliases.find((each) => tensor.startsWith(each)) ?? (this.input(tensor) === tensor ? tensor : aliases[0]);
  }

  after(tensors) {
    return reached(tensors, (name) => (this.readers.get(name) ?? []).flatMap((node) => node.outputs));
  }

  /** As far back as the tensors in `stops`. */
  before(tensors, stops = new Set()) {
    return reached(tensors, (name) => (stops.has(name) ? [] : this.producers.get(name)?.inputs ?? []));
  }

  #index(nodes) {
    this.nodes = nodes;
    this.producers = new Map(nodes.flatMap((node) => node.outputs.map((name) => [name, node])));
    this.readers = new Map();
    for (const node of nodes) for (const name of node.inputs) this.readers.get(name)?.push(node) ?? this.readers.set(name, [node]);
  }

  /** Each node just after those that it reads, which keeps branches together. A file may have them in any order. */
  #sort() {
    const [sorted, seen] = [[], new Set()];
    const lasts = this.nodes.filter((node) => !node.outputs.some((name) => this.readers.has(name)));
    const pending = [...lasts, ...this.nodes].reverse().map((node) => [node, false]);
    while (pending.length) {
      const [node, isReady] = pending.pop();
      if (isReady) sorted.push(node);
      if (seen.has(node)) continue;
      seen.add(node);
      pending.push([node, true]);
      for (const name of node.inputs.toReversed()) if (this.producers.has(name)) pending.push([this.producers.get(name), false]);
    }
    this.nodes = sorted;
  }

  /** Each section ends where the fewest tensors cross to the next. */
  #split() {
    const lastRead = new Map(this.nodes.flatMap((node, at) => node.inputs.map((name) => [name, at])));
    let live = 0;
    const crossing = this.nodes.map((node, at) => {
      live += node.outputs.filter((name) => lastRead.get(name) > at).length;
      return (live -= node.inputs.filter((name) => lastRead.get(name) === at && this.producers.has(name)).length);
    });
    const sections = [];
    for (let start = 0, count; start < this.nodes.length; start += count) {
      const widths = crossing.slice(start + MIN_SECTION - 1, start + MAX_SECTION);
      count = this.nodes.length - start <= MAX_SECTION ? MAX_SECTION : MIN_SECTION + widths.lastIndexOf(Math.min(...widths));
      sections.push(this.nodes.slice(start, start + count));
    }
    return sections;
  }
}
