/** The controls for a range of time, which Explore and Logs share. */

import { get, go } from "./address.js";
import { choice, h, labelled } from "./dom.js";

/** @type {Record<string, string>} */
const RANGES = {
  "15m": "Last 15 minutes",
  "1h": "Last hour",
  "24h": "Last 24 hours",
  "7d": "Last 7 days",
  "30d": "Last 30 days",
  "90d": "Last 90 days",
  all: "All time",
};

/** @param {string} usual */
export function chosenRange(usual) {
  const since = get("since") || usual;
  return { since: since === "all" ? undefined : since, until: get("until") || undefined };
}

/** @param {string} usual */
export function rangeControls(usual) {
  const since = get("since") || usual;
  const isCustom = Boolean(get("until")) || !(since in RANGES);
  /** @param {string} name @param {string} value @param {string} placeholder */
  function edge(name, value, placeholder) {
    const input = h("input", { value, placeholder, onchange: () => go({ [name]: input.value.trim() }) });
    return input;
  }
  /** @param {string} value */
  function choose(value) {
    go(value === "custom" ? { until: new Date().toISOString().replace(/\.\d+/, "") } : { since: value, until: "" });
  }
  return [
    choice("Range", { ...RANGES, custom: "Custom" }, isCustom ? "custom" : since, choose),
    isCustom && labelled("From", edge("since", since, "2026-01-31T09:00")),
    isCustom && labelled("Until", edge("until", get("until"), "now")),
  ];
}
