// Charts, which Observable Plot draws at the width that they have on the page.
import { el, note } from "dpoly/dom.js";
import { number } from "dpoly/format.js";
import { colour, styleAt } from "dpoly/palette.js";

export { colour };

// The element that holds a chart. It redraws when its width or its data change. New data is not drawn while
// the pointer is over the chart, because redrawing would close the tooltip.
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

  // Takes over the data of a freshly built chart element. `update` in dom.js calls this when it keeps the old
  // element.
  adopt({ data, options }) {
    Object.assign(this, { data, options });
    if (!this.matches(":hover") || matchMedia("(hover: none)").matches) this.#draw();
  }

  #draw() {
    const width = this.clientWidth;
    const wanted = JSON.stringify([width, this.data]);
    if (!width || wanted === this.#drawn) return;
    this.#drawn = wanted;
    const usual = { width, height: 210, marginTop: 10, style: { fontSize: "11px" } };
    this.replaceChildren(...[this.options(width)].flat().map((options) => Plot.plot({ ...usual, ...options })));
  }
}
customElements.define("dpoly-chart", Chart);

// A chart with a title and a legend. `options(width)` returns Plot's options, or a list of them for plots
// stacked vertically. The chart is redrawn when `data` changes, so `data` must identify everything that the
// options depend on. Each of `labels` is a legend entry, with a `label` and the `position` of its style in
// the palette. `key` is any further content for the legend.
export function figure(title, data, options, { labels = [], kind, key } = {}) {
  const chart = Object.assign(el("dpoly-chart", { role: "img", "aria-label": [title].flat()[0] }), { data, options });
  const entry = (each) => each && el("span", {}, swatch(each.position), each.label);
  return el(
    "figure",
    { class: kind },
    el("h3", {}, title),
    chart,
    el("div", { class: "legend" }, labels.map(entry), key),
  );
}

export function swatch(position) {
  const { colour, dash, symbol } = styleAt(position);
  const svg = d3.create("svg").attr("width", 34).attr("height", 10).attr("aria-hidden", true);
  svg.append("path").attr("d", "M0,5H22").attr("stroke", colour).attr("stroke-dasharray", dash);
  svg.append("path").attr("d", d3.symbol(symbol, 30)()).attr("transform", "translate(29,5)").attr("fill", colour);
  return svg.node();
}

// `stroke` gives the options of a line, and `dots` a mark of dots, in the palette's style number `position`.
export const stroke = (position) => ({ stroke: styleAt(position).colour, strokeDasharray: styleAt(position).dash });

export function dots(points, position, { colour = styleAt(position).colour, ...options }) {
  return Plot.dot(points, {
    r: 2.6,
    symbol: styleAt(position).symbol,
    fill: colour,
    stroke: colour,
    strokeWidth: 1,
    ...options,
  });
}

// The options of a linear axis whose tick labels have enough digits to differ. `length` is the number of
// characters in the longest label.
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

// The options of an axis for multiplicative effects. Positions are the factors' natural logarithms, and ticks
// are labelled with the factors themselves. The axis always includes the factor 1.
export function factorAxis(logarithms) {
  const [low, high] = d3.extent([-0.001, 0.001, ...logarithms]);
  const domain = [low - (high - low) / 30, high + (high - low) / 30];
  const [least, most] = domain.map(Math.exp);
  const powers = d3.range(Math.floor(low / Math.LN10), high / Math.LN10 + 1);
  const within = (factors) => factors.filter((factor) => factor >= least && factor <= most);
  const rounds = [[1, 1.5, 2, 3, 5, 7], [1, 2, 5], [1, 3], [1]].map((steps) =>
    within(powers.flatMap((power) => steps.map((step) => step * 10 ** power))),
  );
  const sparse = within(
    powers.filter((power) => power % Math.ceil(powers.length / 6) === 0).map((power) => 10 ** power),
  );
  const factors = most / least < 4 ? d3.ticks(least, most, 5) : (rounds.find((each) => each.length <= 7) ?? sparse);
  const tickFormat = (tick) => number(Math.exp(tick), 5).replace(/\.0+e/, "e");
  const ticks = factors.map(Math.log);
  return { domain, ticks, tickFormat, length: d3.max(ticks, (tick) => tickFormat(tick).length) };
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

export const tips = (points, title, channels = { x: "x", y: "y" }) =>
  Plot.tip(points, Plot.pointer({ ...channels, title, lineWidth: 26 }));

// A line chart. Each of `series` has a `label` and `points`, which have x, y and optionally a tooltip `text`.
// A `rejected` point is drawn hollow and left off the line, and a `chosen` point is ringed. A series takes
// the palette's style number `position`, which defaults to its index in the list.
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
          { x: "x", y: "y", ...stroke(positions[i]) },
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
