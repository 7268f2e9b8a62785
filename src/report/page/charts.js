// Elements, numbers and charts; nothing here knows of runs. A string only ever becomes a text node, never markup.
"use strict";

function fill(node, { colour, style, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node[name] = value;
    else node.setAttribute(name, value);
  }
  if (colour) node.style.setProperty("--colour", `var(--${colour})`);
  Object.assign(node.style, style);
  node.append(...children.flat(Infinity).filter((child) => child || child === ""));
  return node;
}
const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
const swatch = (colour) => html("span", { class: "swatch", colour });

const finite = Number.isFinite;
const least = (values) => values.reduce((a, b) => Math.min(a, b), Infinity);
const most = (values) => values.reduce((a, b) => Math.max(a, b), -Infinity);
const sum = (values) => values.reduce((a, b) => a + b, 0);
const whole = (value) => Math.round(value).toLocaleString("en-US");
const counted = (count, noun) => `${whole(count)} ${noun}${count === 1 ? "" : "s"}`;
const percent = (share) => `${(100 * share).toFixed(1)}%`;

function number(value, digits = 4) {
  if (!finite(value)) return "not finite";
  const size = Math.abs(value);
  if (size !== 0 && (size < 1e-3 || size >= 1e9)) return Number(value.toPrecision(digits)).toExponential();
  return size >= 1e3 ? whole(value) : String(Number(value.toPrecision(digits)));
}

