// How far a run got that ended before it had finished, and what it saved.
import { el } from "dpoly/dom.js";
import { count, percent } from "dpoly/format.js";

export const isCutOff = (run) => !["running", "finished"].includes(run.status);

// A fit writes its report only once its model is saved.
export const lacksOutput = (run) => isCutOff(run) && run.activity !== "writing the report";

// Such a run could not report its own end, and may have gone on after its last news.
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

// A fit that saves a checkpoint as it stops, or fails to, says so in a note of its own.
function checkpoint(run) {
  if (run.notes.some((note) => note.includes("checkpoint"))) return null;
  if (run.checkpoint) return `Any checkpoint that it wrote is in ${run.checkpoint}.`;
  return !fellSilent(run) && "No checkpoint was written.";
}
