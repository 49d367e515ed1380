// One section of a graph as SVG. Nodes are boxes and tensors are pills, so that either can be picked.

import { Graph as Layout, layout } from "../vendor/dagre/dagre.esm.js";

const [CHARACTER_WIDTH, MAX_CHARACTERS] = [6.7, 30];
// A node may read thousands of tensors from other sections. Its details list them all.
const MAX_OUTER_INPUTS = 8;
const shortened = (text) => (text.length > MAX_CHARACTERS ? `…${text.slice(1 - MAX_CHARACTERS)}` : text);

function svg(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

function shapeOf({ x, y, width, height, lines, label, isNode }) {
  const texts = lines.map((line, n) => svg("text", { y: 14 * (n - (lines.length - 1) / 2) + 4, class: n ? "second" : "" }, line));
  const box = svg("rect", { x: -width / 2, y: -height / 2, width, height, rx: isNode ? 6 : height / 2 });
  const facts = { class: isNode ? "node" : "tensor", transform: `translate(${x} ${y})`, role: "button", tabindex: -1, "aria-label": label };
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

/** `captionOf` gives a node's lines or a tensor's, and its label. `shapes` has the element of each, in running order. */
export function drawSection(nodes, captionOf) {
  const [plan, ids] = [new Layout().setGraph({ nodesep: 18, ranksep: 16, edgesep: 12, marginx: 16, marginy: 16 }), new Map()];
  const idOf = (item) => {
    if (!ids.has(item)) {
      const [{ lines: whole, label }, isNode] = [captionOf(item), typeof item !== "string"];
      const lines = whole.map(shortened);
      const width = 22 + CHARACTER_WIDTH * Math.max(...lines.map((line) => line.length));
      ids.set(item, `n${ids.size}`);
      plan.setNode(ids.get(item), { lines, label, isNode, width, height: isNode ? 40 : 24 });
    }
    return ids.get(item);
  };
  const made = new Set(nodes.flatMap((node) => node.outputs));
  for (const node of nodes) {
    const outer = node.inputs.filter((name) => !made.has(name)).slice(0, MAX_OUTER_INPUTS);
    for (const id of node.inputs.filter((name) => made.has(name) || outer.includes(name)).map(idOf)) plan.setEdge(id, idOf(node), {});
    for (const name of node.outputs) plan.setEdge(idOf(node), idOf(name), { weight: 4 });
  }
  layout(plan);
  const shapes = new Map([...ids].map(([item, id]) => [item, shapeOf(plan.node(id))]));
  const edges = plan.edges().map((edge) => svg("path", { d: curve(plan.edge(edge).points) }));
  const { width, height } = plan.graph();
  return { picture: svg("svg", { viewBox: `0 0 ${width} ${height}` }, ...edges, ...shapes.values()), shapes, width };
}
