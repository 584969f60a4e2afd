/** Logs: a search, its histogram, counts by field, and its lines. */

import { get, go } from "./address.js";
import { call } from "./api.js";
import { chart } from "./chart.js";
import { button, choice, facts, grid, h, labelled, note, openDialog, panel, toggle, warnings } from "./dom.js";
import { amount, hoursBetween, moment, text } from "./format.js";
import { chosenRange, rangeControls } from "./range.js";

const USUAL_RANGE = "24h";
const STEPS = [1, 10, 60, 300, 900, 3600, 6 * 3600, 86_400, 7 * 86_400];

/**
 * @param {string} field
 * @param {string | null} value
 */
function narrowTo(field, value) {
  const name = field.replace(/[^\w@.]/g, "\\$&");
  const term = value === null ? `-${name}:*` : `${name}.keyword:"${value.replace(/["\\]/g, "\\$&")}"`;
  const before = get("q").trim();
  go({ q: `${/\bOR\b|\|\|/.test(before) ? `(${before})` : before} ${term}`.trim() });
}

/** @param {Row} search */
async function histogram(search) {
  const seconds = 3600 * hoursBetween(search.since ?? "", search.until ?? "");
  const step = STEPS.find((each) => seconds / each <= 150) ?? 86_400;
  /** @type {Answer} */
  const { rows } = await call("logs/count", { ...search, every: `${step}s` });
  if (!rows.length) return [note("0 lines")];
  const counts = new Map(rows.map((row) => [Date.parse(row.bucket), row.count]));
  const [first, last] = [rows[0], rows[rows.length - 1]].map((row) => Date.parse(row.bucket));
  const length = (last - first) / 1000 / step + 1;
  const starts = length > 5000 ? [...counts.keys()] : Array.from({ length }, (_, n) => first + 1000 * step * n);
  const [buckets, values] = [starts.map((at) => new Date(at).toISOString()), starts.map((at) => counts.get(at) ?? 0)];
  return [
    chart({
      title: `${amount(values.reduce((sum, count) => sum + count, 0))} lines`,
      buckets,
      zone: "UTC",
      series: [{ label: "lines", values, color: 0 }],
      describe: (n) => `${moment(buckets[n], "UTC")} · ${amount(values[n])}`,
      zoom: (from, to) =>
        go({ since: buckets[from], until: new Date(starts[to] + 1000 * step).toISOString(), live: "" }),
    }),
  ];
}

/**
 * @param {Row} search
 * @param {string[]} fields
 */
async function fieldCounts(search, fields) {
  const field = get("field") || (fields.includes("level") ? "level" : fields[0]);
  if (!field) return [note("These lines have no other fields.")];
  const picker = choice("Count by", fields, field, (name) => go({ field: name }));
  /** @param {Answer} answer */
  function counts({ rows }) {
    const cells = rows.map((row) => [
      button(text(row[field]), () => narrowTo(field, row[field]), { class: "link" }),
      amount(row.count),
    ]);
    return grid("Field counts", [field, "lines"], cells, ["lines"]);
  }
  return [
    picker,
    await call("logs/count", { ...search, by: [field], top: 10 }).then(counts, (error) => warnings([error.message])[0]),
  ];
}

/**
 * @param {Stream} stream
 * @param {Answer & {times: string[]}} found
 */
function lines(stream, { rows, times, warnings: said }) {
  const each = rows.map((row, n) => {
    const open = () => openDialog(times[n], facts(Object.entries(row).map(([name, value]) => [name, text(value)])));
    const isBad = /^(err|crit|fatal|alert|emerg|panic)/i.test(text(row.level));
    const level = "level" in row && h("span", { class: `badge ${isBad ? "differs" : ""}` }, text(row.level));
    const face = [
      h("time", {}, moment(times[n], "UTC")),
      level,
      h("span", {}, text(row[stream.message] ?? row).slice(0, 500)),
    ];
    return h("li", {}, h("button", { type: "button", onclick: open }, ...face));
  });
  const empty = note("No line matches. Widen the range, or change the search.");
  return [
    ...warnings(said),
    rows.length ? h("ol", { class: "lines" }, ...each) : empty,
    rows.length === 100 && note("These are the newest 100."),
  ];
}

/**
 * @param {Catalog} catalog
 * @returns {View}
 */
export function logs(catalog) {
  const stream = catalog.logs.find((each) => each.name === get("stream")) ?? catalog.logs[0];
  if (!stream)
    return { element: h("section", {}, note("No log stream is declared. Add one under logs in trueup.yaml.")) };
  const search = { stream: stream.name, query: get("q"), ...chosenRange(USUAL_RANGE) };
  const newest = () => call("logs/search", { ...search, wide_as_text: true });
  let found = newest();
  /** @param {Answer} answer */
  const fieldsOf = ({ rows }) =>
    [...new Set(rows.flatMap(Object.keys))].filter((name) => ![stream.time, stream.message].includes(name));
  const panels = [
    panel("Histogram", () => histogram(search)),
    panel("Fields", async () => fieldCounts(search, await found.then(fieldsOf, () => []))),
    panel("Lines", async () => lines(stream, await found.catch(newest))),
  ];
  const input = h("input", { type: "search", value: get("q"), placeholder: 'timeout level:error -"retry scheduled"' });
  /** @param {Event} event */
  function onsubmit(event) {
    event.preventDefault();
    go({ q: input.value });
  }
  const controls = h(
    "section",
    { class: "controls" },
    choice(
      "Stream",
      catalog.logs.map((each) => each.name),
      stream.name,
      (name) => go({ stream: name, field: "" }),
    ),
    h(
      "form",
      { class: "controls search", onsubmit },
      labelled("Search", input),
      h("button", { class: "primary" }, "Go"),
    ),
    ...rangeControls(USUAL_RANGE),
    toggle("Live tail", Boolean(get("live")), (live) => go(live ? { live, until: "" } : { live })),
  );
  const [top, ...sides] = panels.map((each) => each.element);
  return {
    element: h("div", {}, controls, top, h("div", { class: "sides" }, ...sides)),
    refresh() {
      found = newest();
      return Promise.all(panels.map((each) => each.refresh()));
    },
  };
}
