// A classifier's validation: scores by class, their curves, calibration, and which classes are confused.
import { lines } from "dpoly/chart.js";
import { choice } from "dpoly/choices.js";
import { el, note } from "dpoly/dom.js";
import { count, number, scoreName } from "dpoly/format.js";
import { table, tickBox } from "dpoly/table.js";

// At most this many classes or outputs are drawn until the reader chooses others.
export const FIRST_DRAWN = 6;
const UNIT = { domain: [0, 1] };

// The classes that are drawn by default: the rarer of two, or else those with the lowest average precision.
function usualClasses({ classes, confusion }) {
  const areTwo = confusion && classes.length === 2;
  const ranked = d3.sort(
    classes.filter((c) => c.rows),
    (c) => (areTwo ? c.rows : c.average_precision),
  );
  return ranked.slice(0, areTwo ? 1 : FIRST_DRAWN);
}

// The classes that the reader has ticked for drawing, each with its index (`position`) among the model's
// classes.
export function drawnClasses(breakdown) {
  const usual = usualClasses(breakdown);
  return breakdown.classes.flatMap((c, position) =>
    choice(`draw ${c.name}`, usual.includes(c)) ? [{ ...c, position }] : [],
  );
}

export function classParts(breakdown, weighted) {
  const { classes, calibration, confusion, mistakes } = breakdown;
  const noun = confusion ? "class" : "label";
  const [usual, drawn] = [usualClasses(breakdown), drawnClasses(breakdown)];
  const isDrawn = (c) => drawn.some(({ name }) => name === c.name);
  const score = (key) => ({ name: scoreName(key) + weighted, value: (c) => c[key], show: (x) => x?.toFixed(3) ?? "–" });
  const columns = [
    {
      name: noun,
      value: (c) => c.name,
      show: (name, c) => [tickBox(`draw ${name}`, name, isDrawn(c), !c.rows), " ", name],
      wraps: true,
    },
    { name: "rows", value: (c) => c.rows, show: count },
    ...["precision", "recall", "f1", "auc", "average_precision"].map(score),
  ];
  const series = (key) =>
    drawn.map((c) => ({ label: c.name, position: c.position, points: c[key].map(([x, y]) => ({ x, y })) }));
  const common = { x: UNIT, y: UNIT, dots: false, empty: `Tick a ${noun} in the table.` };
  const which = usual.length === 1 ? "the rarer one is" : `the ${usual.length} with the lowest average precision are`;
  return [
    table(`Scores by ${noun}`, columns, classes, (c) => c.name),
    note(
      `The curves are of each ticked ${noun} against the rest.`,
      usual.length < d3.sum(classes, (c) => c.rows > 0) && ` At first, ${which} ticked.`,
    ),
    el(
      "div",
      { class: "charts" },
      lines(`Precision against recall${weighted}`, series("precision_recall"), {
        ...common,
        xLabel: "recall",
        yLabel: "precision",
      }),
      lines(`ROC${weighted}`, series("roc"), {
        ...common,
        xLabel: "false positive rate",
        yLabel: "true positive rate",
        diagonal: [0, 1],
      }),
      calibration && calibrationChart(calibration, classes, confusion, weighted),
    ),
    confusion && confusionMatrix(confusion, classes),
    classes.length > 2 && mistakes?.length > 0 && mistakeTable(mistakes),
  ];
}

function calibrationChart(bins, classes, confusion, weighted) {
  const rarer = confusion && classes.length === 2 && d3.least(classes, (c) => c.rows);
  const subject = rarer ? `class ${rarer.name}` : confusion ? "the predicted class" : "all labels";
  const points = bins.map((bin) => ({
    x: bin.predicted,
    y: bin.observed,
    text: `${count(bin.rows)} ${confusion ? "rows" : "labels"}`,
  }));
  const domain = d3.nice(...d3.extent(points.flatMap((p) => [p.x, p.y])), 5);
  const options = {
    xLabel: "predicted probability",
    yLabel: "observed share",
    x: { domain },
    y: { domain },
    diagonal: domain,
  };
  return lines(
    `Calibration of ${subject}${weighted}`,
    [{ points, position: rarer ? classes.indexOf(rarer) : 0 }],
    options,
  );
}

// The confusion matrix as a table. Its columns are headed by the classes' names if those are short, and
// otherwise by numbers. It scrolls sideways if it is wider than the page.
function confusionMatrix({ classes: shown, rows }, classes) {
  const names = shown.map((k) => classes[k].name);
  const short = names.every((name) => name.length <= Math.max(24 / names.length, 3));
  const marks = names.map((name, i) => (short ? name : String(i + 1)));
  const cell = (value, i, j) =>
    el(
      "td",
      {
        title: `${count(value)} rows of ${names[i]} predicted as ${names[j]}`,
        style: `background: color-mix(in srgb, var(${i === j ? "--c0" : "--c1"}) ${number(50 * Math.sqrt(value / (classes[shown[i]].rows || 1)), 2)}%, transparent)`,
      },
      value > 0 || names.length <= 10 ? value : null,
    );
  const digits = Math.max(String(d3.max(rows.flat())).length, ...marks.map((mark) => mark.length), 2);
  const nameWidth = d3.max(names, (name) => name.length) + (short ? 0 : 4);
  const part =
    shown.length < classes.length
      ? `, for the ${shown.length} of ${count(classes.length)} classes with most mistakes`
      : "";
  return el(
    "figure",
    {
      class: "confusion",
      style: `--classes: ${names.length}; --digits: ${digits}; --names: ${nameWidth}`,
    },
    el("h3", {}, `Confusion matrix${part}`),
    note("Counts of rows, with the true class down the side and the predicted one across."),
    el(
      "div",
      { class: "scroller", tabindex: 0, role: "region", "aria-label": "Confusion matrix" },
      el(
        "table",
        {},
        el(
          "tr",
          {},
          el("th", {}, null),
          marks.map((mark, j) => el("th", { scope: "col", title: names[j] }, mark)),
        ),
        rows.map((row, i) =>
          el(
            "tr",
            {},
            el("th", { scope: "row", title: names[i] }, short ? names[i] : `${marks[i]}. ${names[i]}`),
            row.map((value, j) => cell(value, i, j)),
          ),
        ),
      ),
    ),
  );
}

function mistakeTable(mistakes) {
  const columns = [
    { name: "true class", value: (m) => m.true, wraps: true },
    { name: "predicted as", value: (m) => m.predicted, wraps: true },
    { name: "rows", value: (m) => count(m.rows) },
  ];
  return el("figure", {}, el("h3", {}, "Most frequent mistakes"), table(null, columns, mistakes));
}
