// The sections of a report.
import { card } from "dpoly/card.js";
import { classParts } from "dpoly/classes.js";
import { el, figures, note } from "dpoly/dom.js";
import { effectSections } from "dpoly/effects.js";
import { count, scoreName, scoreText } from "dpoly/format.js";
import { targetParts } from "dpoly/targets.js";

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
  return [card(run, true), validationSection(run), ...(run.effects ? effectSections(run.effects) : [])].filter(Boolean);
}

function validationSection({ validation, breakdown, settings }) {
  if (!breakdown)
    return el(
      "section",
      { class: "note" },
      "No rows were scored for this report: they could not be split, time ran out, or --no-score was given.",
    );
  const weighted = validation.weighted ? ", weighted" : "";
  const { classes, targets, confusion } = breakdown;
  const remarks = [
    validation.method,
    weighted && "Scores marked as weighted count each row by its weight. Counts are of rows.",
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
    targets ? targetParts(targets, weighted) : classParts(breakdown, weighted),
  );
}
