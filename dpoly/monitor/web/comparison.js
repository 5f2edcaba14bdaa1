// The report's sections that compare predictions with targets: the lift chart, actual against expected means
// in each column's bands, and the scores with and without product layers.
import { bandPlots, bandsOf, columnTitle, placeIn, thinRule } from "dpoly/bands.js";
import { axis, dots, figure, lines, stroke, tips } from "dpoly/chart.js";
import { el, figures, note } from "dpoly/dom.js";
import { count, number, percent, scoreName, scoreText } from "dpoly/format.js";
import { rank } from "dpoly/metrics.js";
import { outputPicker } from "dpoly/outputs.js";
import { table } from "dpoly/table.js";
import { amountName, comparedQuantity, rowsText, weightName } from "dpoly/terms.js";

function whichRows({ kind, rows, total }) {
  return [
    `Computed on ${rowsText(rows, total, kind)}`,
    kind === "training"
      ? ". The model was trained on them, so it will do worse on new rows. "
      : ", by the model that has the validation score. It was not trained on them. ",
  ];
}

const shiftRemark = (terms, { kind }) =>
  terms.quantiles.length > 0 &&
  kind === "validation" &&
  "Unless the fit had a time column, each quantile of the saved model was afterwards shifted to hold on validation rows as a whole. ";

const meanText = (terms, x) => (comparedQuantity(terms).percentages ? percent(x, 2) : number(x));

export function liftSection(terms, comparison, drawn) {
  const { lifts, actual, expected } = comparison;
  const share = `share of ${weightName(terms) ?? "rows"}`;
  const scores = [
    ["Gini coefficient", (k) => lifts[k].gini, (x) => x?.toFixed(3)],
    ["normalised Gini", (k) => lifts[k].normalised_gini, (x) => x?.toFixed(3)],
    ["actual", (k) => actual[k], (x) => meanText(terms, x)],
    ["expected", (k) => expected[k], (x) => meanText(terms, x)],
  ];
  const columns = [
    { name: "for", value: (output) => output.name, wraps: true },
    ...scores.map(([name, value, show]) => ({ name, value: ({ k }) => value(k), show: (x) => show(x) ?? "–" })),
  ];
  const curves = drawn
    .filter(({ k }) => lifts[k].lorenz)
    .map((output) => ({
      ...output,
      points: lifts[output.k].lorenz.map((y, i, all) => ({ x: i / (all.length - 1), y })),
    }));
  const unit = { domain: [0, 1], percentages: true };
  const outcome = terms.task === "regress" ? amountName({ ...terms, exposure: null }) : "cases";
  return el(
    "section",
    { "data-key": "lift" },
    el("h2", {}, "Lift and Gini coefficient"),
    note(
      whichRows(comparison),
      shiftRemark(terms, comparison),
      `The rows are put in order of their prediction, and cut into up to ten groups with an equal ${share}. `,
      terms.offset && "The predictions include the offset, so the lift is in part the offset's own. ",
      curves.length > 0
        ? "The Gini coefficient is twice the area between the Lorenz curve and the diagonal. The normalised one is its share of that of a perfect order."
        : "The normalised Gini is 0 for a random order, and 1 for a perfect one.",
    ),
    outputPicker(terms, drawn),
    terms.outputs.length > 1
      ? table(null, columns, drawn, (output) => output.name)
      : figures(scores.map(([name, value, show]) => [name, show(value(0))])),
    el(
      "div",
      { class: "charts" },
      drawn.length > 0 && liftChart(terms, lifts, drawn),
      curves.length > 0 &&
        lines("Lorenz curve", curves, {
          xLabel: `${share}, from the lowest prediction`,
          yLabel: `share of ${outcome}`,
          x: unit,
          y: unit,
          dots: false,
          diagonal: [0, 1],
        }),
    ),
  );
}

function liftChart(terms, lifts, drawn) {
  const name = weightName(terms);
  const series = drawn.map((output) => {
    const { rows, weight, actual, expected } = lifts[output.k];
    const text = (b) => `group ${b + 1}\n${count(rows[b])} rows${name ? `, ${name} ${number(weight[b])}` : ""}`;
    return {
      ...output,
      points: rows.map((_, b) => ({ place: b + 1, text: text(b), actual: actual[0][b], expected: expected[0][b] })),
    };
  });
  const groups = d3.max(series, (each) => each.points.length);
  return comparedFigure("Lift chart", series, "lift", () => {
    const value = comparedAxis(terms, series);
    return {
      marginTop: 24,
      marginLeft: 16 + 7 * value.length,
      marginBottom: 36,
      x: {
        domain: [0.5, groups + 0.5],
        ticks: d3.range(1, groups + 1),
        tickFormat: "d",
        label: "group, from the lowest prediction",
        labelAnchor: "center",
        labelArrow: false,
      },
      y: { ...value, labelArrow: false, grid: true },
      marks: comparedMarks(terms, series, value, "x", "y"),
    };
  });
}

