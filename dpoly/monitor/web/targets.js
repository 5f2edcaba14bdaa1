// A regression's validation: the scores and the residuals of every target.
import { axis, colour, figure, frame, tips } from "dpoly/chart.js";
import { el, note } from "dpoly/dom.js";
import { number } from "dpoly/format.js";
import { table } from "dpoly/table.js";
import { amountName, rowsText } from "dpoly/terms.js";

export function targetParts({ targets, total }, terms, weighted) {
  const score = (name, key, digits) => ({
    name: name + weighted,
    value: (t) => t[key],
    show: (x) => number(x, digits),
  });
  const columns = [
    { name: "target", value: (t) => t.name, wraps: true },
    score("R²", "r2", 4),
    score("RMSE", "rmse", 4),
    score("mean", "mean", 6),
  ];
  return [
    targets.length > 1 && table("Scores by target", columns, targets, (t) => t.name),
    note(
      `The charts show ${rowsText(targets[0].true.length, total, "validation")}. `,
      terms.quantiles.length > 1 && "The prediction is the mean of the predicted quantiles.",
    ),
    el(
      "div",
      { class: "charts" },
      targets.map((target, k) => [
        targets.length <= 3 && scatter(target, k, terms, false),
        scatter(target, k, terms, true),
      ]),
    ),
  ];
}

function scatter({ predicted, true: actual }, k, terms, residuals) {
  const name = terms.quantiles.length > 1 ? terms.target : terms.outputs[k].name;
  const amount = amountName(terms, name);
  const points = predicted.map((x, i) => ({ x, y: residuals ? actual[i] - x : actual[i], actual: actual[i] }));
  const ends = d3.extent([...predicted, ...actual]);
  const [x, y] = residuals
    ? [
        axis(predicted),
        axis(
          points.map((p) => p.y),
          { zero: true },
        ),
      ]
    : [axis(terms.link === "log" ? predicted : ends), axis(ends)];
  const guide = x.domain.map((value) => [value, residuals ? 0 : value]);
  return figure(`${name}: ${residuals ? "residuals" : "actual against predicted"}`, name, () => ({
    ...frame(x, y, `predicted ${amount}`),
    marginTop: 24,
    y: { ...y, label: `${residuals ? "actual − predicted" : "actual"} ${amount}`, labelArrow: false, grid: true },
    marks: [
      Plot.line(guide, { strokeDasharray: "3 3", strokeWidth: 1, clip: true }),
      Plot.dot(points, { x: "x", y: "y", r: 1.8, fill: colour(k), fillOpacity: 0.55 }),
      tips(points, (p) => `predicted: ${number(p.x, 6)}\nactual: ${number(p.actual, 6)}`),
    ],
  }));
}
