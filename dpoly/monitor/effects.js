// Draws a model's curves and the heat maps of its strongest pairs, with the helpers of page.js.
"use strict";

const valueText = value => (value === null ? "(missing)" : typeof value === "number" && Number.isInteger(value) && Math.abs(value) < 1e5 ? String(value) : number(value, 3));
const shortText = (value, length) => (valueText(value).length > length ? `${valueText(value).slice(0, length - 1)}…` : valueText(value));

// The places of about `count` evenly spaced values. Every category and every gap is among them.
function labelledPlaces({ kind, values }, count) {
  const knots = values.length - (values.at(-1) === null);
  if (kind === "category" || knots <= count) return values.map((_, i) => i);
  const spaced = Array.from({ length: count }, (_, i) => Math.round((i * (knots - 1)) / (count - 1)));
  return knots < values.length ? [...spaced.slice(0, -1), knots] : spaced;
}

function curvePicture(curve, colour) {
  const { values, shares, series } = curve, gap = values.at(-1) === null, knots = values.length - gap;
  const y = axis(series.flatMap(s => s.effects), HEIGHT - BOTTOM, EDGE, { zero: true });
  const right = WIDTH - EDGE - (gap ? 76 : 22);
  const x = i => (i === knots ? WIDTH - EDGE - 20 : LEFT + 8 + ((right - LEFT - 8) * i) / Math.max(knots - 1, 1));
  const ticks = labelledPlaces({ ...curve, values: values.slice(0, knots) }, curve.kind === "date" ? 3 : knots <= 12 ? 12 : 6);
  const most = Math.max(...(shares ?? [1]));
  return el("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `Effect of ${curve.name}` },
    y.ticks.flatMap(t => [
      el("line", { x1: LEFT, x2: WIDTH - EDGE, y1: y.at(t), y2: y.at(t), stroke: t ? "var(--rule)" : "var(--soft)" }),
      el("text", { x: LEFT - 6, y: y.at(t) + 4, "text-anchor": "end" }, number(t, 3)),
    ]),
    (shares ?? []).map((share, i) =>
      el("line", { x1: x(i), x2: x(i), y1: HEIGHT - 16, y2: HEIGHT - 16 - (15 * share) / most, stroke: "var(--soft)", "stroke-width": Math.min(200 / knots, 8) })),
    [...ticks, ...(gap ? [knots] : [])].map(i => el("text", { x: x(i), y: HEIGHT - 3, "text-anchor": "middle" }, valueText(values[i]))),
    series.flatMap(({ effects }, k) => [
      el("polyline", { points: effects.slice(0, knots).map((e, i) => `${x(i)},${y.at(e)}`).join(" "), fill: "none", stroke: colour(k), "stroke-width": 1.6 }),
      gap && el("circle", { cx: x(knots), cy: y.at(effects[knots]), r: 3.5, fill: colour(k) }),
    ]));
}

function categoryPicture({ name, values, shares, series }, colour) {
  const [left, right, step] = [128, WIDTH - 58, Math.max(14, 4 * series.length + 4)], bottom = step * values.length + 4;
  const x = axis(series.flatMap(s => s.effects), left, right, { zero: true }), thickness = (step - 4) / series.length;
  return el("svg", { viewBox: `0 0 ${WIDTH} ${bottom + 18}`, role: "img", "aria-label": `Effect of ${name}` },
    x.ticks.flatMap(t => [
      el("line", { x1: x.at(t), x2: x.at(t), y1: 0, y2: bottom, stroke: t ? "var(--rule)" : "var(--soft)" }),
      el("text", { x: x.at(t), y: bottom + 13, "text-anchor": "middle" }, number(t, 3)),
    ]),
    values.flatMap((value, i) => [
      el("text", { x: left - 6, y: step * (i + 0.5) + 6, "text-anchor": "end" }, shortText(value, 19)),
      el("text", { x: WIDTH - 2, y: step * (i + 0.5) + 6, "text-anchor": "end" }, `${(100 * shares[i]).toFixed(1)}%`),
      ...series.map(({ effects }, k) => el("rect", {
        x: Math.min(x.at(0), x.at(effects[i])), y: step * i + 4 + thickness * k, width: Math.abs(x.at(effects[i]) - x.at(0)), height: thickness, fill: colour(k),
      })),
    ]));
}

