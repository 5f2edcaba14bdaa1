// Draws runs. Every text goes in through text nodes, so that names and labels are never markup.
"use strict";

const COLOURS = ["#2f6fdb", "#e07b1a", "#2c9a5f", "#c43d5b", "#8659c9", "#159aa8", "#9a7b1d", "#7a8594"];
const [WIDTH, HEIGHT, LEFT, BOTTOM, EDGE] = [380, 190, 54, 34, 10];
const SVG_TAGS = new Set(["svg", "line", "text", "polyline", "circle", "rect"]);

function el(tag, attributes = {}, ...children) {
  const node = SVG_TAGS.has(tag) ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter(child => child !== null && child !== false));
  return node;
}

function number(x, digits = 4) {
  if (typeof x !== "number") return x === null || x === undefined ? "–" : String(x);
  const size = Math.abs(x);
  if (size >= 1e4) return new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: digits }).format(x);
  return size > 0 && size < 1e-3 ? x.toExponential(Math.max(digits - 3, 0)) : String(Number(x.toPrecision(digits)));
}

// A map from values to pixels, with round ticks.
function axis(values, from, to, { log = false, zero = false } = {}) {
  const f = log ? Math.log10 : x => x;
  let low = Math.min(...values.map(f), ...(zero ? [0] : [])), high = Math.max(...values.map(f));
  if (high - low < 1e-12) [low, high] = [zero ? 0 : low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)];
  const power = 10 ** Math.floor(Math.log10((high - low) / 4));
  const step = Math.max([1, 2, 5, 10].map(m => m * power).find(s => (high - low) / s <= 5), log ? 1 : 0);
  [low, high] = [Math.floor(low / step) * step, Math.ceil(high / step) * step];
  const ticks = Array.from({ length: Math.round((high - low) / step) + 1 }, (_, i) => low + i * step);
  return { at: x => from + ((f(x) - low) / (high - low)) * (to - from), ticks: ticks.map(t => (log ? 10 ** t : Math.abs(t) < step / 2 ? 0 : t)) };
}

function chart(title, series, { xLabel = "seconds", xZero = true, dots = true, line = true, empty = "None yet.", ...yOptions } = {}) {
  series = series
    .map((s, i) => ({ ...s, colour: COLOURS[i % COLOURS.length], points: s.points.filter(p => p[1] !== null && (!yOptions.log || p[1] > 0)) }))
    .filter(s => s.points.length);
  if (!series.length) return el("figure", {}, el("h3", {}, title), el("p", { class: "note" }, empty));
  const all = series.flatMap(s => s.points);
  const x = axis(all.map(p => p[0]), LEFT, WIDTH - EDGE - 6, { zero: xZero });
  const y = axis(all.map(p => p[1]), HEIGHT - BOTTOM, EDGE, yOptions);
  const picture = el("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    y.ticks.flatMap(t => [
      el("line", { x1: LEFT, x2: WIDTH - EDGE, y1: y.at(t), y2: y.at(t), stroke: "var(--rule)" }),
      el("text", { x: LEFT - 6, y: y.at(t) + 4, "text-anchor": "end" }, number(t, 3)),
    ]),
    x.ticks.map(t => el("text", { x: x.at(t), y: HEIGHT - BOTTOM + 15, "text-anchor": "middle" }, number(t, 3))),
    el("text", { x: (LEFT + WIDTH) / 2, y: HEIGHT - 3, "text-anchor": "middle" }, xLabel),
    series.flatMap(({ points, colour }) => [
      line && el("polyline", { points: points.map(p => `${x.at(p[0])},${y.at(p[1])}`).join(" "), fill: "none", stroke: colour, "stroke-width": 1.8 }),
      ...(dots ? points.map(p => el("circle", { cx: x.at(p[0]), cy: y.at(p[1]), r: line ? 2.4 : 1.6, fill: colour, opacity: line ? 1 : 0.5 })) : []),
    ]));
  const legend = series.filter(s => s.label).map(s => el("span", { style: `color:${s.colour}` }, `● ${s.label}`));
  return el("figure", {}, el("h3", {}, title), picture, el("div", { class: "legend" }, legend));
}

