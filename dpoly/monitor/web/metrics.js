// Which metric a run's scores are in, and which scores can be compared.

const LOWER_IS_BETTER = new Set(["deviance", "pinball", "log_loss", "rmse"]);
const EXPLAINED = {
  squared: "r2",
  poisson: "explained_deviance",
  gamma: "explained_deviance",
  tweedie: "explained_deviance",
  quantile: "explained_pinball",
};

// The name of the run's loss, or null if it is unknown. The settings hold only what the user gave, so until
// the fit has a result, the loss may have to be inferred from other options.
function lossOf({ result, settings, data_options, validation }) {
  const implied = data_options.exposure ? "poisson" : validation?.metric === "r2" ? "squared" : null;
  return result?.loss ?? (settings.quantile ? "quantile" : (settings.loss ?? implied));
}

// The name of the metric in the progress records' `validation_score`: an accuracy, or the fraction of a
// constant prediction's loss that the model explains.
export function curveMetric(run) {
  if (run.records.every((r) => r.validation_error === null)) return EXPLAINED[lossOf(run)] ?? "explained_loss";
  return (run.result?.task ?? run.settings.task) === "multilabel" || run.validation?.metric === "label_accuracy"
    ? "label_accuracy"
    : "accuracy";
}

// The name of the metric of a run's headline validation score. Until the fit ends, the run may give only the
// generic name "explained_loss", which is replaced by the specific metric of its progress records.
export const scoreMetric = (run) =>
  run.validation?.metric === "explained_loss" ? curveMetric(run) : run.validation?.metric;

// A sort key for a score, which is lowest for the best score, or null if the score is unknown.
export const rank = (metric, score = null) => (score === null ? null : LOWER_IS_BETTER.has(metric) ? score : -score);

// A key that is equal for two runs only if their scores are comparable. Deviances of different losses are not
// comparable, and nor are pinball losses of different quantiles.
export function scoreKind(run) {
  const [metric, loss, { quantile, tweedie_power }] = [scoreMetric(run), lossOf(run), run.settings];
  const variant = /deviance|pinball|loss/.test(metric) && [loss, quantile, loss === "tweedie" && tweedie_power];
  return `${metric} ${run.validation?.weighted} ${variant}`;
}
