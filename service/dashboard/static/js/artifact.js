import { Activity } from "./activity.js";
import { call, send } from "./api.js";
import { parsed } from "./dom.js";

/** Not before it comes into view, as a listing takes a process to make, and a graph may be large. */
function onceSeen(place, load) {
  const watcher = new IntersectionObserver((seen) => {
    if (!seen.some((each) => each.isIntersecting)) return;
    watcher.disconnect();
    load();
  });
  watcher.observe(place);
}

const drawing = document.getElementById("drawing");
if (drawing) {
  const activity = new Activity(document.getElementById("drawing-error"));
  const draw = async (signal) => {
    const [{ GraphView }, outline] = await Promise.all([import("./graph_view.js"), call("GET", drawing.dataset.outline, { signal })]);
    const view = new GraphView(document.getElementById("graph"));
    const { starts, ends, ...marks } = JSON.parse(drawing.dataset.marks);
    view.show(outline, marks);
    view.cut(starts, ends);
  };
  onceSeen(drawing, () => activity.run(draw));
}

const picker = document.getElementById("code-picker");
if (picker) {
  const activity = new Activity(document.getElementById("loading"));
  const load = () =>
    activity.run(async (signal) => {
      activity.show("Reading the bundle…");
      document.getElementById("listing").replaceChildren();
      const html = await send("GET", `${location.pathname}/code?${new URLSearchParams({ name: picker.value })}`, { signal });
      document.getElementById("listing").replaceWith(parsed(html).getElementById("listing"));
    });
  picker.addEventListener("change", load);
  onceSeen(picker, load);
}
