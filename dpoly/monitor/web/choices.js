// The reader's choices on the page: how tables are sorted, which checkboxes are ticked, and which sections are open.
// Each control names its choice in a data attribute. The checkboxes' states are also kept in the URL's fragment, after
// the id of any element that the URL links to: `#run-ID&draw+NAME=1&draw+OTHER=0`.
import { el } from "dpoly/dom.js";

const choices = new Map();
let ticks = new Map();
let target = "";

export const choice = (name, otherwise) => ticks.get(name) ?? choices.get(name) ?? otherwise;

// A collapsible section, whose `content()` is built only while it is open. `otherwise` tells whether it is
// open until the reader chooses. `scope` distinguishes it from other sections with the same title.
export function folded(scope, title, otherwise, content, remark) {
  const open = choice(`${scope} ${title}`, otherwise);
  return el(
    "details",
    { open, "data-key": title },
    el("summary", { "data-open": `${scope} ${title}` }, title, remark),
    open && content(),
  );
}

// Reads the checkboxes' states and the linked element from the URL's fragment. A fragment without such
// states, as in a link to a run, leaves the checkboxes as they are.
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

// Scrolls to the element that the URL links to. The browser does not do so itself if checkbox states follow
// the id in the fragment, or if the element is created after the page has loaded.
export const scrollToTarget = () => document.getElementById(target)?.scrollIntoView();

// Listens for clicks and URL changes that alter a choice, and calls `redraw` after each.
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
