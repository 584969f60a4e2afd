/** A chart of buckets. One series is drawn as bars, and several as lines, because not every metric can be stacked. */

import { h } from "./dom.js";

export const COLORS = 8;

/** @param {string} name */
function color(name) {
  return getComputedStyle(document.body).getPropertyValue(`--${name}`);
}

/**
 * @param {object} about
 * @param {string} about.title
 * @param {string[]} about.buckets Their starts, in ISO 8601.
 * @param {string} about.zone
 * @param {Series[]} about.series
 * @param {(bucket: number, series: number) => string} about.describe
 * @param {(first: number, last: number) => void} about.zoom Gets the buckets that were dragged over.
 */
export function chart({ title, buckets, zone, series, describe, zoom }) {
  const times = buckets.map((each) => Date.parse(each) / 1000);
  const half = (times.length > 1 ? (times[times.length - 1] - times[0]) / (times.length - 1) : 3600) / 2;
  const hasBars = series.filter((each) => !each.dashed).length === 1;
  const readout = h("span", { class: "note" }, "Drag to zoom");
  const canvas = h("div", { class: "chart", role: "img", "aria-label": `Chart of ${title}` });
  const axis = { stroke: color("faint"), grid: { stroke: color("line"), width: 1 }, ticks: { show: false } };
  const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
  const bars = uPlot.paths.bars({ size: [0.85, 80] });
  let [nearest, hasDragged] = [0, false];

  /** @param {Loose} plot */
  function onCursor(plot) {
    const { idx, top } = plot.cursor;
    if (idx === null) return;
    const gaps = series.map(({ values }) =>
      values[idx] === null ? 1e9 : Math.abs(plot.valToPos(values[idx], "y") - top),
    );
    nearest = gaps.indexOf(Math.min(...gaps));
    readout.textContent = describe(idx, nearest);
  }

  /** @param {Loose} plot */
  function onSelect(plot) {
    const { left, width } = plot.select;
    hasDragged = width > 4;
    if (hasDragged) zoom(plot.posToIdx(left), plot.posToIdx(left + width));
  }

  const options = {
    height: 240,
    legend: { show: false },
    cursor: { y: false, drag: { setScale: false } },
    tzDate: (/** @type {number} */ at) => uPlot.tzDate(new Date(at * 1000), zone),
    fmtDate: (/** @type {string} */ template) =>
      uPlot.fmtDate(
        template
          .replace("{M}/{D}/{YY}", "{M}/{D}")
          .replace("{M}/{D}", "{MMM} {D}")
          .replace(/\{h\}(:\{mm\})?(:\{ss\})?\{aa\}/, "{HH}:{mm}$2"),
      ),
    scales: {
      x: { range: [times[0] - half, times[times.length - 1] + half] },
      y: {
        range: (/** @type {Loose[]} */ ...[, low, high]) => [Math.min(low ?? 0, 0), Math.max(high ?? 0, 0) * 1.08 || 1],
      },
    },
    axes: [
      {
        ...axis,
        grid: { show: false },
        space: (/** @type {Loose} */ plot) => Math.max(70, (0.9 * (plot.width - 80)) / times.length),
      },
      { ...axis, values: (/** @type {Loose[]} */ ...[, ticks]) => ticks.map(compact.format) },
    ],
    series: [
      {},
      ...series.map((each) => {
        const stroke = color(`series-${each.color % COLORS}`);
        if (each.dashed)
          return { stroke: hasBars ? color("faint") : stroke, width: 1.5, dash: [4, 4], points: { show: false } };
        return hasBars ? { fill: stroke, width: 0, paths: bars, points: { show: false } } : { stroke, width: 2 };
      }),
    ],
    hooks: { setCursor: [onCursor], setSelect: [onSelect] },
  };
  /** @type {Loose} */
  let plot;
  const resizing = new ResizeObserver(() => {
    const width = canvas.clientWidth;
    if (!canvas.isConnected) {
      resizing.disconnect();
      plot?.destroy();
    } else if (plot) {
      plot.setSize({ width, height: options.height });
    } else {
      plot = new uPlot({ ...options, width }, [times, ...series.map((each) => each.values)], canvas);
      plot.over.addEventListener("click", () => hasDragged || series[nearest].pick?.());
    }
  });
  resizing.observe(canvas);
  return h("figure", {}, h("figcaption", {}, h("h2", {}, title), readout), canvas);
}
