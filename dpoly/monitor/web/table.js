// Tables that can be sorted.
import { choice } from "dpoly/choices.js";
import { el } from "dpoly/dom.js";

// A column has a `name`, the `value` of a row to sort by, and perhaps how to `show` that. Unknown values come last.
// Only a table with a `name` can be sorted.
export function table(name, columns, rows, keyOf) {
  const { column, descending } = choice(name, {});
  const by = columns.find((each) => each.name === column);
  const order = descending ? d3.descending : d3.ascending;
  const sorted = by
    ? d3.sort(rows, (a, b) => (by.value(a) === null) - (by.value(b) === null) || order(by.value(a), by.value(b)))
    : rows;
  const heading = (each) =>
    el(
      "th",
      { scope: "col", "data-key": each.name, "aria-sort": each === by && (descending ? "descending" : "ascending") },
      name ? el("button", { type: "button", "data-table": name, "data-column": each.name }, each.name) : each.name,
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
        sorted.map((row) =>
          el(
            "tr",
            { "data-key": keyOf?.(row) },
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
