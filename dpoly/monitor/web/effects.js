// A model's curves, and the heat maps of its strongest pairs.
import { axis, colour, figure, tips } from "dpoly/chart.js";
import { el, note } from "dpoly/dom.js";
import { number, percent, shortened } from "dpoly/format.js";

export function effectSections({ scale, inputs, several, curves, pairs, left_out }) {
  const part = curves.length < inputs ? ` These are the ${curves.length} most important of ${inputs}.` : "";
  return [
    el(
      "section",
      { "data-key": "curves" },
      el("h2", {}, "Effect of each column"),
      note(
        `What a value adds to ${scale}, against the average row. Numbers are spaced by their knots, which follow the data. Grey bars and percentages are shares of the training rows.${part}`,
      ),
      note(
        `All columns' effects${pairs.length ? " and the pairs below" : ""} leave out ${percent(left_out)} of the variance of ${scale}. That part comes from other columns that act together.`,
      ),
      el(
        "div",
        { class: "charts" },
        curves.map((curve) => curveFigure(curve, several)),
      ),
    ),
    pairs.length > 0 &&
      el(
        "section",
        { "data-key": "pairs" },
        el("h2", {}, "Strongest pairs"),
        note(
          "What two columns add together, beyond their own effects. A combination that never occurs has a colour too, which means little.",
        ),
        el("div", { class: "charts" }, pairs.map(heatMap)),
      ),
  ];
}

// The places of about `count` evenly spaced values, and their texts, with digits enough to differ. Every category
// and every gap is among them.
function labels({ kind, values }, count) {
  const knots = values.length - (values.at(-1) === null);
  const spaced = d3.range(count).map((i) => Math.round((i * (knots - 1)) / (count - 1)));
  const ticks =
    kind === "category" || knots <= count
      ? d3.range(values.length)
      : knots < values.length
        ? [...spaced.slice(0, -1), knots]
        : spaced;
  const text = (i, digits) =>
    values[i] === null ? "(missing)" : typeof values[i] === "number" ? number(values[i], digits) : String(values[i]);
  const digits = d3.range(3, 16).find((n) => new Set(ticks.map((i) => text(i, n))).size === ticks.length) ?? 3;
  return { ticks, text: (i) => text(i, digits) };
}

function curveFigure(curve, several) {
  const part = curve.values.length < curve.levels ? `, ${curve.values.length} most frequent of ${curve.levels}` : "";
  const title = [curve.name, el("span", { class: "note" }, ` ${percent(curve.importance)} of all effects${part}`)];
  const points = curve.series.flatMap(({ label, effects }, k) =>
    effects.map((effect, i) => ({ i, k, effect, label: several ? `${label}: ` : "" })),
  );
  const options = (width) => ({
    color: { type: "identity" },
    ...(curve.kind === "category" ? categoryOptions : curveOptions)(curve, points, width),
  });
  return figure(title, curve.name, options, { kind: "curve", labels: several ? curve.series.map((s) => s.label) : [] });
}

function curveOptions(curve, effects, width) {
  const knots = curve.values.length - (curve.values.at(-1) === null);
  const { ticks, text } = labels(curve, Math.max(Math.floor(width / (curve.kind === "date" ? 110 : 64)), 2));
  const place = (i) => (i < knots ? i : 1.2 * Math.max(knots - 1, 1));
  const points = effects.map((p) => ({ ...p, x: place(p.i), y: p.effect }));
  const y = axis(
    points.map((p) => p.y),
    { zero: true },
  );
  const [low, high] = y.domain;
  const shares = (curve.shares ?? []).map((share, i) => ({
    x: place(i),
    top: low + (0.12 * (high - low) * share) / d3.max(curve.shares),
  }));
  return {
    marginLeft: 16 + 7 * y.length,
    marginRight: 28,
    x: { ticks: ticks.map(place), tickFormat: (_, n) => text(ticks[n]), label: null, inset: 6 },
    y: { ...y, label: null, grid: true },
    marks: [
      Plot.ruleX(shares, { x: "x", y1: low, y2: "top", strokeOpacity: 0.5, strokeWidth: Math.min(200 / knots, 8) }),
      Plot.ruleY([0]),
      Plot.line(
        points.filter((p) => p.i < knots),
        { x: "x", y: "y", z: "k", stroke: (p) => colour(p.k) },
      ),
      Plot.dot(
        points.filter((p) => p.i === knots),
        { x: "x", y: "y", fill: (p) => colour(p.k) },
      ),
      tips(points, (p) => `${text(p.i)}\n${p.label}${number(p.effect, 3)}`),
    ],
  };
}

function categoryOptions(curve, points) {
  const { ticks, text } = labels(curve, 2);
  const row = (i) => i + 0.5;
  const edge = (p, side) => p.i + 0.15 + (0.7 * (p.k + side)) / curve.series.length;
  return {
    height: Math.max(18, 4 * curve.series.length + 6) * ticks.length + 40,
    marginLeft:
      12 +
      6.5 *
        Math.min(
          d3.max(ticks, (i) => text(i).length),
          19,
        ),
    marginRight: 48,
    x: {
      ...axis(
        points.map((p) => p.effect),
        { zero: true },
      ),
      label: null,
      grid: true,
    },
    y: { domain: [ticks.length, 0], label: null },
    marks: [
      Plot.axisY(ticks.map(row), { tickFormat: (_, i) => shortened(text(i), 19), tickSize: 0 }),
      Plot.text(curve.shares ?? [], {
        y: (_, i) => row(i),
        text: (share) => percent(share),
        frameAnchor: "right",
        dx: 46,
      }),
      Plot.rect(points, {
        x1: 0,
        x2: "effect",
        y1: (p) => edge(p, 0),
        y2: (p) => edge(p, 1),
        fill: (p) => colour(p.k),
        title: (p) => `${text(p.i)}\n${p.label}${number(p.effect, 3)}`,
      }),
      Plot.ruleX([0]),
    ],
  };
}

function heatMap({ first, second, effects, strength, output }) {
  const [rows, columns] = [labels(first, 7), labels(second, 8)];
  const cells = effects.flatMap((row, y) => row.map((effect, x) => ({ x, y, effect })));
  const largest = d3.max(cells, (cell) => Math.abs(cell.effect)) || 1;
  const side = ({ name }, { ticks, text }, length) => ({
    label: shortened(name, 36),
    ticks,
    tickFormat: (i) => shortened(text(i), length),
    tickSize: 2,
    padding: 0,
  });
  const title = [
    `${first.name} × ${second.name}`,
    el("span", { class: "note" }, ` typical size ${number(strength, 2)}${output === null ? "" : `, for ${output}`}`),
  ];
  const options = () => ({
    height: 300,
    marginLeft:
      30 +
      6.5 *
        Math.min(
          d3.max(rows.ticks, (i) => rows.text(i).length),
          15,
        ),
    marginBottom: 84,
    x: { ...side(second, columns, 12), tickRotate: -45 },
    y: { ...side(first, rows, 15), reverse: true },
    color: { type: "identity" },
    marks: [
      Plot.cell(cells, {
        x: "x",
        y: "y",
        fill: (cell) => colour(Number(cell.effect > 0)),
        fillOpacity: (cell) => Math.abs(cell.effect) / largest,
        shapeRendering: "crispEdges",
      }),
      tips(cells, (cell) => `${rows.text(cell.y)} with ${columns.text(cell.x)}\n${number(cell.effect, 3)}`),
    ],
  });
  return figure(title, title[0], options, { kind: "pair", labels: [number(-largest, 2), `+${number(largest, 2)}`] });
}
