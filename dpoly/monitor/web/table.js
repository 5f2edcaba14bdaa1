// Tables that can be sorted.
import { choice } from "dpoly/choices.js";
import { el } from "dpoly/dom.js";

// A column has a `name`, the `value` of a row to sort by, and perhaps how to `show` that. Unknown values come last.
// If a column `ranks`, its lowest value is the best. If it gives each row a `group`, rows are sorted within their groups.
// Only a table with a `name` can be sorted.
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
