/** Explore's controls. Each one changes the address. */

import { all, get, go } from "./address.js";
import { read } from "./api.js";
import { button, choice, h, labelled, toggle } from "./dom.js";
import { amount, text } from "./format.js";
import { spelled, usualRange } from "./question.js";
import { rangeControls } from "./range.js";

const OPERATORS = ["=", "!=", "contains", "<", "<=", ">", ">=", "is null", "is not null"];
const PERIODS = ["minute", "15m", "hour", "day", "week", "month", "quarter", "year"];

/** @param {Filter} filter */
export function addFilter(filter) {
  go({ where: [...new Set([...all("where"), JSON.stringify(filter)])] });
}

/** @param {Table} table */
function metricsOf(table) {
  const plain = table.columns.filter((each) => !each.array && /^\w+$/.test(each.name));
  const numbers = plain.filter((each) => /^(int|float|decimal)/.test(each.kind) && !table.key.includes(each.name));
  return [
    "count",
    ...table.metrics,
    ...numbers.flatMap(({ name }) => ["sum", "avg", "p95", "max"].map((each) => `${each}(${name})`)),
    ...plain.map(({ name }) => `count_distinct(${name})`),
  ];
}

/**
 * @param {Table} table
 * @param {Question} question
 */
function metricInput(table, question) {
  const add = () => input.value.trim() && go({ metric: [...new Set([...question.metrics, input.value.trim()])] });
  const input = h("input", { list: "metrics", placeholder: "Such as p95(ms)", onchange: add });
  const options = h("datalist", { id: "metrics" }, ...metricsOf(table).map((value) => h("option", { value })));
  return [labelled("Add a metric", input), options];
}

/**
 * @param {Column[]} columns
 * @param {Question} question
 */
function filterForm(columns, question) {
  const filter = { column: columns[0].name, operator: "=" };
  const options = h("datalist", { id: "values" });
  const input = h("input", { list: "values", autocomplete: "off", oninput: suggestSoon, onfocus: suggestSoon });
  let timer = 0;
  function suggestSoon() {
    clearTimeout(timer);
    const own = setTimeout(async () => {
      const { table, where, since, until, timezone } = question;
      const body = { table, where, since, until, timezone, column: filter.column, text: input.value };
      const { rows } = await read("values", body).catch(() => ({ rows: [] })); // one can still type the value
      if (own !== timer) return;
      options.replaceChildren(
        ...rows.map((row) => h("option", { value: text(row.value) }, `${amount(row.count)} rows`)),
      );
    }, 150);
    timer = own;
  }
  /** @param {Event} event */
  function onsubmit(event) {
    event.preventDefault();
    const isArray = columns.some((each) => each.name === filter.column && each.array);
    const operator = isArray && filter.operator === "=" ? "contains" : filter.operator;
    addFilter({ ...filter, operator, value: operator.endsWith("null") ? undefined : input.value });
  }
  return h(
    "form",
    { class: "controls", onsubmit },
    choice(
      "Filter on",
      columns.map((each) => each.name),
      filter.column,
      (column) => Object.assign(filter, { column }),
    ),
    choice("Operator", OPERATORS, filter.operator, (operator) => Object.assign(filter, { operator })),
    labelled("Value", input),
    options,
    h("button", { class: "primary" }, "Add filter"),
  );
}

/**
 * @param {string} name
 * @param {string[]} values As the address has them.
 * @param {string[]} labels
 */
function chips(name, values, labels) {
  return labels.map((label, n) =>
    button(label, () => go({ [name]: values.toSpliced(n, 1) }), {
      class: `chip ${name}`,
      "aria-label": `Remove ${label}`,
    }),
  );
}

/**
 * @param {Catalog} catalog
 * @param {Table} table
 * @param {Question} question
 */
export function exploreForm(catalog, table, question) {
  const columns = [...table.columns, ...table.linked_columns];
  const breakdowns = columns.map((each) => (each.array ? `each(${each.name})` : each.name));
  const zones = ["UTC", Intl.DateTimeFormat().resolvedOptions().timeZone, ...Intl.supportedValuesOf("timeZone")];
  const periods = { "": `Auto (${question.every})`, ...Object.fromEntries(PERIODS.map((each) => [each, each])) };
  const timed = [
    ...rangeControls(usualRange(table)),
    choice("Every", periods, get("every"), (every) => go({ every })),
    choice("Zone", zones, question.timezone ?? "UTC", (zone) => go({ zone })),
  ];
  return h(
    "section",
    { "aria-label": "Question" },
    h(
      "div",
      { class: "controls" },
      choice(
        "Table",
        catalog.tables.map((each) => each.name),
        table.name,
        (name) => go({ table: name, zone: get("zone") }, ""),
      ),
      ...(table.time ? timed : []),
      choice(
        "Breakdown",
        { "": "None", ...Object.fromEntries(breakdowns.map((each) => [each, each])) },
        get("by"),
        (by) => go({ by }),
      ),
      ...metricInput(table, question),
    ),
    h(
      "div",
      { class: "controls" },
      filterForm(columns, question),
      Boolean(table.time) &&
        toggle("Compare with the period before", Boolean(question.compare), (compare) => go({ compare })),
      toggle("Refresh every few seconds", Boolean(get("live")), (live) => go({ live })),
    ),
    h(
      "div",
      { class: "chips" },
      ...chips("metric", question.metrics, question.metrics),
      ...chips("where", all("where"), question.where.map(spelled)),
    ),
  );
}
