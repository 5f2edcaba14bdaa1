// The colours and dashes that tell series apart.

const COLOURS = 8;
const DASHES = [null, "6 3", "2 2", "9 3 2 3", "14 4"];

export const colour = (i) => `var(--c${i % COLOURS})`;

// The CSS `colour` and the SVG `dash` array, which is null for a solid line, of the series at a position from 0.
// A class's position is that among all of the model's classes, so its style does not depend on which others are drawn.
export const styleAt = (position) => ({
  colour: colour(position),
  dash: DASHES[Math.floor(position / COLOURS) % DASHES.length],
});