export function bandSection(terms, comparison, curves, drawn) {
  const chart = (curve) => {
    const { actual, expected } = curve.checked;
    const bands = bandsOf(curve, curve.checked, terms);
    const series = drawn.map((output, i) => ({
      ...output,
      points: bands
        .filter((band) => band.rows > 0)
        .map((band) => ({
          ...band,
          place: placeIn(band, i, drawn.length),
          actual: actual[output.k][band.b],
          expected: expected[output.k][band.b],
        })),
    }));
    return comparedFigure(columnTitle(curve), series, "compared", (width) => {
      const value = { ...comparedAxis(terms, series), series: series.length };
      return bandPlots(
        curve,
        bands,
        terms,
        value,
        (along, across) => comparedMarks(terms, series, value, along, across),
        width,
      );
    });
  };
  return el(
    "section",
    { "data-key": "bands" },
    el("h2", {}, "Actual against expected"),
    note(
      whichRows(comparison),
      shiftRemark(terms, comparison),
      terms.link === "score" &&
        "This loss gives no probabilities, so the expected share is that of the predicted cases. ",
      "Each band's means hold the effects of all columns, and so differ from the column's own effect. ",
      `${thinRule(terms)} A hollow mark at the edge is a thin band's mean that lies beyond the axis.`,
    ),
    outputPicker(terms, drawn),
    drawn.length > 0 && el("div", { class: "charts" }, curves.map(chart)),
  );
}

function comparedFigure(title, series, kind, options) {
  const key = el("span", {}, "Dots are actual, and lines are expected.");
  const data = [[title].flat()[0], series.map((each) => each.k)];
  return figure(title, data, options, { kind, key, labels: series.filter((each) => each.label) });
}

// The value axis of a chart of actual against expected means. The actual mean of a band with little data (a
// thin band) may be extreme, so it does not widen the axis, unless most bands are thin.
function comparedAxis(terms, series) {
  const points = series.flatMap((each) => each.points);
  const areMostThin = d3.mean(points, (p) => Number(Boolean(p.thin))) > 0.5;
  const means = points.flatMap((p) => (p.thin && !areMostThin ? [p.expected] : [p.expected, p.actual]));
  const { name, percentages } = comparedQuantity(terms);
  return { ...axis(means.length ? means : [0], { percentages, zero: terms.link !== "identity" }), label: name };
}

function comparedMarks(terms, series, value, along, across) {
  const shown = (p) => Math.min(Math.max(p.actual, value.domain[0]), value.domain[1]);
  const ofSeries = ({ points, position }) => {
    const half = 0.4 / series.length;
    const ticks = points
      .filter((p) => p.isAlone)
      .flatMap((p) => [-half, half].map((by) => ({ ...p, place: p.place + by })));
    const line = { [along]: "place", [across]: "expected", ...stroke(position), className: "expected" };
    const actual = {
      [along]: "place",
      [across]: shown,
      className: "actual",
      ...(series.length === 1 && { colour: "var(--ink)" }),
    };
    return [
      Plot.line(
        points.filter((p) => !p.isAlone),
        line,
      ),
      Plot.line(ticks, { ...line, z: "b", strokeDasharray: null, strokeWidth: 2 }),
      dots(
        points.filter((p) => shown(p) === p.actual),
        position,
        actual,
      ),
      dots(
        points.filter((p) => shown(p) !== p.actual),
        position,
        { ...actual, fill: "var(--card)" },
      ),
    ];
  };
  const tip = (p) =>
    [
      p.label,
      p.text,
      `actual ${meanText(terms, p.actual)}, expected ${meanText(terms, p.expected)}`,
      terms.link !== "identity" && p.expected > 0 && `actual / expected ${(p.actual / p.expected).toFixed(2)}`,
    ]
      .filter(Boolean)
      .join("\n");
  const all = series.flatMap(({ points, label }) => points.map((p) => ({ ...p, label })));
  return [series.map(ofSeries), tips(all, tip, { [along]: "place", [across]: shown })];
}

export function layerSection(comparison) {
  const { depth, scores } = comparison.layers;
  const verdict = ({ name, alone, whole }) => {
    const gain = rank(name, alone) - rank(name, whole);
    const size = name === "accuracy" ? `${number(100 * Math.abs(gain), 2)} points` : number(Math.abs(gain), 2);
    return gain === 0 ? "none" : `${gain > 0 ? "better" : "worse"} by ${size}`;
  };
  const columns = [
    { name: "score", value: (score) => scoreName(score.name), wraps: true },
    { name: `depth-${depth} network alone`, value: (score) => scoreText(score.name, score.alone) },
    { name: "with product layers", value: (score) => scoreText(score.name, score.whole) },
    { name: "difference", value: verdict },
  ];
  return el(
    "section",
    { "data-key": "layers" },
    el("h2", {}, "What the product layers gain"),
    note(
      whichRows(comparison),
      "These rows also chose the layers' weight, which flatters the gain a little. ",
      depth === 2 && "The network alone is a sum of effects of one column and of two, which can be read in full. ",
      "To get such a model, train with --layers 0.",
    ),
    table(null, columns, scores, (score) => score.name),
  );
}
