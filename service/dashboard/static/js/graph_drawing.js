// One section of a graph as SVG. Nodes are boxes and tensors are pills, so that either can be picked.

import { Graph as Layout, layout } from "../vendor/dagre/dagre.esm.js";

const [CHARACTER_WIDTH, MAX_CHARACTERS] = [6.7, 30];
// A node may share thousands of tensors with other sections. Those past this many are found by search.
const MAX_OUTER_TENSORS = 8;
// A tensor such as a mask is read all the way down. Past this many layers it is drawn again, in place of a long edge.
const MAX_EDGE_LAYERS = 10;
const shortened = (text) => (text.length > MAX_CHARACTERS ? `…${text.slice(1 - MAX_CHARACTERS)}` : text);

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function shapeOf({ x, y, width, height, lines, label, isNode, isCopy }) {
  const texts = lines.map((line, n) => svg("text", { y: 14 * (n - (lines.length - 1) / 2) + 4, class: n ? "second" : "" }, line));
  const box = svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: isNode ? 6 : height / 2 });
  const facts = { class: isNode ? "node" : isCopy ? "tensor copy" : "tensor", transform: `translate(${x} ${y})`, role: "button", tabindex: -1, "aria-label": label };
  return svg("g", facts, svg("title", {}, label), box, ...texts);
}

/** Through the middles of its bends. */
function curve(points) {
  const bends = points.slice(1, -1).map((point, n) => {
    const next = points[n + 2];
    return `Q${point.x} ${point.y} ${(point.x + next.x) / 2} ${(point.y + next.y) / 2}`;
  });
  return `M${points[0].x} ${points[0].y}${bends.join("")}L${points.at(-1).x} ${points.at(-1).y}`;
}

/**
 * `captionOf` gives a node's lines or a tensor's, and its label. `shapes` has the element of each, in running order,
 * and `all` has the tensors' copies too.
 */
export function drawSection(nodes, captionOf) {
  const plan = new Layout().setGraph({ nodesep: 18, ranksep: 16, edgesep: 12, marginx: 16, marginy: 16 });
  // Of each item's first place.
  const [ids, layers, placed] = [new Map(), new Map(), []];
  const place = (item, layer) => {
    const [{ lines: whole, label }, isNode, isCopy] = [captionOf(item), typeof item !== "string", ids.has(item)];
    const [lines, id] = [whole.map(shortened), `n${placed.length}`];
    const width = 22 + CHARACTER_WIDTH * Math.max(...lines.map((line) => line.length));
    plan.setNode(id, { lines, label: isCopy ? `${label}, again` : label, isNode, isCopy, width, height: isNode ? 40 : 8 + 14 * lines.length });
    placed.push([item, id]);
    if (isCopy) return id;
    ids.set(item, id);
    layers.set(item, layer);
    return id;
  };
  const [made, read] = ["outputs", "inputs"].map((side) => new Set(nodes.flatMap((node) => node[side])));
  const drawn = (names, inner) => {
    let room = MAX_OUTER_TENSORS;
    return names.filter((name) => inner.has(name) || room-- > 0);
  };
  for (const node of nodes) {
    const layer = 1 + Math.max(0, ...node.inputs.filter((name) => made.has(name)).map((name) => layers.get(name) ?? 0));
    const isNear = (name) => Math.abs(layer - layers.get(name)) <= (made.has(name) ? MAX_EDGE_LAYERS : 2);
    const sources = drawn(node.inputs, made).map((name) => (isNear(name) ? ids.get(name) : place(name, layer - 1)));
    const id = place(node, layer);
    for (const source of sources) plan.setEdge(source, id, {});
    for (const name of drawn(node.outputs, read)) plan.setEdge(id, place(name, layer), { weight: 4 });
  }
  layout(plan);
  const all = placed.map(([item, id]) => [item, shapeOf(plan.node(id))]);
  const shapes = new Map(all.filter(([item], at) => ids.get(item) === placed[at][1]));
  const edges = plan.edges().map((edge) => svg("path", { d: curve(plan.edge(edge).points) }));
  const { width, height } = plan.graph();
  return { picture: svg("svg", { viewBox: `0 0 ${width} ${height}` }, ...edges, ...all.map(([, shape]) => shape)), shapes, all, width };
}
