// The report's charts of each column's effect on the prediction, with standard errors and row counts.
import { bandPlots, bandsOf, columnTitle, placeIn, thinRule } from "dpoly/bands.js";
import { axis, dots, factorAxis, figure, stroke, tips } from "dpoly/chart.js";
import { folded } from "dpoly/choices.js";
import { el, note } from "dpoly/dom.js";
import { count, number, percent } from "dpoly/format.js";
import { outputPicker } from "dpoly/outputs.js";
import { styleAt } from "dpoly/palette.js";
import { table } from "dpoly/table.js";
import { effectName, effectText, hasFactors, rowsText, weightName } from "dpoly/terms.js";

export function effectSection(terms, effects, drawn) {
  const { curves, inputs, rows, total } = effects;
  const several = terms.outputs.length > 1;
  const areExact = curves.map((curve) => curve.is_exact);
  const sizes = `The rows${weightName(terms) ? ` and the ${weightName(terms)}` : ""} of each band`;
  const counted =
    rows < total
      ? `are estimated from ${rowsText(rows, total, "training")}${areExact.includes(true) ? ", except for categories and steps, which count them all" : ""}`
      : `are counted on ${rowsText(rows, total, "training")}`;
  return el(
    "section",
    { "data-key": "curves" },
    el("h2", {}, "Effect of each column"),
    note(
      `The ${effectName(terms)} at each value, against the average row. The most important column comes first`,
      curves.length < inputs ? `, and these are ${curves.length} of ${count(inputs)}. ` : ". ",
      `An axis gives each band the same width, whatever its range. ${sizes} ${counted}. ${thinRule(terms)}`,
    ),
    note(
      several && "Tick only one to see its uncertainty. ",
      "The pale ribbon or bar reaches two standard errors of the band's mean to either side, or is cut off at the chart's edge. It shows how closely a band's own rows fix its level. ",
      "It is no confidence interval of the curve: it ignores the smoothing between bands, and the doubt over which of two related columns has the effect.",
    ),
    outputPicker(terms, drawn),
    drawn.length > 0 &&
      el(
        "div",
        { class: "charts" },
        curves.map((curve) => curveFigure(curve, terms, drawn)),
      ),
    drawn.length > 0 && folded("effects", "The effects as numbers", false, () => effectTable(curves, terms, drawn)),
  );
}

// The effects as a table, with one row for each band of each column. It gives the effect at the band's
// middle.
function effectTable(curves, terms, drawn) {
  const rows = curves.flatMap((curve) => bandsOf(curve, curve, terms).map((band) => ({ curve, band })));
  const ofOutput = (output) => {
    const piece = ({ curve, band }) => pieceOf(curve, band, output, band.b + 0.5);
    const effect = (row) => piece(row).points.find((point) => point.place === row.band.b + 0.5).effect;
    const range = (reach, row) =>
      Number.isFinite(reach) ? [-reach, reach].map((by) => effectText(terms, effect(row) + by)).join(" to ") : "–";
    return [
      { name: output.label ?? effectName(terms), value: effect, show: (x) => effectText(terms, x) },
      ...(drawn.length > 1 ? [] : [{ name: "two standard errors", value: (row) => piece(row).reach, show: range }]),
    ];
  };
  const columns = [
    { name: "column", value: ({ curve }) => curve.name, wraps: true },
    { name: "band", value: ({ band }) => band.label + (band.thin ? " (thin)" : ""), wraps: true },
    ...drawn.flatMap(ofOutput),
    { name: "rows", value: ({ band }) => band.rows, show: (x) => count(x) },
    weightName(terms) && { name: weightName(terms), value: ({ band }) => band.weight, show: (x) => number(x) },
  ];
  return table(null, columns.filter(Boolean), rows);
}

function curveFigure(curve, terms, drawn) {
  const title = columnTitle(curve, `${percent(curve.importance)} of all effects`);
  const options = (width) => {
    const bands = bandsOf(curve, curve, terms);
    const series = drawn.map((output, i) => ({
      ...output,
      pieces: bands.map((band) => pieceOf(curve, band, output, placeIn(band, i, drawn.length))),
    }));
    const value = { ...valueAxis(series, terms), label: effectName(terms), series: series.length };
    return bandPlots(
      curve,
      bands,
      terms,
      value,
      (along, across) => marks(curve, series, terms, value, along, across),
      width,
    );
  };
  return figure(title, [curve.name, drawn], options, { kind: "curve", labels: drawn.filter((output) => output.label) });
}

