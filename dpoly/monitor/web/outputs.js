// Which of a model's outputs the reader has chosen to draw. One choice holds for every chart of the report.
import { swatch } from "dpoly/chart.js";
import { choice } from "dpoly/choices.js";
import { drawnClasses, FIRST_DRAWN } from "dpoly/classes.js";
import { el } from "dpoly/dom.js";
import { tickBox } from "dpoly/table.js";

// The outputs that the reader has chosen to draw. Each has a `name`, its index `k` among the outputs, the
// `position` of its style in the palette, and a `label` if the model has several outputs.
export function drawnOutputs({ terms, breakdown }) {
  const all = terms.outputs.map((output, k) => ({ ...output, k }));
  if (all.length === 1) return all;
  const ticked = breakdown?.classes && new Set(drawnClasses(breakdown).map((c) => c.name));
  return all
    .filter(({ name, k }) => (ticked ? ticked.has(name) : choice(`draw ${name}`, k < FIRST_DRAWN)))
    .map((output) => ({ ...output, label: output.name }));
}

export function outputPicker(terms, drawn) {
  if (terms.outputs.length === 1) return null;
  const amounts = terms.quantiles.length > 1 ? "Quantiles" : "Targets";
  const noun = { classify: "Classes", multilabel: "Labels" }[terms.task] ?? amounts;
  const box = ({ name, position }, k) =>
    el(
      "label",
      {},
      tickBox(
        `draw ${name}`,
        name,
        drawn.some((output) => output.k === k),
      ),
      swatch(position),
      name,
    );
  return el(
    "fieldset",
    { class: "picker legend" },
    el("legend", {}, `${noun} to draw in all charts: ${drawn.length} of ${terms.outputs.length}`),
    terms.outputs.map(box),
  );
}
