// Building and updating DOM elements. All text is inserted as text nodes, so names and labels from the data
// are never parsed as HTML.

export function el(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null && value !== undefined && value !== false) node.setAttribute(name, value === true ? "" : value);
  }
  node.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return node;
}

export const note = (...text) => el("p", { class: "note" }, text);

// A definition list of [name, value] entries. An entry whose value is null or undefined is left out.
export function figures(entries, kind) {
  const known = entries.filter(([, value]) => value !== null && value !== undefined);
  return el(
    "dl",
    { class: kind },
    known.map(([name, value]) => el("div", { "data-key": name }, el("dt", {}, name), el("dd", {}, value))),
  );
}

const keyOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;

// Makes the children of `parent` match `children`. An existing node with the same tag and `data-key` is
// patched in place, so that it keeps its focus and its selected text.
export function update(parent, children) {
  const spare = new Map();
  for (const node of parent.childNodes) spare.set(keyOf(node), [...(spare.get(keyOf(node)) ?? []), node]);
  const wanted = children.map((child) => {
    const old = spare.get(keyOf(child))?.shift();
    return old ? patched(old, child) : child;
  });
  for (const node of [...spare.values()].flat()) node.remove();
  const focused = document.activeElement;
  wanted.forEach((node, i) => {
    if (parent.childNodes[i] !== node) parent.insertBefore(node, parent.childNodes[i] ?? null);
  });
  if (focused !== document.activeElement) focused?.focus({ preventScroll: true });
}

function patched(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return old;
  }
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    else if (old.getAttribute(name) !== fresh.getAttribute(name)) old.setAttribute(name, fresh.getAttribute(name));
  }
  if (old.nodeName === "INPUT") old.checked = fresh.checked;
  if (old.adopt) old.adopt(fresh);
  else update(old, [...fresh.childNodes]);
  return old;
}
