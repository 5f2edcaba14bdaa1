// The training charts of a fit, drawn from its progress records.
import { axis, colour, figure, lines } from "dpoly/chart.js";
import { el } from "dpoly/dom.js";
import { count, isPercentage, number, scoreName } from "dpoly/format.js";
import { curveMetric } from "dpoly/metrics.js";

export const NO_SCORE =
  "With alpha given or a warm start, a score takes a validation set, or a second fit (--score) with time to end and rows that can be split.";

// The validation score of each trial (a candidate model in the search for alpha), as chart points. The
// chart's line joins the trials that were the best so far, and the last of those is marked as chosen.
export function trialPoints(run) {
  const trials = run.records.filter((r) => r.validation_score !== null && !["layers", "done"].includes(r.phase));
  const chosen = trials.findLast((r) => r.kept);
  return trials.map((r) => ({
    x: r.seconds,
    y: r.validation_score,
    rejected: !r.kept,
    chosen: r === chosen,
    text: `${r.alpha === null ? `linear alpha ${number(r.linear_alpha)}` : `alpha ${number(r.alpha)}`}, ${r.neurons} neurons\nloss ${number(r.validation_loss)}, ${count(r.rows)} rows, ${r.kept ? "kept" : "rejected"}`,
  }));
}

export const pointsOf = (records, key) => records.map((r) => ({ x: r.seconds, y: r[key] ?? null }));

export function validationChart(metric, series, empty, weighted) {
  return lines(`Validation ${scoreName(metric)}${weighted ? ", weighted" : ""}`, series, {
    y: { percentages: isPercentage(metric) },
    empty,
  });
}

export function fitCharts(run) {
  const { records } = run;
  const kept = (key, among = records.filter((r) => r.phase !== "layers")) =>
    among.map((r) => ({ x: r.seconds, y: r[key], rejected: r.phase === "search" && !r.kept }));
  const inPhase = (...phases) => records.filter((r) => phases.includes(r.phase));
  const empty = "No step has been validated.";
  const trials = trialPoints(run);
  // Each stack of product layers is trained from the start, so their scores do not rise steadily. The line
  // joins only the scores that beat all earlier ones.
  let highest = -Infinity;
  const layers = inPhase("layers")
    .filter((r) => r.validation_score !== null)
    .map((r) => {
      highest = Math.max(highest, r.validation_score);
      const text = `${r.layers} layers\nloss ${number(r.validation_loss)}`;
      return { x: r.seconds, y: r.validation_score, rejected: r.validation_score < highest, text };
    });
  const validation = validationChart(
    trials.length || layers.length ? curveMetric(run) : "score",
    layers.length
      ? [
          { label: "GECO's network", points: trials },
          { label: "product layers alone", points: layers },
        ]
      : [{ points: trials }],
    empty,
    run.validation?.weighted || run.settings.class_weight,
  );
  if (trials.some((p) => p.rejected))
    validation.lastChild.append(
      el("span", {}, "Trials are judged by their validation loss. Hollow ones were rejected."),
    );
  if (layers.length)
    validation.lastChild.append(
      el(
        "span",
        {},
        "Each stack of layers starts afresh, and is scored alone. The model mixes the stacks with GECO's ringed trial.",
      ),
    );
  return [
    validation,
    lines(
      "Training objective (not comparable across alphas)",
      [
        { label: "choosing alpha", points: kept("objective", inPhase("search")) },
        { label: "fitting", points: kept("objective", inPhase("fit", "done")) },
      ],
      { yLabel: "objective" },
    ),
    lines(
      "Leading eigenvalue against alpha",
      [
        { label: "eigenvalue", points: kept("leading_eigenvalue") },
        { label: "alpha", points: kept("alpha") },
      ],
      { y: { log: true } },
    ),
    lines("Neurons", [{ points: kept("neurons") }], {
      y: { domain: [0, Math.max(5, d3.max(records, (r) => r.neurons) ?? 0)] },
    }),
    lines(
      "Rows per second",
      [
        {
          points: pointsOf(
            records.filter((r) => r.rows_per_second > 0),
            "rows_per_second",
          ),
        },
      ],
      { y: { zero: true } },
    ),
    phaseBars(Object.entries(run.phase_seconds).map(([name, seconds]) => ({ name, seconds }))),
  ];
}

function phaseBars(phases) {
  return figure("Time per phase", phases, () => ({
    marginLeft: 92,
    marginRight: 56,
    x: {
      ...axis(
        phases.map((p) => p.seconds),
        { zero: true },
      ),
      axis: null,
    },
    y: { domain: phases.map((p) => p.name), label: null, tickSize: 0, padding: 0.3 },
    marks: [
      Plot.barX(phases, { x: "seconds", y: "name", fill: colour(0) }),
      Plot.text(phases, {
        x: "seconds",
        y: "name",
        text: (p) => `${number(p.seconds, 3)} s`,
        textAnchor: "start",
        dx: 5,
      }),
    ],
  }));
}