function curveFigure(curve, several) {
  const colour = k => COLOURS[k % COLOURS.length];
  const part = curve.values.length < curve.levels ? `, ${curve.values.length} most frequent of ${curve.levels}` : "";
  const legend = several ? curve.series.map((s, k) => el("span", {}, el("b", { style: `color:${colour(k)}` }, "● "), s.label)) : [];
  return el("figure", { class: "curve" },
    el("h3", {}, curve.name, el("span", { class: "note" }, ` importance ${(100 * curve.importance).toFixed(1)}%${part}`)),
    (curve.kind === "category" ? categoryPicture : curvePicture)(curve, colour), el("div", { class: "legend" }, legend));
}

function heatMap({ first, second, effects, strength, output }) {
  const [left, top, bottom] = [112, 4, 210], width = (WIDTH - left - EDGE) / second.values.length, height = (bottom - top) / first.values.length;
  const largest = Math.max(...effects.flat().map(Math.abs)) || 1;
  const x = j => left + width * (j + 0.5), y = i => bottom - height * (i + 0.5);
  return el("figure", { class: "pair" },
    el("h3", {}, `${first.name} × ${second.name}`, el("span", { class: "note" }, ` typical size ${number(strength, 2)}${output === null ? "" : `, for ${output}`}`)),
    el("svg", { viewBox: `0 0 ${WIDTH} ${bottom + 78}`, role: "img", "aria-label": `Effect of ${first.name} with ${second.name}`, "shape-rendering": "crispEdges" },
      effects.flatMap((row, i) => row.map((effect, j) =>
        el("rect", { x: x(j) - width / 2, y: y(i) - height / 2, width, height, fill: COLOURS[effect > 0 ? 3 : 0], opacity: Math.abs(effect) / largest }))),
      labelledPlaces(first, 7).map(i => el("text", { x: left - 5, y: y(i) + 4, "text-anchor": "end" }, shortText(first.values[i], 15))),
      labelledPlaces(second, 8).map(j => el("text", { transform: `translate(${x(j) + 3},${bottom + 8}) rotate(-45)`, "text-anchor": "end" }, shortText(second.values[j], 12))),
      el("text", { transform: `translate(10,${bottom / 2}) rotate(-90)`, "text-anchor": "middle" }, shortText(first.name, 32)),
      el("text", { x: (left + WIDTH) / 2, y: bottom + 74, "text-anchor": "middle" }, shortText(second.name, 40))),
    el("div", { class: "legend" }, [[0, -largest], [3, largest]].map(([k, size]) => el("span", {}, el("b", { style: `color:${COLOURS[k]}` }, "■ "), number(size, 2)))));
}

function effectSections({ scale, inputs, several, curves, pairs }) {
  const part = curves.length < inputs ? ` These are the ${curves.length} most important of ${inputs}.` : "";
  const sections = [el("section", {}, el("h2", {}, "Effect of each column"),
    el("p", { class: "note" }, `What a value adds to ${scale}, against the average row. Numbers are spaced by their knots, which follow the data. Grey bars and percentages are shares of the training rows.${part}`),
    el("div", { class: "charts" }, curves.map(curve => curveFigure(curve, several))))];
  if (pairs.length) {
    sections.push(el("section", {}, el("h2", {}, "Strongest pairs"),
      el("p", { class: "note" }, "What two columns add together, beyond their own effects. A combination that never occurs has a colour too, which means little."),
      el("div", { class: "charts" }, pairs.map(heatMap))));
  }
  return sections;
}
