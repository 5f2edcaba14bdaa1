// The page's entry point. If a finished run is embedded in the page, it shows that run's report. Otherwise it
// shows the scheduler's runs, and keeps them up to date.
import { card, isFit, isOngoing } from "dpoly/card.js";
import { listen, scrollToTarget } from "dpoly/choices.js";
import { note, update } from "dpoly/dom.js";
import { follow } from "dpoly/feed.js";
import { report } from "dpoly/report.js";
import { overview } from "dpoly/runs.js";

const main = document.querySelector("main");
const finished = JSON.parse(document.getElementById("run").textContent);
let runs = [];

function dashboard() {
  if (!runs.length) return [note("No run has used this cluster yet.")];
  return [overview(runs), ...runs.map((run) => card(run, isOngoing(run) || run === runs.find(isFit)))];
}

const redraw = () => update(main, finished ? report(finished) : dashboard());
listen(main, redraw);

if (finished) {
  document.title = `dpoly: ${finished.name}`;
  redraw();
} else {
  document.querySelector("nav").hidden = false;
  follow((news, message) => {
    const areFirst = !runs.length;
    runs = news;
    update(document.getElementById("connection"), message ? [new Text(message)] : []);
    redraw();
    if (areFirst) scrollToTarget();
  });
}
