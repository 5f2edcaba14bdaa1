// The colours, dashes and symbols that tell series apart.

const COLOURS = 8;
const DASHES = [null, "6 3", "2 2", "9 3 2 3", "14 4"];
const SYMBOLS = [d3.symbolCircle, d3.symbolSquare, d3.symbolTriangle, d3.symbolDiamond, d3.symbolCross];

export const colour = (i) => `var(--c${i % COLOURS})`;

// The style number `position`, counted from 0: a CSS `colour`, an SVG `dash` array (null for a solid line)
// and a `symbol`. A class uses its index among all of the model's classes, so its style does not depend on
// which other classes are drawn.
export const styleAt = (position) => ({
  colour: colour(position),
  dash: DASHES[Math.floor(position / COLOURS) % DASHES.length],
  symbol: SYMBOLS[Math.floor(position / COLOURS) % SYMBOLS.length],
});
