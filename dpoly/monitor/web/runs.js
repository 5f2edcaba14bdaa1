// The dashboard's overview: a table of all runs, and charts that overlay the curves of the ticked runs.
import { badge, best, isFit } from "dpoly/card.js";
import { lines } from "dpoly/chart.js";
import { choice } from "dpoly/choices.js";
import { pointsOf, trialPoints, validationChart } from "dpoly/curves.js";
import { el, note } from "dpoly/dom.js";
import { clock, count, flag, flagValue, number, scoreName, scoreText, setting } from "dpoly/format.js";
import { curveMetric, rank, scoreKind, scoreMetric } from "dpoly/metrics.js";
import { table, tickBox } from "dpoly/table.js";

// A column of data options wraps only if a value is longer than this many characters. A wrapping column has a
// minimum width, which shorter values would waste.
const UNWRAPPED_LETTERS = 16;

const isTicked = (run) => choice(`draw ${run.id}`, false);

export function overview(runs) {
  const fits = runs.filter(isFit);
  const ofFit = (value) => (run) => (isFit(run) ? (value(run) ?? null) : null);
  const differs = (value) => new Set(fits.map((run) => JSON.stringify(value(run)))).size > 1;
  const settings = [...new Set(fits.flatMap((run) => Object.keys(run.settings)))].filter((name) =>
    differs((run) => run.settings[name]),
  );
  const scores = ["auc", "log_loss", "rmse"].filter((key) => fits.some((run) => run.validation?.[key]));
  const columns = [
    { name: "run", value: (run) => run.name, show: link, wraps: true },
    { name: "command", value: (run) => run.command },
    { name: "state", value: (run) => run.state, show: (_, run) => badge(run) },
    {
      name: "validation score",
      value: ofFit((run) => rank(run.validation?.metric, run.validation?.score)),
      show: (_, run) => headline(run),
      ranks: true,
      group: scoreKind,
    },
    ...scores.map((key) => ({
      name: scoreName(key),
      value: ofFit((run) => rank(key, run.validation?.[key])),
      show: (_, run) => number(run.validation?.[key]),
      ranks: true,
    })),
    ...(differs((run) => run.data) ? [{ name: "data", value: (run) => run.data, wraps: true }] : []),
    ...differingDataOptions(runs).map((name) => dataColumn(name, runs)),
    ...settings.map((name) => ({
      name,
      value: ofFit((run) => sortable(run.settings[name])),
      show: (_, run) => isFit(run) && setting(run.settings[name]),
    })),
    { name: "neurons", value: ofFit((run) => best(run, "neurons")) },
    { name: "rounds", value: (run) => run.rounds ?? null, show: count },
    { name: "seconds", value: (run) => run.seconds, show: (x) => number(x, 3) },
    { name: "started", value: (run) => run.started, show: clock },
  ];
  const ticked = fits.filter(isTicked).reverse();
  return el(
    "div",
    { class: "panel", "data-key": "overview" },
    el("h2", {}, "Runs"),
    table("Runs", columns, runs, (run) => run.id),
    ticked.length ? comparison(ticked) : fits.length > 1 && note("Tick runs to lay their curves over each other."),
  );
}

// The names of the data options whose values differ between runs. Only runs of the same command are compared,
// since each command takes different options.
function differingDataOptions(runs) {
  const ofCommands = [...d3.group(runs, (run) => run.command).values()];
  const differs = (name, among) => new Set(among.map((run) => JSON.stringify(run.data_options[name]))).size > 1;
  return [...new Set(runs.flatMap((run) => Object.keys(run.data_options)))]
    .filter((name) => ofCommands.some((among) => differs(name, among)))
    .sort();
}

function dataColumn(name, runs) {
  const given = (run) => run.data_options[name];
  return {
    name: flag(name),
    value: (run) => (typeof given(run) === "number" ? given(run) : flagValue(given(run))),
    wraps: runs.some((run) => flagValue(given(run))?.length > UNWRAPPED_LETTERS),
  };
}

// The sort key of a setting. A setting may be a number in one run and "auto" in another, so "auto" sorts
// after all numbers.
const sortable = (value) => (typeof value === "number" ? value : value === "auto" ? Infinity : setting(value));

function link(name, run) {
  return [tickBox(`draw ${run.id}`, name, isTicked(run), !isFit(run)), " ", el("a", { href: `#run-${run.id}` }, name)];
}

function headline(run) {
  if (!run.validation) return isFit(run) && "none";
  return [
    el("b", {}, scoreText(run.validation.metric, run.validation.score)),
    ` ${scoreName(scoreMetric(run))}${run.validation.weighted ? ", weighted" : ""}`,
  ];
}

function comparison(runs) {
  const repeated = (run) => runs.some((other) => other !== run && other.name === run.name);
  const series = (points) =>
    runs.map((run) => ({
      label: repeated(run) ? `${run.name}, ${clock(run.started)}` : run.name,
      points: points(run),
    }));
  // The points of a run's validation curve. A run with no validated trials gets one point, for its final
  // score.
  const scores = (run) => {
    const trials = trialPoints(run);
    return trials.length || !run.validation ? trials : [{ x: run.seconds, y: run.validation.score, chosen: true }];
  };
  const metricOf = (run) => (trialPoints(run).length ? curveMetric(run) : scoreMetric(run));
  const metrics = [...new Set(runs.map(metricOf))].filter(Boolean);
  const kept = (key) =>
    series((run) =>
      pointsOf(
        run.records.filter((r) => r.kept),
        key,
      ),
    );
  return el(
    "div",
    { class: "charts comparison" },
    metrics.map((metric) =>
      validationChart(
        metric,
        series((run) => (metricOf(run) === metric ? scores(run) : [])),
      ),
    ),
    lines("Training objective (not comparable across alphas)", kept("objective"), { yLabel: "objective" }),
    lines("Neurons", kept("neurons"), { y: { zero: true } }),
  );
}