// The part of output k's effect curve that lies within one band: its `points`, and `reach`, which is two
// standard errors (infinite if the error is unknown).
function pieceOf(curve, band, { k }, middle) {
  const { b, isAlone } = band;
  const [effects, error] = [curve.effects[k], curve.errors[k][b]];
  const piece = { band, reach: error === null ? Infinity : 2 * error, isAlone };
  const isGap = curve.has_gap && b === curve.rows.length - 1;
  if (isAlone) return { ...piece, points: [{ place: middle, effect: effects.at(isGap ? -1 : b) }] };
  if (curve.kind === "band")
    return { ...piece, points: [b, b + 0.5, b + 1].map((place) => ({ place, effect: effects[b] })) };
  const places = curve.places.slice(0, curve.values.length);
  const at = places.length > 1 ? d3.scaleLinear(places, effects).clamp(true) : () => effects[0];
  const within = d3.sort(new Set([b, b + 0.5, b + 1, ...places.filter((place) => place > b && place < b + 1)]));
  return { ...piece, points: within.map((place) => ({ place, effect: at(place) })) };
}

// The value axis of an effect chart. It covers every effect, and the uncertainty of typical bands. The much
// wider uncertainty of a band with little data runs off the axis.
function valueAxis(series, terms) {
  const pieces = series.flatMap((each) => each.pieces);
  const reaches = pieces.map((piece) => piece.reach).filter(Number.isFinite);
  const most = series.length > 1 ? 0 : Math.min(2 * (d3.median(reaches) ?? 0), hasFactors(terms) ? 2 : Infinity);
  const ends = pieces.flatMap(({ points, reach }) =>
    points.flatMap(({ effect }) => [effect - Math.min(reach, most), effect + Math.min(reach, most)]),
  );
  return hasFactors(terms) ? factorAxis(ends) : axis(ends, { zero: true });
}

function marks(curve, series, terms, value, along, across) {
  const clamped = (x) => Math.min(Math.max(x, value.domain[0]), value.domain[1]);
  const channels = { [along]: "place", [across]: "effect" };
  const pointsOf = (pieces, label) =>
    pieces.flatMap((piece) => piece.points.map((point) => ({ ...point, ...piece, label })));
  const [low, high] = [-1, 1].map((side) => (p) => clamped(p.effect + side * p.reach));
  const ofSeries = ({ pieces, position }) => {
    const [alone, joined] = [true, false].map((isAlone) => pointsOf(pieces.filter((p) => p.isAlone === isAlone)));
    const pale = { fill: styleAt(position).colour, fillOpacity: 0.25, className: "uncertainty" };
    const bar = { [`${along}1`]: (p) => p.place - 0.3, [`${along}2`]: (p) => p.place + 0.3 };
    return [
      series.length === 1 &&
        [
          joined.length > 0 && Plot.areaY(joined, { ...pale, x: "place", y1: low, y2: high, z: (p) => p.band.b }),
          Plot.rect(alone, { ...pale, ...bar, [`${across}1`]: low, [`${across}2`]: high }),
        ].filter(Boolean),
      joined.length > 0 && Plot.line(joined, { ...channels, ...stroke(position), className: "effect" }),
      dots(alone, position, channels),
    ].filter(Boolean);
  };
  const middles = series.flatMap(({ pieces, label }) =>
    pointsOf(pieces, label).filter((p) => p.isAlone || p.place === p.band.b + 0.5),
  );
  const tip = (p) =>
    [
      p.band.text,
      `${p.label ? `${p.label}: ` : ""}${effectText(terms, p.effect)}${curve.edges && curve.kind !== "band" && !p.isAlone ? " in its middle" : ""}`,
      Number.isFinite(p.reach) &&
        `two standard errors: ${effectText(terms, p.effect - p.reach)} to ${effectText(terms, p.effect + p.reach)}`,
    ]
      .filter(Boolean)
      .join("\n");
  return [(across === "y" ? Plot.ruleY : Plot.ruleX)([0]), series.map(ofSeries), tips(middles, tip, channels)];
}
