// The sections of a report.
import { card } from "dpoly/card.js";
import { classParts } from "dpoly/classes.js";
import { bandSection, layerSection, liftSection } from "dpoly/comparison.js";
import { el, figures, note } from "dpoly/dom.js";
import { effectSection } from "dpoly/effects.js";
import { count, scoreName, scoreText } from "dpoly/format.js";
import { drawnOutputs } from "dpoly/outputs.js";
import { pairSection } from "dpoly/pairs.js";
import { targetParts } from "dpoly/targets.js";
import { modelSection, rowsText, weightName } from "dpoly/terms.js";

const SCORES = [
  "accuracy",
  "label_accuracy",
  "auc",
  "precision",
  "recall",
  "average_precision",
  "log_loss",
  "r2",
  "rmse",
  "deviance",
  "pinball",
];

export function report(run) {
  const { terms, effects, comparison } = run;
  const drawn = drawnOutputs(run);
  return [
    card(run, false),
    validationSection(run),
    liftSection(terms, comparison, drawn),
    comparison.layers && layerSection(comparison),
    modelSection(terms, effects, drawn),
    effects && effectSection(terms, effects, drawn),
    effects?.pairs.length > 0 && drawn.length > 0 && pairSection(terms, effects.pairs, drawn),
    effects && bandSection(terms, comparison, effects.curves, drawn),
  ].filter(Boolean);
}

function validationSection({ validation, breakdown, settings, terms }) {
  if (!breakdown)
    return el(
      "section",
      { class: "note" },
      "No rows were scored for this report: they could not be split, time ran out, or --no-score was given.",
    );
  const weighted = validation.weighted ? ", weighted" : "";
  const { classes, targets, confusion } = breakdown;
  const remarks = [
    `Computed on ${rowsText(validation.rows, breakdown.total, "validation")}.`,
    validation.method,
    weighted && `Scores marked as weighted count each row by its ${weightName(terms) ?? "weight"}. Counts are of rows.`,
    settings.class_weight &&
      "The class weights steered the fit, and do not weigh these scores. A class of weight 0 is left out.",
    confusion &&
      classes.length === 2 &&
      `Precision, recall and average precision are those of the class ${classes[1].name}.`,
    classes &&
      (classes.length > 2 || !confusion) &&
      `AUC, precision, recall and average precision are means over the ${confusion ? "classes" : "labels"}.`,
    classes?.length > 2 &&
      classes.some((c) => c.precision === null || c.recall === null) &&
      "In the means, a precision or recall that is unknown counts as 0, as in scikit-learn.",
    targets?.length > 1 && "R² is the mean of the targets' own, and RMSE is over all of them.",
  ];
  const scores = SCORES.map((key) => [scoreName(key) + weighted, scoreText(key, validation[key])]);
  return el(
    "section",
    { "data-key": "validation" },
    el("h2", {}, "Validation"),
    note(remarks.filter(Boolean).join(" ")),
    figures([["rows", count(validation.rows)], ...scores]),
    targets ? targetParts(breakdown, terms, weighted) : classParts(breakdown, weighted),
  );
}
