/** Values as text. */

/**
 * @param {Loose} value
 * @returns {string}
 */
export function text(value) {
  if (value === null || value === undefined) return "NULL";
  return typeof value === "object" ? JSON.stringify(value) : String(value);
}

/**
 * Thousands are marked in the text itself, so that no digit is lost. Only a double is rounded.
 * @param {Loose} value
 */
export function amount(value) {
  const isLong = typeof value === "number" && !Number.isInteger(value) && Math.abs(value) < 1e6;
  const spelled = text(isLong ? Number(value.toPrecision(8)) : value);
  return spelled.replace(/^-?\d+(?=\.\d+$|$)/, (whole) => whole.replace(/\B(?=(\d{3})+$)/g, ","));
}

/**
 * With its offset, because an hour comes twice when the clocks go back.
 * @param {string} iso
 * @param {string} zone
 * @param {"day" | "minute" | "second"} detail
 */
export function moment(iso, zone, detail = "second") {
  const at = new Date(iso);
  const [day, time] = at.toLocaleString("sv-SE", { timeZone: zone }).split(" ");
  if (detail === "day") return day;
  const offset = at.toLocaleString("en", { timeZone: zone, timeZoneName: "longOffset" }).split("GMT")[1];
  return `${day} ${detail === "minute" ? time.slice(0, 5) : time}${zone === "UTC" ? "" : ` ${offset || "+00:00"}`}`;
}

/** @param {number} count */
export function bytes(count) {
  const power = Math.min(Math.floor(Math.log2(count || 1) / 10), 4);
  return `${Number((count / 1024 ** power).toFixed(1))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

/**
 * How many hours a range covers, near enough to choose its buckets by.
 * @param {string} since
 * @param {string} until
 */
export function hoursBetween(since, until) {
  /** @param {string} given */
  function ago(given) {
    const [, count, unit] = given.match(/^(\d+) *([mhd])$/) ?? [];
    if (unit) return Number(count) * ({ m: 1 / 60, h: 1 }[unit] ?? 24);
    return { mtd: 31 * 24, ytd: 366 * 24 }[given] ?? (Date.now() - Date.parse(given)) / 3_600_000;
  }
  return (since ? ago(since) : Number.POSITIVE_INFINITY) - (until ? ago(until) : 0);
}
