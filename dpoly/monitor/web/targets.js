// A regression's validation: the scores and the residuals of every target.
import { axis, colour, figure, frame, tips } from "dpoly/chart.js";
import { el } from "dpoly/dom.js";
import { number } from "dpoly/format.js";
import { table } from "dpoly/table.js";

export function targetParts(targets, weighted) {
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
    el(
      "div",
      { class: "charts" },
      targets.map((target) => [targets.length <= 3 && scatter(target, false), scatter(target, true)]),
    ),
  ];
}

function scatter({ name, predicted, true: actual }, residuals) {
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
    : [axis(ends), axis(ends)];
  const guide = x.domain.map((value) => [value, residuals ? 0 : value]);
  return figure(`${name}: ${residuals ? "residuals" : "true against predicted"}`, name, () => ({
    ...frame(x, y, `predicted ${name}`, residuals ? "true − predicted" : "true"),
    marks: [
      Plot.line(guide, { strokeDasharray: "3 3", strokeWidth: 1 }),
      Plot.dot(points, { x: "x", y: "y", r: 1.8, fill: colour(0), fillOpacity: 0.55 }),
      tips(points, (p) => `predicted: ${number(p.x, 6)}\ntrue: ${number(p.actual, 6)}`),
    ],
  }));
}
