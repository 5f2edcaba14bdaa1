// Formatting numbers, times and scores as text. The formatters wrapped in `known` return null for a missing
// value.

const known =
  (format) =>
  (x, ...more) =>
    x === null || x === undefined ? null : format(x, ...more);

export const count = known((x) => Math.round(x).toLocaleString("en", { useGrouping: "min2" }));
export const percent = known((x, decimals = 1) => `${(100 * x).toFixed(decimals)}%`);
export const bytes = known((x) => (x >= 1e9 ? `${number(x / 1e9, 3)} GB` : `${number(x / 1e6, 3)} MB`));
export const clock = known((x) =>
  new Date(1000 * x).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "medium" }),
);
export const setting = known((x) => (typeof x === "object" ? JSON.stringify(x) : String(x)));
export const flag = (name) => `--${name.replaceAll("_", "-")}`;
export const flagValue = known((x) => [x].flat().join(", "));
export const shortened = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);

export const number = known((x, digits = 4) => {
  const size = Math.abs(x);
  if (size >= 1e12 || (size > 0 && size < 1e-4)) return x.toExponential(digits - 2);
  return size >= 10 ** digits ? count(x) : String(Number(x.toPrecision(digits)));
});

// Formats the values with just enough digits to tell them apart. If `kind` is "date", they are days since
// 1970.
export function distinctTexts(values, kind) {
  const date = (days, length) => new Date(864e5 * days).toISOString().slice(0, length).replace("T", " ");
  const [format, sizes] = kind === "date" ? [known(date), [10, 16, 19]] : [number, d3.range(4, 16)];
  const texts = (size) => values.map((value) => format(value, size));
  return texts(sizes.find((size) => new Set(texts(size)).size === new Set(values).size) ?? sizes[0]);
}

export const duration = known((seconds) => {
  if (seconds < 100) return `${Math.ceil(seconds)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${number(seconds / 3600, 2)} h`;
});

const SCORE_NAMES = {
  deviance: "deviance (lower is better)",
  pinball: "pinball loss (lower is better)",
  explained_deviance: "share of deviance explained",
  explained_pinball: "share of pinball loss explained",
  explained_loss: "share of loss explained",
  r2: "R²",
  auc: "AUC",
  rmse: "RMSE",
  f1: "F1",
  gini: "Gini coefficient",
  normalised_gini: "normalised Gini",
};
const SHARES = new Set(["accuracy", "label_accuracy"]);

export const isPercentage = (metric) => SHARES.has(metric);
export const scoreName = (metric) => SCORE_NAMES[metric] ?? metric.replaceAll("_", " ");
export const scoreText = (metric, value) => (isPercentage(metric) ? percent(value, 2) : number(value));
