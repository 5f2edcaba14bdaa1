// The text for a run that ended early: how far it got, and what it saved.
import { el } from "dpoly/dom.js";
import { count, percent } from "dpoly/format.js";

export const isCutOff = (run) => !["running", "finished"].includes(run.status);

// Whether the run ended early without saving its output. A fit writes its report only after saving its model,
// so one that ended while writing the report does have its output.
export const lacksOutput = (run) => isCutOff(run) && run.activity !== "writing the report";

// Whether contact with the run was lost. It then could not report its own end, and may have continued after
// its last update.
const fellSilent = (run) => ["lost", "driver lost"].includes(run.status);

export const ending = (run) =>
  el("p", { class: "ending", "data-key": "ending" }, [howFar(run), ...saved(run)].filter(Boolean).join(" "));

function howFar(run) {
  const step = run.records.at(-1)?.step;
  const parts = [
    `${fellSilent(run) ? "It was last heard from" : "It stopped"} while ${run.activity}`,
    run.command !== "train" && run.detail && `at ${run.detail}`,
    run.stage > 0 && !run.result && `in stage ${run.stage} of ${run.stages}`,
    step > 0 && `after step ${count(step)}`,
    run.progress > 0 && !run.result && `with about ${percent(run.progress, 0)} of the work done`,
  ];
  return `${parts.filter(Boolean).join(", ")}.`;
}

function saved(run) {
  const { command, output, notes } = run;
  if (!lacksOutput(run)) return [`The model is in ${output}.`, !fellSilent(run) && "The report was not written."];
  const [subject, was] = fellSilent(run) ? ["By then, the", "had not been"] : ["The", "was not"];
  if (!["train", "vca"].includes(command)) return [output && `${subject} output ${output} ${was} completed.`, ...notes];
  if (!output) return [!fellSilent(run) && "The fit gave no model.", ...notes];
  return [`${subject} model ${was} saved to ${output}.`, command === "train" && checkpoint(run), ...notes];
}

// A sentence about the run's checkpoint. It is left out if the run's notes already say that a checkpoint was
// saved, or could not be saved, when the fit stopped.
function checkpoint(run) {
  if (run.notes.some((note) => note.includes("checkpoint"))) return null;
  if (run.checkpoint) return `Any checkpoint that it wrote is in ${run.checkpoint}.`;
  return !fellSilent(run) && "No checkpoint was written.";
}
