// The card that shows one run: its state, score, progress, workers and training charts.
import { folded } from "dpoly/choices.js";
import { fitCharts, NO_SCORE } from "dpoly/curves.js";
import { el, figures, note } from "dpoly/dom.js";
import { ending, isCutOff, lacksOutput } from "dpoly/ending.js";
import {
  bytes,
  clock,
  count,
  duration,
  flag,
  flagValue,
  number,
  percent,
  scoreName,
  scoreText,
  setting,
} from "dpoly/format.js";
import { scoreMetric } from "dpoly/metrics.js";
import { table } from "dpoly/table.js";

export const isFit = (run) => run.command === "train";
export const isOngoing = (run) => run.status === "running";
export const badge = (run) => el("span", { class: `status ${run.state}` }, run.state);

// The value `key` (such as "alpha") of the run's best model so far, or of its final result once it has one.
export const best = (run, key) => (run.result ?? run.records.findLast((r) => r.kept))?.[key] ?? null;

export function card(run, open) {
  const settings = [
    ...Object.entries(run.data_options).map(([name, value]) => [flag(name), flagValue(value)]),
    ...Object.entries(run.settings).map(([name, value]) => [name, setting(value)]),
  ];
  const lost = d3.sum(run.workers ?? [], (worker) => worker.lost);
  const where = [
    ["data", run.data],
    [["train", "vca"].includes(run.command) ? "model" : "output", lacksOutput(run) ? null : run.output],
    ["started", clock(run.started)],
  ];
  return el(
    "section",
    { id: `run-${run.id}`, "data-key": run.id, "data-run": run.id },
    el("div", { class: "title" }, el("h2", {}, run.name), badge(run), el("span", { class: "note" }, run.command)),
    trouble(run) && el("p", { class: "alert", "data-key": "trouble" }, trouble(run)),
    isOngoing(run) && progress(run),
    isCutOff(run) && ending(run),
    isFit(run) ? fitFigures(run) : otherFigures(run),
    run.advice && el("p", { "data-key": "stop" }, el("b", {}, `Stop reason: ${run.result.stop_reason}. `), run.advice),
    el("div", { "data-key": "where" }, figures(where, "small")),
    isFit(run) &&
      run.records.length > 0 &&
      folded(run.id, "Training charts", open, () => el("div", { class: "charts" }, fitCharts(run))),
    run.workers?.length > 0 &&
      folded(run.id, "Workers", isOngoing(run), () => workers(run.workers), lost > 0 && `, ${count(lost)} lost`),
    settings.length > 0 && folded(run.id, "Settings", false, () => figures(settings, "small")),
  );
}

// The warning to show for a run in an abnormal state, or undefined if all is well.
function trouble(run) {
  const age = duration(run.silent_seconds);
  return {
    waiting: `${run.waiting} The last result came ${duration(run.waiting_seconds)} ago.`,
    stale: `No news from the driver for ${age}. It is suspended, or its link to the scheduler is cut. These are its last figures.`,
    unknown: `The scheduler does not answer. The last news of this run is ${age} old.`,
    lost: "The scheduler ended before this run did. These are its last figures.",
    "driver lost": "The driver was killed, or lost its link to the scheduler, before the run ended.",
    interrupted: "The run was stopped by Ctrl-C or a signal.",
    failed: run.status,
  }[run.state];
}

function progress(run) {
  const moving = run.state === "running";
  const parts = [
    run.detail ? `${run.activity}: ${run.detail}` : run.activity,
    run.stage > 0 && !run.result && `stage ${run.stage} of ${run.stages}`,
    moving && run.seconds_left && `about ${duration(run.seconds_left)} left`,
  ];
  return el(
    "p",
    { class: "progress", "data-key": "progress" },
    el("progress", { value: run.progress ?? (moving ? null : 0), "aria-label": "Share of the work that is done" }),
    parts.filter(Boolean).join(" · "),
  );
}

function fitFigures(run) {
  const { validation, records } = run;
  const moving = run.state === "running" && records.at(-1);
  const weighted = validation?.weighted ? ", weighted" : "";
  const name = validation ? `validation ${scoreName(scoreMetric(run))}${weighted}` : "validation score";
  const pending = isOngoing(run) && run.settings.alpha === "auto";
  const others = ["auc", "log_loss", "rmse"].map((key) => [
    scoreName(key) + weighted,
    scoreText(key, validation?.[key]),
  ]);
  // The score of a constant prediction is shown as a baseline, except for R², where it is always 0.
  if (validation && validation.metric !== "r2") {
    const constant = validation.metric === "accuracy" ? "largest class's share" : `a constant's ${validation.metric}`;
    others.unshift([constant + weighted, scoreText(validation.metric, validation.baseline)]);
  }
  const mix = run.result?.mix;
  const own = mix ? " of GECO's network" : "";
  return el(
    "div",
    { "data-key": "figures" },
    figures(
      [[name, validation ? scoreText(validation.metric, validation.score) : pending ? "none yet" : "none"], ...others],
      "headline",
    ),
    note(scoreRemark(run, pending)),
    figures([
      ["neurons", best(run, "neurons")],
      ["product layers", run.result?.layers ?? (run.records.at(-1)?.layers || null)],
      ["weights of network and layers", mix ? `${number(mix.network, 2)}, ${number(mix.layers, 2)}` : null],
      ["alpha", number(best(run, "alpha"))],
      [`objective${own}`, number(best(run, "objective"))],
      [`duality gap${own}`, number(best(run, "gap"), 3)],
      ["rows in use", moving ? count(moving.rows) : null],
      ["rows per second", moving ? count(moving.rows_per_second) : null],
      ["rounds", count(run.rounds)],
      ["seconds", number(run.seconds, 3)],
    ]),
  );
}

function scoreRemark(run, pending) {
  if (isCutOff(run) && !run.result)
    return run.validation
      ? "The best trial before the run ended, on validation rows that it was not trained on."
      : "The run ended before it had a validation score.";
  return run.validation?.method ?? (!pending && `No rows were held out. ${NO_SCORE}`);
}

function otherFigures(run) {
  const numbers = Object.entries(run.result ?? {}).filter(
    ([key, value]) => typeof value === "number" && key !== "fit_seconds",
  );
  const shown = numbers.map(([key, value]) => [scoreName(key), Number.isInteger(value) ? count(value) : number(value)]);
  return figures([...shown, ["seconds", number(run.seconds, 3)]]);
}

function workers(list) {
  const place = (worker) => {
    if (worker.lost) return [el("span", { class: "status lost" }, "lost"), " It has died or left the cluster."];
    if (worker.left_out) return `left out: it ${worker.left_out}`;
    if (worker.pieces) return `${count(worker.pieces)} pieces done`;
    if (worker.kept_bytes === null) return `${bytes(worker.bytes)}, for its GPU`;
    const streamed = worker.bytes - worker.kept_bytes;
    return streamed > 1e-6 * worker.bytes
      ? `streams ${bytes(streamed)} of ${bytes(worker.bytes)}`
      : `${bytes(worker.bytes)} in memory`;
  };
  const columns = [
    { name: "worker", value: (worker) => worker.worker, wraps: true },
    { name: "share", value: (worker) => percent(worker.share, 0) },
    { name: "data", value: place },
  ];
  return table(null, columns, list, (worker) => worker.worker);
}
