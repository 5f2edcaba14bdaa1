// The layout shared by all charts of one column: its bands (bins of values, or categories), and the rows and
// weight in each. A band is "thin" if it has too little data to trust. A `place` is a position on the
// column's axis, measured in bands, so band b lies between b and b + 1.
import { el } from "dpoly/dom.js";
import { count, distinctTexts, number, shortened } from "dpoly/format.js";
import { weightName } from "dpoly/terms.js";

// A band is thin if it has under THIN_ROWS rows, or under the fraction THIN_SHARE of the average band's
// weight.
const THIN_ROWS = 30;
const THIN_SHARE = 0.1;
// The approximate width of a letter in a chart, in pixels.
const LETTER = 6.4;
const MISSING = "(missing)";

export const thinRule = (terms) =>
  `Shaded parts are thin: they have under ${THIN_ROWS} rows, or under a tenth of the ${weightName(terms) ?? "rows"} of the column's average band.`;

// Describes each band of a column: its index `b`, `label`, `rows` and `weight`, whether it is `thin`, and a
// tooltip `text`. `isAlone` means that no line joins the band to its neighbours, because it is a category,
// the missing value, or one of only two values.
export function bandsOf(curve, { rows, weight }, terms) {
  const [labels, name, least] = [bandLabels(curve), weightName(terms), THIN_SHARE * d3.mean(weight)];
  const hasNoLine = Boolean(curve.labels) || (!curve.edges && curve.values.length <= 2);
  return rows.map((own, b) => {
    const isAlone = hasNoLine || (curve.has_gap && b === rows.length - 1);
    const thin = own < THIN_ROWS || weight[b] < least;
    const sizes = `${count(own)} rows${name ? `, ${name} ${number(weight[b])}` : ""}${thin ? " (thin)" : ""}`;
    return { b, label: labels[b], rows: own, weight: weight[b], thin, isAlone, text: `${labels[b]}\n${sizes}` };
  });
}

function bandLabels({ kind, labels, values, edges }) {
  if (labels) return labels.map((label) => label ?? MISSING);
  if (!edges) return [...distinctTexts(values, kind), MISSING];
  const ranges = d3.pairs(distinctTexts(edges, kind), (low, high) => [low, high]);
  const label = ([low, high], b) => {
    if (low === null || high === null) return low === null ? `under ${high}` : `${low} and over`;
    return `${low} to ${b < ranges.length - 1 ? "under " : ""}${high}`;
  };
  return [...ranges.map(label), MISSING];
}

// The ticks of a numeric column's axis: as many labels of band edges, or of single values, as fit without
// overlap.
function ticksOf({ kind, values, edges, has_gap }, bands, width, margins) {
  const all = distinctTexts(edges ?? values, kind).map((text, i) => ({ place: edges ? i : i + 0.5, text }));
  const gap = has_gap ? [{ place: bands.length - 0.5, text: MISSING }] : [];
  const room = (a, b) => ((LETTER * (a.text.length + b.text.length)) / 2 + 8) * (bands.length / width);
  const isInside = ({ place, text }) =>
    [place, bands.length - place].every(
      (left, side) => (LETTER * text.length) / 2 <= margins[side] + (left * width) / bands.length,
    );
  const known = all.filter(
    (tick) => tick.text !== null && isInside(tick) && gap.every((g) => g.place - tick.place >= room(tick, g)),
  );
  const every = (step) => known.filter((_, i) => i % step === 0);
  const fits = (ticks) => d3.pairs(ticks).every(([a, b]) => b.place - a.place >= room(a, b));
  return [
    ...(d3
      .range(1, known.length + 1)
      .map(every)
      .find(fits) ?? []),
    ...gap,
  ];
}

export const columnTitle = (curve, remark) => {
  const { length } = curve.rows;
  const part = curve.labels && length < curve.levels && `${length} most frequent of ${count(curve.levels)}`;
  return [curve.name, el("span", { class: "note" }, ` ${[remark, part].filter(Boolean).join(", ")}`)];
};

// The Observable Plot options for the chart of one column. `value` describes the axis of the plotted
// quantity. `marks(along, across)` must return the marks, given the channel ("x" or "y") of the bands and
// that of the quantity. Bands run along x for a numeric column, and along y for a categorical one.
export const bandPlots = (curve, bands, terms, value, marks, width) =>
  (curve.kind === "category" ? categoryPlots : numberPlots)(curve, bands, terms, value, marks, width);

