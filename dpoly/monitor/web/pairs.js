// Heat maps of the model's strongest interactions between pairs of columns.
import { figure, tips } from "dpoly/chart.js";
import { el, note } from "dpoly/dom.js";
import { distinctTexts, shortened } from "dpoly/format.js";
import { effectName, effectText } from "dpoly/terms.js";

export function pairSection(terms, pairs, drawn) {
  return el(
    "section",
    { "data-key": "pairs" },
    el("h2", {}, "Strongest pairs"),
    note(
      `The ${effectName(terms)} that two columns have together, beyond their own effects. `,
      terms.outputs.length > 1 && "Each map is for the ticked one on which the pair acts most. ",
      "A combination that never occurs has a shade too, which means little.",
    ),
    el(
      "div",
      { class: "charts" },
      pairs.map((pair) => heatMap(pair, terms, drawn)),
    ),
  );
}

// The ticks of a heat map's axis, as indices into `values`, and a function that gives each index's text. A
// numeric column gets about `count` evenly spaced ticks. Every category, band and missing value gets a tick.
function labels({ kind, values }, count) {
  const knots = values.length - (values.at(-1) === null);
  const spaced = d3.range(count).map((i) => Math.round((i * (knots - 1)) / (count - 1)));
  const areWords = ["category", "band"].includes(kind);
  const some = knots < values.length ? [...spaced.slice(0, -1), knots] : spaced;
  const texts = areWords ? values : distinctTexts(values, kind);
  return { ticks: areWords || knots <= count ? d3.range(values.length) : some, text: (i) => texts[i] ?? "(missing)" };
}

function heatMap({ first, second, effects }, terms, drawn) {
  const output = d3.greatest(drawn, ({ k }) => d3.sum(effects[k].flat(), (effect) => effect ** 2));
  const [rows, columns] = [labels(first, 7), labels(second, 8)];
  const cells = effects[output.k].flatMap((row, y) => row.map((effect, x) => ({ x, y, effect })));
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
    output.label && el("span", { class: "note" }, ` for ${output.label}`),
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
    marginBottom:
      40 +
      4 *
        Math.min(
          d3.max(columns.ticks, (i) => columns.text(i).length),
          14,
        ),
    x: { ...side(second, columns, 14), tickRotate: -45 },
    y: { ...side(first, rows, 15), reverse: true },
    color: { type: "identity" },
    marks: [
      Plot.cell(cells, {
        x: "x",
        y: "y",
        fill: (cell) => (cell.effect > 0 ? "var(--higher)" : "var(--lower)"),
        fillOpacity: (cell) => Math.abs(cell.effect) / largest,
        shapeRendering: "crispEdges",
      }),
      tips(cells, (cell) => `${rows.text(cell.y)} with ${columns.text(cell.x)}\n${effectText(terms, cell.effect)}`),
    ],
  });
  const key = el("span", {}, effectText(terms, -largest), el("i", { class: "ramp" }), effectText(terms, largest));
  return figure(title, [title[0], output.k], options, { kind: "pair", key });
}
