// Tables that can be sorted.
import { choice } from "dpoly/choices.js";
import { el } from "dpoly/dom.js";

// Builds a table, which the reader can sort if it has a `name`. Each of `columns` has:
// - `name`: its heading.
// - `value(row)`: the value to sort by. Rows whose value is null come last.
// - `show(value, row)`, optional: the cell's content.
// - `ranks`, optional: true if the lowest value is the best, so that the heading says "best first".
// - `group(row)`, optional: a key by which rows are grouped, and then sorted within each group.
export function table(name, columns, rows, keyOf) {
  const { column, descending } = choice(name, {});
  const by = columns.find((each) => each.name === column);
  const order = descending ? d3.descending : d3.ascending;
  const groupOf = (row) => (by?.group && by.value(row) !== null ? by.group(row) : "");
  const compare = (a, b) =>
    (by.value(a) === null) - (by.value(b) === null) ||
    d3.ascending(groupOf(a), groupOf(b)) ||
    order(by.value(a), by.value(b));
  const sorted = by ? d3.sort(rows, compare) : rows;
  const direction = by?.ranks ? "other" : descending ? "descending" : "ascending";
  const heading = (each) =>
    el(
      "th",
      { scope: "col", "data-key": each.name, "aria-sort": each === by && direction },
      name ? el("button", { type: "button", "data-table": name, "data-column": each.name }, each.name) : each.name,
      each === by && by.ranks && (descending ? " (worst first)" : " (best first)"),
    );
  const cell = (row, { name, value, show = (x) => x, wraps }) =>
    el("td", { "data-key": name, "data-label": name, class: wraps && "wraps" }, show(value(row), row));
  return el(
    "div",
    { class: "listing" },
    el(
      "table",
      { "aria-label": name },
      el("thead", {}, el("tr", {}, columns.map(heading))),
      el(
        "tbody",
        {},
        sorted.map((row, i) =>
          el(
            "tr",
            { "data-key": keyOf?.(row), class: i > 0 && groupOf(row) !== groupOf(sorted[i - 1]) && "new-group" },
            columns.map((each) => cell(row, each)),
          ),
        ),
      ),
    ),
  );
}

export function tickBox(name, label, checked, disabled = false) {
  return el("input", { type: "checkbox", "data-tick": name, "aria-label": `Draw ${label}`, checked, disabled });
}
