// What the reader has sorted, ticked and opened. Elements name their choice in a data attribute.
// Ticks are kept in the address, after the id of any element that it points to: `#run-ID&draw+NAME=1&draw+OTHER=0`.
import { el } from "dpoly/dom.js";

const choices = new Map();
let ticks = new Map();
let target = "";

export const choice = (name, otherwise) => ticks.get(name) ?? choices.get(name) ?? otherwise;

// A part that the reader can open, and that is drawn only then. `scope` tells it from others with the same title.
export function folded(scope, title, otherwise, content, remark) {
  const open = choice(`${scope} ${title}`, otherwise);
  return el(
    "details",
    { open, "data-key": title },
    el("summary", { "data-open": `${scope} ${title}` }, title, remark),
    open && content(),
  );
}

// An address without ticks, such as a link to a run, leaves the present ones as they are.
function readAddress() {
  const parts = [...new URLSearchParams(location.hash.slice(1))];
  const given = parts.filter(([, value]) => value === "0" || value === "1");
  target = parts.find(([, value]) => value === "")?.[0] ?? "";
  if (given.length) ticks = new Map(given.map(([name, value]) => [name, value === "1"]));
}

function writeAddress() {
  if (!ticks.size) return;
  const given = new URLSearchParams([...ticks].map(([name, isTicked]) => [name, Number(isTicked)]));
  history.replaceState(null, "", `#${target && `${encodeURIComponent(target)}&`}${given}`);
}

// The browser does not find the element by itself if ticks follow its id, or if it is drawn after the page has loaded.
export const scrollToTarget = () => document.getElementById(target)?.scrollIntoView();

// Calls `redraw` after each choice.
export function listen(root, redraw) {
  const choose = (name, value) => {
    choices.set(name, value);
    redraw();
  };
  readAddress();
  addEventListener("hashchange", () => {
    readAddress();
    writeAddress();
    redraw();
    scrollToTarget();
  });
  root.addEventListener("click", (event) => {
    const { table, column, tick, open } = event.target.dataset ?? {};
    if (table) choose(table, { column, descending: choice(table)?.column === column && !choice(table).descending });
    if (tick) {
      ticks.set(tick, event.target.checked);
      redraw();
      writeAddress();
    }
    if (open) {
      event.preventDefault();
      choose(open, !event.target.parentElement.open);
    }
  });
}
