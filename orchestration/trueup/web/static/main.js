/** Shows the view that the address names. */

import { get, go } from "./address.js";
import { call, keepToken, TokenError, token } from "./api.js";
import { button, h, labelled, note } from "./dom.js";
import { explore } from "./explore.js";
import { logs } from "./logs.js";
import { proof } from "./proof.js";

const REFRESH_MILLISECONDS = 2000;
/** @type {Record<string, (catalog: Catalog) => View>} */
const VIEWS = { Explore: explore, Proof: proof, Logs: logs };
const [main, nav, who] = ["main", "nav", "#who"].map(
  (each) => /** @type {HTMLElement} */ (document.querySelector(each)),
);
/** @type {Catalog | undefined} */
let catalog;
/** @type {View | undefined} */
let current;

/** @param {string} why */
function askForToken(why) {
  const input = h("input", { type: "password", required: true, autocomplete: "off" });
  /** @param {Event} event */
  function onsubmit(event) {
    event.preventDefault();
    keepToken(input.value.trim());
    show();
  }
  catalog = current = undefined;
  for (const each of document.querySelectorAll("dialog")) each.close();
  for (const each of [nav, who]) each.replaceChildren();
  const form = h(
    "form",
    { class: "controls", onsubmit },
    labelled("Token", input),
    h("button", { class: "primary" }, "Open"),
  );
  const how = note("Open the link that trueup up prints, or paste a token from trueup token.");
  main.replaceChildren(h("section", { class: "narrow" }, h("h2", { role: "alert" }, why), how, form));
}

/**
 * @param {string} name
 * @param {boolean} isCurrent
 */
function tab(name, isCurrent) {
  const view = name.toLowerCase();
  /** @param {MouseEvent} event */
  function onclick(event) {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    go({ view }, "");
  }
  return h("a", { href: `?view=${view}`, id: `tab-${view}`, "aria-current": isCurrent && "page", onclick }, name);
}

/** @param {View} view */
async function keepRefreshing(view) {
  for (;;) {
    await new Promise((resume) => setTimeout(resume, REFRESH_MILLISECONDS));
    if (view !== current) return;
    const isBusy = document.hidden || document.querySelector(".chart:active, dialog");
    if (!isBusy) await view.refresh?.();
  }
}

async function show() {
  if (!token()) return askForToken("This page needs a token.");
  try {
    const known = catalog ?? (await call("catalog"));
    catalog = known;
    const focused = document.activeElement?.id;
    const names = known.tenant === null ? Object.keys(VIEWS) : ["Explore"];
    const name = names.find((each) => each.toLowerCase() === get("view")) ?? "Explore";
    nav.replaceChildren(...names.map((each) => tab(each, each === name)));
    who.textContent = known.tenant === null ? "Operator" : `Tenant ${known.tenant}`;
    document.title = `${name} · Trueup`;
    current = VIEWS[name](known);
    main.replaceChildren(current.element);
    if (focused) document.getElementById(focused)?.focus();
    if (get("live")) keepRefreshing(current);
  } catch (error) {
    if (error instanceof TokenError) return;
    const said = h("p", { class: "failure", role: "alert" }, /** @type {Error} */ (error).message);
    main.replaceChildren(
      h(
        "section",
        {},
        said,
        button("Start again", () => go({}, "")),
      ),
    );
  }
}

function restart() {
  catalog = undefined;
  show();
}

addEventListener("popstate", () => (location.hash ? restart() : show()));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => current?.refresh?.());
addEventListener("refused", (event) => askForToken(/** @type {CustomEvent} */ (event).detail));
show();
