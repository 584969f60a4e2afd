/** The rows that match, and one row with its history. */

import { read } from "./api.js";
import { download } from "./csv.js";
import { button, facts, grid, h, note, openDialog, panel } from "./dom.js";
import { moment, text } from "./format.js";

/**
 * @param {Table} table
 * @param {Row} row
 */
function openRow(table, row) {
  const values = Object.fromEntries(table.key.map((name) => [name, row[name]]));
  async function versions() {
    const { rows } = await read("history", { table: table.name, values });
    const names = Object.keys(rows[0] ?? {}).filter((name) => !table.key.includes(name));
    const cells = rows.map((version) => names.map((name) => text(version[name])));
    return [h("h3", {}, "History"), rows.length ? grid("Versions", names, cells) : note("It has no versions yet.")];
  }
  openDialog(
    [table.name, ...Object.values(values).map(text)].join(" "),
    facts(Object.entries(row).map(([name, value]) => [name, text(value)])),
    table.has_history ? panel("History", versions).element : note("No history of this table can be shown."),
  );
}

/**
 * @param {Table} table
 * @param {Question} question
 */
export function rowsPanel(table, { where, since, until, timezone }) {
  const names = table.columns.map((each) => each.name);
  const numeric = table.columns.filter((each) => /^(int|float|decimal)/.test(each.kind)).map((each) => each.name);
  let limit = 50;

  /** @param {Row} row @param {Column} column */
  function cell(row, { name, kind, array }) {
    const isTime = kind === "timestamptz" && !array && row[name] !== null;
    return h(
      "span",
      { class: row[name] === null && "note" },
      isTime ? moment(row[name], timezone ?? "UTC") : text(row[name]).slice(0, 200),
    );
  }

  const shown = panel("Rows", async () => {
    const { rows, next } = await read("rows", { table: table.name, where, since, until, timezone, limit });
    if (!rows.length) return [note("No row matches. Widen the range, or remove a filter.")];
    const cells = rows.map((row) => {
      const [first, ...rest] = table.columns.map((column) => cell(row, column));
      return [h("button", { type: "button", class: "link" }, first), ...rest];
    });
    const list = grid("Rows", names, cells, numeric);
    list.classList.add("opens");
    for (const [n, line] of list.querySelectorAll("tbody tr").entries()) {
      line.addEventListener("click", () => openRow(table, rows[n]));
    }
    function more() {
      limit = Math.min(limit * 2, 10_000);
      shown.refresh();
    }
    const title = h(
      "h2",
      {},
      next ? `The ${table.time ? "newest" : "first"} ${rows.length} rows` : `All ${rows.length} rows`,
    );
    const save = button("Download these rows", () => download(`${table.name}-rows`, rows));
    return [h("div", { class: "heading" }, title, save), list, next && limit < 10_000 && button("Show more", more)];
  });
  return shown;
}
