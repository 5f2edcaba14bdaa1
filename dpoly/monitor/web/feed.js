// Polling the scheduler for its runs, and saying so when the scheduler cannot be reached.
import { isOngoing } from "dpoly/card.js";
import { duration } from "dpoly/format.js";

// A request fails if it gets no answer in ANSWER_MS milliseconds, and is retried after RETRY_MS milliseconds.
const ANSWER_MS = 4000;
const RETRY_MS = 1000;
const NO_PAGE =
  "The scheduler answers, but has no dpoly page yet. It was probably restarted, and gets one with its first run.";

// Polls forever, and calls `show(runs, message)` after each attempt. `message` describes any connection
// problem. If the scheduler is restarted, the runs of the earlier one stay in the list.
export async function follow(show) {
  let [current, earlier, scheduler, closing, heard] = [[], [], null, false, performance.now()];
  const retire = () => {
    const ended = current.map((run) => (isOngoing(run) ? { ...run, status: "lost", state: "lost" } : run));
    [current, earlier] = [[], [...ended, ...earlier]];
  };
  for (;;) {
    const answer = await ask(current.filter((run) => !isOngoing(run) && run.status !== "driver lost"));
    if (answer?.runs) {
      if (answer.scheduler !== scheduler) retire();
      const known = new Map([...earlier, ...current].map((run) => [run.id, run]));
      current = answer.runs.map((run) => (run.status ? run : known.get(run.id)));
      earlier = earlier.filter((run) => !current.some(({ id }) => id === run.id));
      [scheduler, closing, heard] = [answer.scheduler, answer.closing, performance.now()];
      show([...current, ...earlier], "");
      continue;
    }
    if (answer || closing) retire();
    const silence = (performance.now() - heard) / 1000;
    const unsure = current.map((run) =>
      isOngoing(run) ? { ...run, state: "unknown", silent_seconds: run.silent_seconds + silence } : run,
    );
    const gone = closing
      ? "The cluster has shut down. These are its runs."
      : `The scheduler has not answered for ${duration(silence)}. These are its last figures.`;
    show([...unsure, ...earlier], answer ? NO_PAGE : gone);
    await new Promise((resolve) => setTimeout(resolve, RETRY_MS));
  }
}

// Fetches runs.json, in which the `known` runs come back as ids only. Returns its content, an empty object if
// the server has no such page, or null if the request fails.
async function ask(known) {
  try {
    const response = await fetch(`dpoly/runs.json?paced=1&known=${known.map((run) => run.id)}`, {
      signal: AbortSignal.timeout(ANSWER_MS),
    });
    return response.ok ? await response.json() : response.status === 404 ? {} : null;
  } catch {
    return null;
  }
}
