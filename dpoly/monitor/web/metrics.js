// Which metric a run's scores are in, and which scores can be compared.

const LOWER_IS_BETTER = new Set(["deviance", "pinball", "log_loss", "rmse"]);
const EXPLAINED = {
  squared: "r2",
  poisson: "explained_deviance",
  gamma: "explained_deviance",
  tweedie: "explained_deviance",
  quantile: "explained_pinball",
};

// The settings are as they were given, so until the fit has a result they may only imply its loss. It is null if unknown.
function lossOf({ result, settings, data_options, validation }) {
  const implied = data_options.exposure ? "poisson" : validation?.metric === "r2" ? "squared" : null;
  return result?.loss ?? (settings.quantile ? "quantile" : (settings.loss ?? implied));
}

// The metric of the records' `validation_score`: an accuracy, or the share of a constant's loss that is explained.
export function curveMetric(run) {
  if (run.records.every((r) => r.validation_error === null)) return EXPLAINED[lossOf(run)] ?? "explained_loss";
  return (run.result?.task ?? run.settings.task) === "multilabel" || run.validation?.metric === "label_accuracy"
    ? "label_accuracy"
    : "accuracy";
}

// The metric of a run's validation score, which until the fit has ended is that of its records.
export const scoreMetric = (run) =>
  run.validation?.metric === "explained_loss" ? curveMetric(run) : run.validation?.metric;

// A number that is lowest for the best score, or null for an unknown score.
export const rank = (metric, score = null) => (score === null ? null : LOWER_IS_BETTER.has(metric) ? score : -score);

// A text that is equal for runs whose scores measure the same thing. Each loss has a deviance of its own, and each
// quantile a pinball loss.
export function scoreKind(run) {
  const [metric, loss, { quantile, tweedie_power }] = [scoreMetric(run), lossOf(run), run.settings];
  const variant = /deviance|pinball|loss/.test(metric) && [loss, quantile, loss === "tweedie" && tweedie_power];
  return `${metric} ${run.validation?.weighted} ${variant}`;
}
