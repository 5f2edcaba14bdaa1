// Charts, which Observable Plot draws at the width that they have on the page.
import { el, note } from "dpoly/dom.js";
import { number } from "dpoly/format.js";
import { colour, styleAt } from "dpoly/palette.js";

export { colour };

// It is drawn again when its width or its data change, but not under the pointer, which would lose its tip.
class Chart extends HTMLElement {
  #observer = new ResizeObserver(() => requestAnimationFrame(() => this.#draw()));
  #drawn;

  connectedCallback() {
    this.#observer.observe(this);
    this.onpointerleave = () => this.#draw();
  }

  disconnectedCallback() {
    this.#observer.disconnect();
  }

  adopt({ data, options }) {
    Object.assign(this, { data, options });
    if (!this.matches(":hover") || matchMedia("(hover: none)").matches) this.#draw();
  }

  #draw() {
    const width = this.clientWidth;
    const wanted = JSON.stringify([width, this.data]);
    if (!width || wanted === this.#drawn) return;
    this.#drawn = wanted;
    this.replaceChildren(
      Plot.plot({ width, height: 210, marginTop: 10, style: { fontSize: "11px" }, ...this.options(width) }),
    );
  }
}
customElements.define("dpoly-chart", Chart);

// `options(width)` gives Plot's options, and `data` is all that they depend on. Each of `labels` is a text, which
// has the style of its place in the list, or a `label` with the `position` of its style.
export function figure(title, data, options, { labels = [], kind } = {}) {
  const chart = Object.assign(el("dpoly-chart", { role: "img", "aria-label": [title].flat()[0] }), { data, options });
  const entry = (each, i) => each && el("span", {}, swatch(each.position ?? i), each.label ?? each);
  return el("figure", { class: kind }, el("h3", {}, title), chart, el("div", { class: "legend" }, labels.map(entry)));
}

function swatch(position) {
  const { colour, dash } = styleAt(position);
  const svg = d3.create("svg").attr("width", 24).attr("height", 4).attr("aria-hidden", true);
  svg.append("path").attr("d", "M0,2H24").attr("stroke", colour).attr("stroke-dasharray", dash);
  return svg.node();
}

// A linear axis whose labels have enough digits to differ, and the length of the longest.
export function axis(values, { zero = false, domain, percentages = false } = {}) {
  let [low, high] = domain ?? d3.extent(zero ? [0, ...values] : values);
  if (low === high)
    [low, high] = zero ? [0, 1] : [low - (Math.abs(low) / 100 || 1), high + (Math.abs(high) / 100 || 1)];
  const scale = d3.scaleLinear().domain([low, high]).nice(5);
  const size = Math.max(Math.abs(low), Math.abs(high));
  const format = scale.tickFormat(5, percentages ? "%" : size >= 1e5 ? "s" : size < 1e-3 ? "~e" : ",f");
  const tickFormat = (tick) => (tick === 0 ? "0" : format(tick));
  const length = d3.max(scale.ticks(5), (tick) => tickFormat(tick).length);
  return { domain: scale.domain(), ticks: scale.ticks(5), tickFormat, length };
}

function logAxis(values) {
  const [low, high] = d3.extent(values, Math.log10);
  const powers = d3.range(Math.floor(low), Math.floor(high) + 2).map((power) => 10 ** power);
  const ticks = powers.filter((_, i) => i % Math.ceil(powers.length / 6) === 0);
  return { type: "log", domain: d3.extent(powers), ticks, tickFormat: (x) => number(x, 2), length: 6 };
}

export function frame(x, y, xLabel, yLabel) {
  return {
    marginLeft: (yLabel ? 32 : 16) + 7 * y.length,
    marginRight: 8 + 3 * x.length,
    marginBottom: 36,
    x: {
      ...x,
      ticks: x.ticks.filter((_, i) => x.ticks.length * x.length < 30 || i % 2 === 0),
      label: xLabel,
      labelAnchor: "center",
      labelArrow: false,
    },
    y: { ...y, label: yLabel ?? null, labelAnchor: "center", labelArrow: false, grid: true },
  };
}

export const tips = (points, title) => Plot.tip(points, Plot.pointer({ x: "x", y: "y", title, lineWidth: 26 }));

// Each of `series` has a `label` and `points`, with x, y and perhaps a `text`. A point may be `rejected` or `chosen`.
// A series has the style of its `position`, or else of its place in the list.
export function lines(
  title,
  series,
  { xLabel = "seconds", yLabel, x = { zero: true }, y = {}, dots = true, diagonal, empty } = {},
) {
  const positions = series.map(({ position }, i) => position ?? i);
  const styles = positions.map(styleAt);
  const each = series.map(({ label, points }, i) =>
    points.filter((p) => p.y !== null && (!y.log || p.y > 0)).map((p) => ({ ...p, label, colour: styles[i].colour })),
  );
  const all = each.flat();
  if (!all.length) return el("figure", {}, el("h3", {}, title), note(empty ?? "No step has given this figure."));
  const shown = (value, options) => (options.percentages ? `${number(100 * value)}%` : number(value));
  const tip = (p) =>
    [p.label, `${yLabel ?? title}: ${shown(p.y, y)}`, `${xLabel}: ${shown(p.x, x)}`, p.text].filter(Boolean).join("\n");
  const chosen = all.filter((p) => p.chosen);
  const options = () => ({
    ...frame(
      axis(
        all.map((p) => p.x),
        x,
      ),
      y.log
        ? logAxis(all.map((p) => p.y))
        : axis(
            all.map((p) => p.y),
            y,
          ),
      xLabel,
      yLabel,
    ),
    marks: [
      diagonal &&
        Plot.line(
          diagonal.map((value) => [value, value]),
          { strokeDasharray: "3 3", strokeWidth: 1 },
        ),
      each.map((points, i) =>
        Plot.line(
          points.filter((p) => !p.rejected),
          { x: "x", y: "y", stroke: styles[i].colour, strokeDasharray: styles[i].dash },
        ),
      ),
      dots &&
        Plot.dot(all, {
          x: "x",
          y: "y",
          r: 2.4,
          stroke: "colour",
          fill: (p) => (p.rejected ? "var(--card)" : p.colour),
        }),
      Plot.dot(chosen, { x: "x", y: "y", r: 6.5, stroke: "var(--ink)", className: "chosen" }),
      series.length === 1 &&
        Plot.text(chosen, { x: "x", y: "y", text: () => "chosen", dy: 16, dx: -8, fill: "var(--ink)" }),
      tips(all, tip),
    ].filter(Boolean),
    color: { type: "identity" },
  });
  const labels = series.map(({ label }, i) => each[i].length > 0 && label && { label, position: positions[i] });
  return figure(title, all, options, { labels });
}
