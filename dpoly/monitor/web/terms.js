// The wording for a model's quantities, and the report's section "How to read the model". The argument
// `terms` is the description of the model that monitor/terms.py builds.
import { el, figures, note } from "dpoly/dom.js";
import { count, number, percent } from "dpoly/format.js";

// Whether effects are shown as multiplicative factors, as they are under a log, logit or softmax link.
export const hasFactors = ({ link }) => ["log", "logit", "softmax"].includes(link);
const isSingle = ({ outputs }) => outputs.length === 1;

// The name for the rows' weights, such as "exposure", or null if the rows are unweighted.
export function weightName({ is_weighted, exposure, weight }) {
  if (exposure) return weight ? "weight × exposure" : "exposure";
  return is_weighted ? "weight" : null;
}

// The name of the quantity that a regression predicts. With an exposure column, it is a rate per unit of
// exposure.
export const amountName = (
  terms,
  name = isSingle(terms) || terms.quantiles.length > 1 ? terms.target : "each target",
) => (terms.exposure ? `${name} per unit of ${terms.exposure}` : name);

function subject({ task, target, outputs }) {
  if (outputs.length > 1) return task === "classify" ? "each class" : "each label";
  return task === "classify" ? `${target} = ${outputs[0].name}` : outputs[0].name;
}

function predictionName(terms) {
  if (terms.task !== "regress") return `${terms.link === "score" ? "the score" : "the odds"} of ${subject(terms)}`;
  const { quantiles } = terms;
  if (!quantiles.length) return amountName(terms);
  return `${quantiles.length > 1 ? "each" : `the ${quantiles[0]}`} quantile of ${amountName(terms)}`;
}

// The label of the value axis in a chart of effects.
export function effectName(terms) {
  if (terms.link === "log") return `factor on ${amountName(terms)}`;
  return hasFactors(terms) ? `odds ratio of ${subject(terms)}` : `change in ${predictionName(terms)}`;
}

export const effectText = (terms, effect) =>
  hasFactors(terms) ? `× ${number(Math.exp(effect), 3)}` : `${effect > 0 ? "+" : ""}${number(effect, 3)}`;

// The quantity whose actual and expected means are compared: its `name`, and whether to show it as
// `percentages`.
export function comparedQuantity(terms) {
  if (terms.quantiles.length) return { name: "share at or below the predicted quantile", percentages: true };
  if (terms.task === "regress") return { name: terms.exposure ? amountName(terms) : `mean ${amountName(terms)}` };
  return { name: `share with ${subject(terms)}`, percentages: true };
}

// A phrase for the rows that a chart was computed on, such as "a sample of 100 of the 500 training rows".
export const rowsText = (rows, total, kind) =>
  rows < total ? `a sample of ${count(rows)} of the ${count(total)} ${kind} rows` : `all ${count(rows)} ${kind} rows`;

export function modelSection(terms, effects, drawn) {
  const stated = rules(terms);
  if (!effects && !stated.length) return null;
  return el(
    "section",
    { "data-key": "model" },
    el("h2", {}, "How to read the model"),
    effects && [figures(bases(terms, effects.baseline, drawn)), el("p", {}, formula(terms, effects))],
    stated.length > 0 &&
      el(
        "ul",
        {},
        stated.map((rule) => el("li", {}, rule)),
      ),
    effects &&
      note(
        `All columns' effects${effects.pairs.length ? " and the pairs below" : ""} leave out ${percent(effects.left_out)} of the variance of the prediction${terms.link === "log" ? "'s logarithm" : hasFactors(terms) ? "'s log odds" : ""}.`,
        effects.left_out >= 0.0005 && " That part comes from other columns that act together.",
      ),
  );
}

function bases(terms, baseline, drawn) {
  const largest = d3.max(baseline);
  const total = d3.sum(baseline, (raw) => Math.exp(raw - largest));
  const [name, text] = {
    log: [terms.exposure || terms.loss === "poisson" ? "base rate" : "base value", (raw) => number(Math.exp(raw))],
    logit: ["base probability", (raw) => `${number(100 / (1 + Math.exp(-raw)), 3)}%`],
    softmax: ["base probability", (raw) => `${number((100 * Math.exp(raw - largest)) / total, 3)}%`],
    score: ["base score", number],
    identity: ["base value", (raw) => number(raw, 6)],
  }[terms.link];
  return drawn.map((output) => [isSingle(terms) ? name : `${name} of ${output.name}`, text(baseline[output.k])]);
}

function formula(terms, effects) {
  const parts = effects.pairs.length ? "each column and each pair" : "each column";
  const name = predictionName(terms);
  const base =
    "The base is the prediction for a row on which no column has an effect. It need not be the mean of the target.";
  if (terms.link === "log") return `To predict ${name}, multiply the base by a factor for ${parts}. ${base}`;
  if (!hasFactors(terms)) return `To predict ${name}, add to the base an effect for ${parts}. ${base}`;
  if (terms.link === "logit")
    return `To predict ${name}, multiply the base's odds by an odds ratio for ${parts}. ${base}`;
  return `To predict, multiply each class's base probability by its odds ratio for ${parts}, and scale the results to sum to 1. An odds ratio is against the geometric mean of all classes. ${base}`;
}

function rules(terms) {
  const { offset, exposure, pairs, link } = terms;
  const offsetUse = {
    log: `The prediction is multiplied by exp(${offset})`,
    logit: "It is added to the log odds",
  };
  return [
    exposure && `${exposure} is the exposure. The model predicts a rate, and each row counts by its exposure.`,
    offset &&
      `${offset} is an offset, and has no fitted effect. ${offsetUse[link] ?? "It is added to the prediction"}. The base is for an offset of 0, and the comparisons below include each row's own.`,
    ...terms.monotone.map(([name, sign]) => `The prediction never ${sign > 0 ? "falls" : "rises"} as ${name} rises.`),
    ...terms.bands.map(([name, edges]) => `${name} acts in bands, with steps at ${edges.join(", ")}.`),
    pairs?.length === 0 && "No columns act together.",
    pairs?.length > 0 && `Only these columns may act together: ${pairs.map((pair) => pair.join(" × ")).join("; ")}.`,
    terms.has_floor && "A target that was never negative in training is never predicted below 0.",
    terms.has_class_weights &&
      "Class weights steered the fit, so it predicts the heavier classes more often than they occur.",
  ].filter(Boolean);
}