function phaseBars(phases) {
  const longest = Math.max(...Object.values(phases), 1e-9);
  const bars = Object.entries(phases).flatMap(([name, seconds], i) => {
    const top = 14 + 38 * i, length = (220 * seconds) / longest;
    return [
      el("text", { x: 84, y: top + 16, "text-anchor": "end" }, name),
      el("rect", { x: 92, y: top, width: length + 1, height: 24, rx: 2, fill: COLOURS[0] }),
      el("text", { x: 99 + length, y: top + 16 }, `${number(seconds, 3)} s`),
    ];
  });
  return el("figure", {}, el("h3", {}, "Time per phase"), el("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}` }, bars));
}

function figures(entries, attributes = {}) {
  return el("dl", attributes, entries.map(([name, value]) => el("div", {}, el("dt", {}, name), el("dd", {}, number(value)))));
}

function confusion({ classes, confusion, all_classes }) {
  const rows = confusion.map((row, i) => {
    const total = row.reduce((a, b) => a + b) || 1;
    const cells = row.map(w => el("td", { style: `background:rgba(47,111,219,${0.55 * Math.sqrt(w / total)})` }, number(w, 5)));
    return el("tr", {}, el("th", {}, classes[i]), cells);
  });
  const part = classes.length < all_classes ? `, the ${classes.length} largest of ${all_classes} classes` : "";
  return el("figure", { style: classes.length > 8 ? "grid-column: span 2" : "" },
    el("h3", {}, `Confusion matrix: true class by row${part}`),
    el("table", {}, el("tr", {}, el("th"), classes.map(c => el("th", {}, c))), rows));
}

function validation(found) {
  const charts = found.residuals
    ? [chart("Residuals", [{ points: found.residuals }], { xLabel: "prediction", xZero: false, line: false })]
    : [chart("ROC: true positive rate", found.roc, { xLabel: "false positive rate", dots: false }), found.confusion ? confusion(found) : null];
  return el("section", {}, el("h2", {}, "Validation"), el("p", { class: "note" }, found.method),
    figures(Object.entries(found.scores)), el("div", { class: "charts" }, charts));
}

function runSection(run, settingsOpen) {
  const curve = (key, label, keep = () => true) => ({ label, points: run.records.filter(keep).map(r => [r.seconds, r[key]]) });
  const latest = key => run.records.findLast(r => r[key] !== null)?.[key];
  const eigenvalue = run.records.findLast(r => r.leading_eigenvalue !== null && r.alpha === latest("alpha"))?.leading_eigenvalue;
  const searching = r => r.phase === "search";
  const settings = Object.entries(run.settings ?? {}).filter(([, value]) => value !== null);
  return el("section", { "data-run": run.id ?? "" },
    el("div", { class: "title" }, el("h2", {}, run.name), el("span", { class: `status ${run.status.split(/\W/)[0]}` }, run.status)),
    figures([
      ["neurons", latest("neurons")], ["objective", latest("objective")], ["alpha", latest("alpha")],
      ["leading eigenvalue", eigenvalue], ["duality gap", latest("gap") ?? "not computed"],
      ["rows in use", latest("rows")], ["rows per second", latest("rows_per_second")], ["rounds", latest("rounds")], ["seconds", latest("seconds")],
    ]),
    el("div", { class: "charts" },
      chart("Objective", [curve("objective", "choosing alpha", searching), curve("objective", "fitting", r => !searching(r))]),
      chart("Validation", [curve("validation_loss", "loss"), curve("validation_error", "error rate")],
        { zero: true, empty: "None yet. It comes with alpha auto, a validation set or early stopping." }),
      chart("Leading eigenvalue against alpha", [curve("leading_eigenvalue", "eigenvalue"), curve("alpha", "alpha")], { log: true }),
      chart("Neurons", [curve("neurons")], { zero: true }),
      chart("Rows per second", [curve("rows_per_second", undefined, r => r.rows_per_second > 0)], { zero: true }),
      phaseBars(run.phase_seconds)),
    el("details", settingsOpen ? { open: "" } : {}, el("summary", {}, "Settings"), figures(settings, { class: "settings" })));
}

const main = document.querySelector("main");
const drawn = new Map(); // by run: its JSON and its section, so that a finished run is left alone

function show(runs) {
  const sections = runs.map(run => {
    const json = JSON.stringify(run), before = drawn.get(run.id);
    if (before?.json !== json) drawn.set(run.id, { json, section: runSection(run, before?.section.querySelector("details").open) });
    return drawn.get(run.id).section;
  });
  for (const id of drawn.keys()) if (!runs.some(run => run.id === id)) drawn.delete(id);
  if (!runs.length) main.replaceChildren(el("p", { class: "note" }, "No run has used this cluster yet."));
  else if (sections.length !== main.children.length || sections.some((s, i) => s !== main.children[i])) main.replaceChildren(...sections);
}

async function poll() {
  const connection = document.getElementById("connection");
  try {
    show((await (await fetch("dpoly/runs.json")).json()).runs);
    connection.textContent = "";
  } catch {
    connection.textContent = "The scheduler does not answer. These are its last figures.";
  }
  setTimeout(poll, 700);
}

const finished = JSON.parse(document.getElementById("run").textContent);
if (finished) {
  document.title = `dpoly: ${finished.name}`;
  const missing = el("section", { class: "note" }, "There are no validation scores, because the rows could not be split, or time ran out.");
  main.append(runSection(finished, true), finished.validation ? validation(finished.validation) : missing);
  if (finished.effects) main.append(...effectSections(finished.effects));
} else {
  document.querySelector("nav").hidden = false;
  poll();
}
