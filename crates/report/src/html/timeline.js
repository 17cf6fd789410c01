// Draws each <figure data-chart>. Charts on the same axis zoom together.
"use strict";

const HEIGHT = 190;
const MARGIN = { left: 62, right: 12, top: 16, bottom: 20 };
// A forecast or capacity further off than this many times the data would flatten it.
const REACH = 4;
// More epoch marks than this in view hide the data.
const MOST_EPOCHS = 60;
const [STEP, FLOOR, PEAK, RESERVED, EPOCH] = [0, 1, 2, 3, 4];

const clamp = (value, low, high) => Math.max(low, Math.min(high, value));
const number = (value) => Math.round(value).toLocaleString("en");
const highest = (values) => values.reduce((most, value) => Math.max(most, value), 0);

function size(bytes) {
  const unit = clamp(Math.floor(Math.log2(Math.max(bytes, 1)) / 10), 0, 4);
  const value = bytes / 1024 ** unit;
  return `${value < 1000 ? Number(value.toPrecision(3)) : Math.round(value)} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}

function add(parent, tag, attributes = {}, text = "") {
  const drawn = tag === "svg" || parent instanceof SVGElement;
  const node = drawn ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return parent.appendChild(node);
}

// The range of steps in view, shared by the charts that count the same unit.
class View {
  charts = [];
  first = Infinity;
  last = 0;

  show(from = this.first, to = this.last) {
    const whole = Math.max(this.last - this.first, 1);
    const length = clamp(to - from, Math.min(2, whole), whole);
    this.from = clamp(from, this.first, this.first + whole - length);
    this.to = this.from + length;
    for (const chart of this.charts) chart.draw();
  }

  zoom(factor, around = (this.from + this.to) / 2) {
    const centre = clamp(around, this.from, this.to);
    this.show(centre - (centre - this.from) * factor, centre + (this.to - centre) * factor);
  }
}

class Chart {
  constructor(figure, data, view) {
    Object.assign(this, data, { view });
    this.stops = (this.spans.length ? this.spans : this.lines.flatMap((line) => line.points))
      .map((point) => point[STEP])
      .sort((a, b) => a - b);
    this.end = this.stops.at(-1);
    this.forecast = this.fullAt > this.end && this.capacity > 0 && this.spans.length > 0;
    view.first = Math.min(view.first, this.stops[0]);
    view.last = Math.max(view.last, this.forecast && this.fullAt <= REACH * this.end ? this.fullAt : this.end);
    view.charts.push(this);

    const name = figure.querySelector("strong").textContent;
    const button = (text, label, action) =>
      add(figure, "button", { type: "button", "aria-label": `${label}: ${name}` }, text).addEventListener("click", action);
    button("+", "Zoom in", () => view.zoom(0.5, this.cursor));
    button("−", "Zoom out", () => view.zoom(2, this.cursor));
    button("All", "Show all", () => view.show());
    this.svg = add(figure, "svg", { tabindex: 0, role: "application", "aria-label": `Timeline of ${name}` });
    this.legend = add(figure, "div", { class: "legend" });
    this.readout = add(figure, "output");
    this.listen();
  }

  x(step) {
    const share = (step - this.view.from) / (this.view.to - this.view.from);
    return MARGIN.left + share * (this.width - MARGIN.left - MARGIN.right);
  }

  y(bytes) {
    return HEIGHT - MARGIN.bottom - (bytes / this.top) * (HEIGHT - MARGIN.top - MARGIN.bottom);
  }

  stepAt(event) {
    const left = event.clientX - this.svg.getBoundingClientRect().left - MARGIN.left;
    const share = clamp(left / (this.width - MARGIN.left - MARGIN.right), 0, 1);
    return this.view.from + share * (this.view.to - this.view.from);
  }

  // The points in view, and one beyond each edge so that lines reach it.
  visible(points) {
    const inside = (index) => points[index + 1]?.[STEP] > this.view.from || points[index][STEP] >= this.view.from;
    return points.filter((_, index) => inside(index) && !(points[index - 1]?.[STEP] >= this.view.to));
  }

  upright(step) {
    return `M${this.x(step)},${MARGIN.top}V${HEIGHT - MARGIN.bottom}`;
  }

  draw() {
    this.width = Math.max(this.svg.clientWidth, 200);
    this.svg.replaceChildren();
    this.legend.replaceChildren();
    const spans = this.visible(this.spans);
    const lines = this.lines.map((line) => this.visible(line.points));
    const levels = [...spans.flatMap((span) => [span[PEAK], span[RESERVED]]), ...lines.flat().map((point) => point[1])];
    const most = Math.max(highest(levels), 1);
    const ceiling = this.capacity > 0 && this.capacity <= REACH * most;
    this.top = Math.max(most, ceiling ? this.capacity : 0) * 1.04;
    this.drawAxes();

    // A nested drawing clips what is out of view.
    const inner = this.width - MARGIN.left - MARGIN.right + 10;
    const box = { x: MARGIN.left - 5, width: inner, height: HEIGHT, viewBox: `${MARGIN.left - 5} 0 ${inner} ${HEIGHT}` };
    const plot = add(this.svg, "svg", box);
    const path = (kind, outline, key) => {
      if (outline) add(plot, "path", { class: kind, d: outline });
      if (outline && key) add(this.legend, "span", { class: kind }, key);
    };
    const through = (points, column) => points.map((point) => `${this.x(point[STEP])},${this.y(point[column])}`);
    const line = (corners) => (corners.length ? `M${corners.join("L")}` : "");

    const epochs = spans.filter((span, index) => spans[index + 1]?.[EPOCH] > span[EPOCH]);
    if (epochs.length <= MOST_EPOCHS) path("epoch", epochs.map((span) => this.upright(span[STEP])).join(""), "┊ epoch");
    if (spans.some((span) => span[RESERVED])) path("reserved", line(through(spans, RESERVED)), "─ reserved");
    const flat = spans.every((span) => span[PEAK] === span[FLOOR]);
    if (!flat) {
      const key = this.unit === "step" ? "░ within a step" : "";
      path("band", line([...through(spans, PEAK), ...through(spans, FLOOR).reverse()]), key);
      path("peak", line(through(spans, PEAK)));
    }
    path("floor", line(through(spans, FLOOR)), flat || this.unit !== "step" ? "━ in use" : "━ between steps");
    lines.forEach((points, index) => path(`line${index}`, line(through(points, 1)), `─ ${this.lines[index].name}`));
    if (ceiling) path("capacity", `M0,${this.y(this.capacity)}H${this.width}`, `╌ capacity, ${size(this.capacity)}`);
    const spikes = this.spikes.map(([step, bytes]) => `M${this.x(step)},${this.y(bytes) - 3}l-4,-7h8z`);
    path("spike", spikes.join(""), "▼ spike");
    if (this.forecast) {
      const ahead = [[this.end, this.spans.at(-1)[PEAK]], [this.fullAt, this.capacity]];
      path("forecast", line(through(ahead, 1)), `╌ forecast: full at step ${number(this.fullAt)}`);
    }
    if (this.oomAt) path("oom", this.upright(this.oomAt), "│ out of memory");
    this.selection = add(plot, "path", { class: "selection" });
    this.marker = add(plot, "path", { class: "cursor" });
    if (this.cursor !== undefined) this.marker.setAttribute("d", this.upright(this.cursor));
  }

  drawAxes() {
    const label = (x, y, anchor, text) => add(this.svg, "text", { class: "axis", x, y, "text-anchor": anchor }, text);
    const rise = 2 ** Math.max(0, Math.ceil(Math.log2(this.top / 5)));
    for (let bytes = 0; bytes <= this.top; bytes += rise) {
      add(this.svg, "path", { class: "axis", d: `M${MARGIN.left},${this.y(bytes)}H${this.width - MARGIN.right}` });
      label(MARGIN.left - 8, this.y(bytes) + 4, "end", size(bytes));
    }
    const wanted = Math.max(1, ((this.view.to - this.view.from) * 90) / this.width);
    const power = 10 ** Math.floor(Math.log10(wanted));
    const stride = power * [1, 2, 5, 10].find((multiple) => power * multiple >= wanted);
    for (let tick = Math.ceil(this.view.from / stride); tick * stride <= this.view.to; tick += 1) {
      const x = this.x(tick * stride);
      label(x, HEIGHT - 4, x > this.width - 30 ? "end" : "middle", number(tick * stride));
    }
    label(0, HEIGHT - 4, "start", this.unit);
  }

  // Puts the cursor on the point nearest to `step`, and says what is there.
  point(step) {
    const nearest = (best, stop) => (Math.abs(stop - step) < Math.abs(best - step) ? stop : best);
    this.cursor = this.stops.reduce(nearest);
    this.marker.setAttribute("d", this.upright(this.cursor));
    const span = this.spans.find((span) => span[STEP] === this.cursor);
    const facts = span ? [`${size(span[FLOOR])} in use`, `peak ${size(span[PEAK])}`] : [];
    if (span?.[RESERVED]) facts.push(`${size(span[RESERVED])} reserved`);
    for (const line of this.lines) {
      const point = line.points.findLast((point) => point[STEP] <= this.cursor);
      if (point) facts.push(`${line.name} ${size(point[1])}`);
    }
    const epoch = span?.[EPOCH] ? `, epoch ${number(span[EPOCH])}` : "";
    this.readout.textContent = `${this.unit} ${number(this.cursor)}${epoch}: ${facts.join(", ")}`;
  }

  // Moves the cursor by a fiftieth of the view, or to the next point, and keeps it in view.
  move(direction) {
    const { from, to } = this.view;
    const here = this.cursor ?? from;
    const next = direction > 0 ? this.stops.find((stop) => stop > here) : this.stops.findLast((stop) => stop < here);
    this.point(here + direction * Math.max((to - from) / 50, Math.abs((next ?? here) - here)));
    const beyond = this.cursor - clamp(this.cursor, from, to);
    if (beyond) this.view.show(from + beyond, to + beyond);
  }

  listen() {
    const { svg, view } = this;
    const keys = {
      ArrowLeft: () => this.move(-1),
      ArrowRight: () => this.move(1),
      "+": () => view.zoom(0.5, this.cursor),
      "=": () => view.zoom(0.5, this.cursor),
      "-": () => view.zoom(2, this.cursor),
      0: () => view.show(),
    };
    svg.addEventListener("keydown", (event) => {
      if (!Object.hasOwn(keys, event.key) || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      keys[event.key]();
    });
    let start;
    svg.addEventListener("pointerdown", (event) => {
      start = this.stepAt(event);
      svg.setPointerCapture(event.pointerId);
    });
    svg.addEventListener("pointermove", (event) => {
      const step = this.stepAt(event);
      this.point(step);
      if (start !== undefined) this.selection.setAttribute("d", `${this.upright(start)}H${this.x(step)}V${MARGIN.top}z`);
    });
    svg.addEventListener("pointerup", (event) => {
      const step = this.stepAt(event);
      if (Math.abs(this.x(step) - this.x(start)) > 4) view.show(Math.min(start, step), Math.max(start, step));
    });
    svg.addEventListener("lostpointercapture", () => {
      start = undefined;
      this.selection.removeAttribute("d");
    });
    svg.addEventListener("dblclick", () => view.show());
  }
}

const views = { step: new View(), event: new View() };
for (const figure of document.querySelectorAll("figure[data-chart]")) {
  const data = JSON.parse(figure.dataset.chart);
  new Chart(figure, data, views[data.unit]);
}
for (const view of Object.values(views)) {
  view.show();
  addEventListener("resize", () => view.show(view.from, view.to));
}

const theme = document.getElementById("theme");
theme.hidden = false;
theme.addEventListener("click", () => {
  const style = document.documentElement.style;
  const dark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = dark ? "light" : "dark";
});
