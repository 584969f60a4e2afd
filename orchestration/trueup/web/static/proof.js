/** Proof: what the checks have found, for each table and day. */

import { get, go } from "./address.js";
import { call, read } from "./api.js";
import { calendar } from "./calendar.js";
import { button, facts, grid, h, note, openDialog, panel, toggle, warnings } from "./dom.js";
import { amount, bytes, moment, text } from "./format.js";

/** @param {string} word */
function badge(word) {
  const kind = { live: "proved", agrees: "proved", disagrees: "differs", paused: "differs" }[word] ?? "unproved";
  return h("span", { class: `badge ${kind}` }, word);
}

/** @param {Status} status */
function overview({ tables, sources }) {
  const cells = tables.map((each) => [
    button(each.table, () => go({ table: each.table }), { class: "link" }),
    badge(each.state),
    badge(each.verdict ?? "never checked"),
    each.verified_at ? moment(each.verified_at, "UTC", "minute") : "",
    amount(each.rows),
    amount(each.rejected_rows),
    each.lag_seconds === null ? "not known" : `${each.lag_seconds} s`,
  ]);
  const names = ["Table", "State", "Verdict", "Checked (UTC)", "Rows", "Set aside", "Lag"];
  const held = sources.flatMap(({ source, wal_held_bytes: size }) =>
    size === null ? [] : [`${source} holds ${bytes(size)} of WAL for Trueup.`],
  );
  return [
    tables.length ? grid("Tables", names, cells, names.slice(4)) : note("trueup.yaml declares no table."),
    ...warnings(sources.flatMap((each) => (each.problem ? [`${each.source}: ${each.problem}`] : []))),
    ...warnings(
      tables.flatMap((each) =>
        [each.reason, each.verdict_reason].flatMap((why) => (why ? [`${each.table}: ${why}`] : [])),
      ),
    ),
    note(held.join(" ")),
  ];
}

/**
 * @param {string} label
 * @param {string} route
 * @param {object} body
 */
function linesPanel(label, route, body) {
  return panel(label, async () => {
    const { rows } = await read(route, body);
    const cells = rows.slice(0, 500).map((row) => Object.values(row).map(text));
    return [
      h("h3", {}, `${label}: ${rows.length}${rows.length > 500 ? ", of which the first 500 are shown" : ""}`),
      rows.length > 0 && grid(label, Object.keys(rows[0]), cells),
    ];
  }).element;
}

/**
 * @param {string} rollup
 * @param {Row[]} receipts
 */
function closesOf(rollup, receipts) {
  /** @param {Row} amounts */
  const listed = (amounts) =>
    Object.entries(amounts)
      .map(([name, value]) => `${name} ${amount(value)}`)
      .join(", ");
  /** @param {Row} receipt */
  function open(receipt) {
    const shown = [
      "until",
      "closed_at",
      "positions",
      "lines",
      "totals",
      "adjustment_lines",
      "adjustments",
      "previous",
      "sha256",
    ];
    const lines = linesPanel("Lines", "closed", { rollup, close: receipt.close });
    openDialog(`${rollup} ${receipt.close}`, facts(shown.map((name) => [name, text(receipt[name])])), lines);
  }
  const cells = receipts.map((each) => [
    button(each.close, () => open(each), { class: "link" }),
    each.until,
    listed(each.totals),
    listed(each.adjustments),
  ]);
  const pending = () => openDialog(rollup, linesPanel("Adjustments", "adjustments", { rollup }));
  return [
    h("div", { class: "heading" }, h("h2", {}, `Closes of ${rollup}`), button("Pending adjustments", pending)),
    receipts.length
      ? grid(`Closes of ${rollup}`, ["Close", "Until", "Totals", "Of which adjustments"], cells)
      : note("None yet."),
  ];
}

/** @returns {View} */
export function proof() {
  const table = get("table");
  const shown = panel("Proof", async () => {
    if (!table) return overview(await call("status"));
    /** @type {Proof} */
    const found = await call("proof", { table });
    const closes = Object.entries(found.closes).flatMap(([rollup, receipts]) => closesOf(rollup, receipts));
    return [...overview(found.status), ...calendar(found), ...closes];
  });
  const back = table ? button("← All tables", () => go({ table: "" })) : note("Choose a table to see its days.");
  const bar = h(
    "div",
    { class: "heading" },
    back,
    toggle("Refresh every few seconds", Boolean(get("live")), (live) => go({ live })),
  );
  return { element: h("div", {}, bar, shown.element), refresh: shown.refresh };
}
