// Draws a Scene (see chart.py) as SVG. `draw` needs neither Jupyter nor a kernel.
// Text goes in through textContent only, so a user's text is never read as markup.

const SVG = "http://www.w3.org/2000/svg";
const GAP = 24;
const NARROWEST = 330; // two charts are stacked when each would get less than this

function add(parent, tag, attributes = {}, text = null) {
  const inSvg = tag === "svg" || parent.namespaceURI === SVG;
  const element = inSvg ? document.createElementNS(SVG, tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  if (text !== null) element.textContent = text;
  parent.append(element);
  return element;
}

function scale(axis, from, to) {
  const warp = axis.scale === "log" ? Math.log10 : (value) => value;
  const low = warp(axis.low);
  return (value) => from + ((warp(value) - low) / (warp(axis.high) - low)) * (to - from);
}

const ruler = document.createElement("canvas").getContext("2d");

function widest(ticks) {
  ruler.font = "13px system-ui, sans-serif";
  return Math.max(0, ...ticks.map(([, text]) => ruler.measureText(text).width));
}

function drawAxes(svg, chart, box, x, y) {
  for (const [value, text] of chart.x.ticks) {
    add(svg, "line", { class: "grid", x1: x(value), x2: x(value), y1: box.top, y2: box.bottom });
    add(svg, "text", { class: "x-tick", x: x(value), y: box.bottom + 15 }, text);
  }
  for (const [value, text] of chart.y.ticks) {
    if (chart.y.scale !== "rows") {
      add(svg, "line", { class: "grid", x1: box.left, x2: box.right, y1: y(value), y2: y(value) });
    }
    add(svg, "text", { class: "y-tick", x: box.left - 9, y: y(value) }, text);
  }
  const room = box.right + 24;
  const needed = widest([[0, chart.x.label]]);
  const centre = Math.min((box.left + box.right) / 2, Math.max(room / 2, room - needed / 2));
  const size = { "font-size": 13 * Math.min(1, room / needed) }; // it shrinks to fit a phone
  add(svg, "text", { x: centre, y: box.bottom + 35, ...size }, chart.x.label);
  const turned = `translate(9 ${(box.top + box.bottom) / 2}) rotate(-90)`;
  add(svg, "text", { transform: turned }, chart.y.label);
}

function drawMark(svg, mark, x, y) {
  const group = add(svg, "g", { "data-name": mark.name, fill: mark.colour });
  const points = mark.x
    .map((value, i) => ({ across: value, up: mark.y[i], text: mark.text[i] }))
    .filter((point) => point.across !== null && point.up !== null);
  if (mark.kind === "line" || mark.kind === "dashes") {
    add(group, "polyline", {
      points: points.map((point) => `${x(point.across)},${y(point.up)}`).join(" "),
      stroke: mark.colour,
      "stroke-width": mark.size,
      "stroke-dasharray": mark.kind === "dashes" ? "8 6" : "none",
    });
    return;
  }
  for (const { across, up, text } of points) {
    if (mark.kind === "bars") {
      const height = Math.abs(y(mark.size) - y(0));
      const [left, width] = [Math.min(x(0), x(across)), Math.abs(x(across) - x(0))];
      const bar = add(group, "rect", { x: left, y: y(up) - height / 2, width, height });
      add(bar, "title", {}, `${mark.name}: ${across.toPrecision(3)}`);
    } else if (mark.kind === "rings") {
      const look = { fill: "none", stroke: mark.colour, "stroke-width": 2 };
      add(group, "circle", { cx: x(across), cy: y(up), r: mark.size / 2, ...look });
    } else if (mark.kind === "points") {
      add(group, "circle", { cx: x(across), cy: y(up), r: mark.size / 2 });
      if (text) add(group, "text", { class: "beside", x: x(across) + 11, y: y(up) }, text);
    } else {
      const look = mark.size > 13 ? "large" : "";
      add(group, "text", { class: look, x: x(across), y: y(up) }, text);
    }
  }
}

function drawChart(parent, chart, width) {
  const figure = add(parent, "div", { class: "chart", style: `width: ${width}px` });
  add(figure, "div", { class: "title" }, chart.title);
  const legend = add(figure, "div", { class: "legend" });
  for (const mark of chart.marks.filter((mark) => mark.name)) {
    const entry = add(legend, "span");
    add(entry, "i", { class: mark.kind }).style.background = mark.colour;
    entry.append(mark.name);
  }
  const size = { width, height: chart.height };
  const svg = add(figure, "svg", { ...size, role: "img", "aria-label": chart.title });
  const box = {
    left: widest(chart.y.ticks) + (chart.y.label ? 36 : 14),
    right: width - 24,
    top: 10,
    bottom: chart.height - (chart.x.ticks.length ? 46 : 4),
  };
  const x = scale(chart.x, box.left, box.right);
  const y = scale(chart.y, box.bottom, box.top);
  drawAxes(svg, chart, box, x, y);
  for (const mark of chart.marks) drawMark(svg, mark, x, y);
}

export function draw(element, scene, width) {
  const root = document.createElement("div");
  root.className = "course-scene";
  if (scene.error) {
    add(root, "pre", { class: "error", role: "alert" }, scene.error);
  } else {
    const count = scene.charts.length;
    const shared = Math.floor((width - GAP * (count - 1)) / count);
    const row = add(root, "div", { class: "charts" });
    for (const chart of scene.charts) drawChart(row, chart, shared < NARROWEST ? width : shared);
    add(root, "div", { class: "caption", role: "status" }, scene.caption);
  }
  element.replaceChildren(root);
}

// Keeps `current()` drawn in `el`, at whatever width it has.
export function mount(el, current) {
  let width = 760; // until the element is on the page and can be measured
  const redraw = () => draw(el, current(), width);
  const observer = new ResizeObserver(([entry]) => {
    const available = Math.min(Math.floor(entry.contentRect.width), 1000);
    if (available > 0 && available !== width) {
      width = available;
      requestAnimationFrame(redraw);
    }
  });
  el.style.cssText = "width: 100%; overflow: hidden";
  observer.observe(el);
  redraw();
  return { redraw, unmount: () => observer.disconnect() };
}

function render({ model, el }) {
  add(el, "style", {}, `.${model.get("snapshot_class")} { display: none }`);
  el.style.width = "100%";
  const { redraw, unmount } = mount(add(el, "div"), () => model.get("scene"));
  model.on("change:scene", redraw);
  return unmount;
}

export default { render };