const thinMark = (rect, bands, along) =>
  rect(
    bands.filter((band) => band.thin),
    {
      [`${along}1`]: "b",
      [`${along}2`]: (band) => band.b + 1,
      fill: "var(--thin)",
      shapeRendering: "crispEdges",
      className: "thin",
    },
  );

const sizesOf = (terms) => [["rows", "rows"], ...(weightName(terms) ? [["weight", weightName(terms)]] : [])];
const shortSize = (x) => (x >= 1e5 ? d3.format(".3~s")(x) : number(x, 3));

function numberPlots(curve, bands, terms, value, marks, width) {
  const [marginLeft, marginRight] = [14 + LETTER * Math.max(value.length, 6), curve.kind === "date" ? 34 : 18];
  const ticks = ticksOf(curve, bands, width - marginLeft - marginRight, [marginLeft, marginRight]);
  const x = { domain: [0, bands.length], axis: null };
  const common = { marginLeft, marginRight, marginBottom: 4, x, color: { type: "identity" } };
  const labelled = {
    height: 78,
    marginBottom: 36,
    x: {
      domain: x.domain,
      ticks: ticks.map((tick) => tick.place),
      tickFormat: (_, i) => ticks[i].text,
      label: shortened(curve.name, 40),
      labelAnchor: "center",
      labelArrow: false,
    },
  };
  const strips = sizesOf(terms).map(([key, name], i, all) => {
    const most = d3.max(bands, (band) => band[key]);
    return {
      ...common,
      height: 46,
      marginTop: 20,
      className: `size-${key}`,
      y: { domain: [0, most || 1], ticks: [most], tickFormat: shortSize, label: name, labelArrow: false },
      marks: [
        thinMark(Plot.rect, bands, "x"),
        Plot.rectY(bands, {
          x1: "b",
          x2: (band) => band.b + 1,
          y: key,
          insetLeft: 1,
          fillOpacity: 0.45,
          title: "text",
        }),
      ],
      ...(i === all.length - 1 && labelled),
    };
  });
  const y = { ...value, label: shortened(value.label, Math.floor(width / LETTER)), labelArrow: false, grid: true };
  return [
    {
      ...common,
      height: 196,
      marginTop: 24,
      marginBottom: 9,
      y,
      marks: [thinMark(Plot.rect, bands, "x"), marks("x", "y")],
    },
    ...strips,
  ];
}

function categoryPlots(_, bands, terms, value, marks, width) {
  const sizes = sizesOf(terms);
  const [marginRight, middle] = [8 + 56 * sizes.length, (band) => band.b + 0.5];
  const letters = Math.min(
    d3.max(bands, (band) => band.label.length),
    Math.floor((0.4 * (width - marginRight)) / LETTER),
  );
  const marginLeft = 12 + LETTER * letters;
  const sizeColumn = ([key, name], i) => {
    const side = { textAnchor: "end", dx: 4 + 56 * (i + 1), className: `size-${key}` };
    return [
      Plot.text([name.replace(" × ", " ×\n")], { ...side, frameAnchor: "top-right", lineAnchor: "bottom", dy: -3 }),
      Plot.text(bands, {
        ...side,
        frameAnchor: "right",
        y: middle,
        text: (band) => (band[key] < 1e6 ? number(band[key], 3) : shortSize(band[key])),
      }),
    ];
  };
  const step = Math.ceil((value.ticks.length * (value.length + 1) * LETTER) / (width - marginLeft - marginRight));
  const anchor = Math.max(value.ticks.indexOf(0), 0);
  return {
    height: Math.max(18, 5 * (value.series ?? 1) + 6) * bands.length + 62,
    marginTop: 26,
    marginBottom: 36,
    marginLeft,
    marginRight,
    color: { type: "identity" },
    x: {
      ...value,
      ticks: value.ticks.filter((_, i) => (i - anchor) % step === 0),
      label: shortened(value.label, Math.floor((width - marginRight / 2) / LETTER)),
      labelAnchor: "center",
      labelArrow: false,
      grid: true,
    },
    y: { domain: [bands.length, 0], label: null },
    marks: [
      thinMark(Plot.rect, bands, "y"),
      Plot.axisY(bands.map(middle), { tickFormat: (_, b) => shortened(bands[b].label, letters), tickSize: 0 }),
      sizes.map(sizeColumn),
      marks("y", "x"),
    ],
  };
}

// The position at which the i-th of `series` series is drawn within a band. In a band that no line joins to
// others, the series are spread out so that none hides another. In any other band they are all at its middle.
export const placeIn = (band, i, series) => band.b + (band.isAlone ? 0.1 + (0.8 * (i + 0.5)) / series : 0.5);