function inUnits(value, base, units) {
  const power = Math.min(Math.max(Math.floor(Math.log(value) / Math.log(base)), 0), units.length - 1);
  return `${Number((value / base ** power).toPrecision(4))}${units[power]}`;
}
const bytes = (value) => inUnits(value, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
const brief = (value) => inUnits(value, 1000, ["", "k", "M", "B", "T"]);

function duration(seconds) {
  if (seconds < 1) return `${number(1000 * seconds, 3)} ms`;
  if (seconds < 120) return `${number(seconds, 3)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 120 ? `${minutes} min` : `${whole(Math.floor(minutes / 60))} h ${minutes % 60} min`;
}

// Round numbers from `low` to `high`, at most about `count` of them.
function roundTicks(low, high, count, leastStep = 0) {
  const rough = Math.max(high / count - low / count, leastStep);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * ([1, 2, 5].find((multiple) => multiple * power >= rough) ?? 10);
  const first = Math.ceil(low / step - 1e-9);
  const length = Math.min(Math.floor(high / step + 1e-9) - first + 1, 30);
  return Array.from({ length }, (_, index) => (first + index) * step);
}

// Places values between the pixels `from` and `to`.
function scale(low, high, from, to, { log = false, count = 5, leastStep = 0, margin = 0 } = {}) {
  const warp = log ? Math.log10 : (value) => value;
  let [start, end] = [warp(low), warp(high)];
  const pad = end - start > 1e-6 * Math.abs(end) ? margin * (end - start) : Math.abs(end) / 10 || 1;
  [start, end] = [!log && start >= 0 ? Math.max(start - pad, 0) : start - pad, end + pad];
  let ticks;
  if (!log) {
    ticks = roundTicks(start, end, count, leastStep);
  } else if (end - start < 1) {
    ticks = roundTicks(10 ** start, 10 ** end, count);
  } else {
    const multiples = end - start < 2.5 ? [1, 2, 5] : [1];
    ticks = roundTicks(Math.floor(start), end, count + 1, 1)
      .flatMap((power) => multiples.map((multiple) => multiple * 10 ** power))
      .filter((tick) => warp(tick) >= start && warp(tick) <= end);
  }
  const place = (value) => Number((from + ((to - from) * (warp(value) - start)) / (end - start)).toFixed(1));
  return { place, ticks, from, to };
}

function axes(x, y, xName, xLabel) {
  const small = most(y.ticks.map(Math.abs)) < 0.01;
  const yLabel = (tick) => (small && tick ? Number(tick.toPrecision(4)).toExponential() : tick >= 1e4 && tick < 1e15 ? brief(tick) : number(tick, 5));
  return [
    y.ticks.map((tick) => [
      svg("line", { class: "rule", x1: x.from, x2: x.to, y1: y.place(tick), y2: y.place(tick) }),
      svg("text", { x: x.from - 8, y: y.place(tick) + 4, "text-anchor": "end" }, yLabel(tick)),
    ]),
    svg("line", { class: "rule", x1: x.from, x2: x.to, y1: y.from, y2: y.from }),
    x.ticks.map((tick) => svg("text", { x: x.place(tick), y: y.from + 17, "text-anchor": "middle" }, xLabel(tick))),
    svg("text", { x: x.to, y: y.from + 33, "text-anchor": "end" }, xName),
  ];
}
const countLabel = (tick) => (tick >= 1e4 ? brief(tick) : number(tick));
const kMargin = { left: 50, right: 10, top: 20, bottom: 36 };

// Calls paint(width) now and whenever the width changes. The result's redraw() calls it again.
function chart(height, paint) {
  const box = html("div", { class: "chart", style: { height: `${height}px` } });
  box.redraw = () => box.clientWidth && box.replaceChildren(...paint(box.clientWidth));
  new ResizeObserver(box.redraw).observe(box);
  return box;
}

// An average whose weights fall by `keep` with each point, on both sides, so that it does not lag behind the curve.
function smoothed(points, keep) {
  const sweep = (ordered) => {
    let [total, weight] = [0, 0];
    return ordered.map(({ value }) => {
      if (finite(value)) [total, weight] = [keep * total + value, keep * weight + 1];
      return { total, weight };
    });
  };
  const [before, after] = [sweep(points), sweep([...points].reverse()).reverse()];
  return points.map(({ value }, i) => (before[i].total + after[i].total - value) / (before[i].weight + after[i].weight - 1));
}

function pointText(point) {
  if (point.first === point.last) return [html("b", {}, number(point.value)), ` at step ${whole(point.last)}`];
  return [
    point.gaps > 0 && html("b", { class: "alarm" }, `${whole(point.gaps)} not finite `),
    point.finite > 0 && [html("b", {}, number(point.value)), ` mean, ${number(point.low)} to ${number(point.high)},`],
    ` in steps ${whole(point.first)} to ${whole(point.last)}`,
  ];
}

// A series is {name, colour, points, dashed}, and a point {x, value, low, high, first, last, finite, gaps}, where `gaps` counts
// values that were not finite. The line breaks at such a point, and a cross above the chart marks it.
function drawLines(width, height, series, { title, xName, xEnd, log, keep, named }) {
  series = series.filter(({ points }) => points.length > 0);
  const values = series.flatMap(({ points }) => points.flatMap((point) => [point.low, point.high])).filter(finite);
  log &&= least(values) > 0;
  const x = scale(0, xEnd, kMargin.left, width - kMargin.right, { count: width / 75, leastStep: xName === "step" ? 1 : 0 });
  const y = scale(least(values), most(values), height - kMargin.bottom, kMargin.top, { log, count: height / 30, margin: 0.04 });
  const picture = svg("svg", { width, height, role: "img", "aria-label": title }, axes(x, y, xName, countLabel));
  if (!values.length) picture.append(svg("text", { x: width / 2, y: height / 2, "text-anchor": "middle" }, "No finite value"));

  for (const { colour, points, dashed } of series) {
    const path = (heights, kind) => {
      const moves = points.map((point, index) => {
        if (point.gaps > 0) return "";
        const at = `${x.place(point.x)},${y.place(heights[index])}`;
        return index === 0 || points[index - 1].gaps > 0 ? `M${at}h0` : `L${at}`;
      });
      return svg("path", { class: kind, colour, d: moves.join(""), "stroke-dasharray": dashed ? "6 6" : "none" });
    };
    const merged = points.filter((point) => point.finite > 0 && point.first < point.last);
    const ranges = merged.map((point) => `M${x.place(point.x)},${y.place(point.low)}V${y.place(point.high)}`);
    const span = merged.length && x.place(points.at(-1).x) - x.place(points[0].x);
    const raw = points.map((point) => point.value);
    const few = points.length <= 30;
    const crosses = points.filter((point) => point.gaps > 0).map((point) => `M${x.place(point.x) - 3},5l6,6m0,-6l-6,6`);
    fill(picture, {}, [
      svg("path", { class: "band", colour, d: ranges.join(""), "stroke-width": Math.max(span / points.length, 1) }),
      keep > 0 && !few && !dashed ? [path(raw, "line raw"), path(smoothed(points, keep), "line")] : path(raw, "line"),
      few && points.filter((point) => !point.gaps).map((point) => svg("circle", { class: "dot", colour, r: 3.5, cx: x.place(point.x), cy: y.place(point.value) })),
      svg("path", { class: "gap", colour: named ? colour : "alarm", d: crosses.join("") }),
    ]);
  }

  const cursor = svg("g");
  const tip = html("div", { class: "tip" });
  picture.append(cursor);
  picture.onpointerleave = () => [cursor, tip].forEach((node) => node.replaceChildren());
  picture.onpointermove = picture.onpointerdown = (event) => {
    const at = Math.min(Math.max(event.clientX - picture.getBoundingClientRect().left, x.from), x.to);
    const distance = (point) => Math.abs(x.place(point.x) - at);
    picture.onpointerleave();
    cursor.append(svg("line", { class: "cursor", x1: at, x2: at, y1: y.to, y2: y.from }));
    for (const { name, colour, points } of series) {
      const point = points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
      if (point.finite) cursor.append(svg("circle", { class: "dot", colour, r: 4.5, cx: x.place(point.x), cy: y.place(point.value) }));
      tip.append(html("p", {}, named && [swatch(colour), `${name}: `], pointText(point)));
    }
    Object.assign(tip.style, at < width / 2 ? { left: `${at + 14}px`, right: "" } : { left: "", right: `${width - at + 14}px` });
  };
  return [picture, tip];
}

// A series is {name, colour, shares, counts}, with an entry for each bin of `binWidth`.
function drawHistogram(width, height, series, { title, xName, binWidth }) {
  const bins = most(series.map(({ shares }) => shares.length));
  const x = scale(0, bins * binWidth, kMargin.left, width - kMargin.right, { count: width / 75, leastStep: 1 });
  const y = scale(0, 100 * most(series.flatMap(({ shares }) => shares)), height - kMargin.bottom, kMargin.top, { count: 4, margin: 0.04 });
  const room = (x.to - x.from) / bins;
  const columnWidth = (room * 0.84) / series.length;
  const columns = series.map(({ name, colour, shares, counts }, order) =>
    shares.map((share, bin) => {
      const tall = Math.max(y.from - y.place(100 * share), 1.5); // A single long row must show.
      const left = x.from + room * (bin + 0.08) + order * columnWidth;
      const text = `${name}: ${counted(counts[bin], "row")} of ${whole(bin * binWidth + 1)} to ${whole((bin + 1) * binWidth)} tokens`;
      return share > 0 && svg("rect", { class: "column", colour, x: left, y: y.from - tall, width: columnWidth, height: tall, rx: 1 }, svg("title", {}, text));
    }),
  );
  const yName = svg("text", { x: x.from, y: 10 }, "% of rows");
  return [svg("svg", { width, height, role: "img", "aria-label": title }, axes(x, y, xName, countLabel), yName, columns)];
}

// One row of a .bars grid. A part is {size, colour, text}; `full` is the size of the whole track.
function bar(label, parts, full, figure) {
  const pieces = parts.map(({ size, colour, text = "" }) => html("span", { colour, title: text, style: { width: `${(100 * size) / full}%` } }));
  return [html("span", { class: "soft" }, label), html("div", { class: "track" }, pieces), html("span", { class: "figure" }, figure)];
}
