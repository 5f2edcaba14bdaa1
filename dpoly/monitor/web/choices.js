// What the reader has sorted, ticked and opened. Elements name their choice in a data attribute.

const choices = new Map();

export const choice = (name, otherwise) => choices.get(name) ?? otherwise;

// Calls `redraw` after each choice.
export function listen(root, redraw) {
  const choose = (name, value) => {
    choices.set(name, value);
    redraw();
  };
  root.addEventListener("click", (event) => {
    const { table, column, tick, open } = event.target.dataset ?? {};
    if (table) choose(table, { column, descending: choice(table)?.column === column && !choice(table).descending });
    if (tick) choose(tick, event.target.checked);
    if (open) {
      event.preventDefault();
      choose(open, !event.target.parentElement.open);
    }
  });
}
