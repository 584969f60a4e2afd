/** Builds elements. A value only ever becomes a text node or an attribute, and never markup. */

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag
 * @param {Record<string, Loose>} attributes A function is a listener, as in `onclick`.
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flatMap((child) => (child ? [child] : [])));
  return element;
}

/**
 * @param {string} label
 * @param {HTMLElement} control
 */
export function labelled(label, control) {
  control.id = `control-${label.replaceAll(" ", "-")}`;
  return h("div", { class: "control" }, h("label", { for: control.id }, label), control);
}

/**
 * @param {string} label
 * @param {Record<string, string> | string[]} options Their texts by value, or else just the values.
 * @param {string} chosen
 * @param {(value: string) => void} onChange
 */
export function choice(label, options, chosen, onChange) {
  const texts = new Map(Array.isArray(options) ? options.map((each) => [each, each]) : Object.entries(options));
  if (!texts.has(chosen)) texts.set(chosen, chosen);
  const each = [...texts].map(([value, text]) => h("option", { value, selected: value === chosen }, text));
  const select = h("select", { onchange: () => onChange(select.value) }, ...each);
  return labelled(label, select);
}

/**
 * @param {string} label
 * @param {boolean} checked
 * @param {(checked: boolean) => void} onChange
 */
export function toggle(label, checked, onChange) {
  const id = `toggle-${label.replaceAll(" ", "-")}`;
  const box = h("input", { type: "checkbox", id, checked, onchange: () => onChange(box.checked) });
  return h("label", { class: "toggle" }, box, label);
}

/**
 * @param {Child} text
 * @param {() => void} onclick
 * @param {Record<string, Loose>} attributes
 */
export function button(text, onclick, attributes = {}) {
  return h("button", { type: "button", onclick, ...attributes }, text);
}

/**
 * @param {string} label
 * @param {string[]} names
 * @param {Child[][]} rows
 * @param {string[]} numeric The names of the columns that are set to the right.
 */
export function grid(label, names, rows, numeric = []) {
  const kinds = names.map((name) => ({ class: numeric.includes(name) && "number" }));
  const head = h("tr", {}, ...names.map((name, n) => h("th", { scope: "col", ...kinds[n] }, name)));
  const body = rows.map((row) => h("tr", {}, ...row.map((cell, n) => h("td", kinds[n], cell))));
  const table = h("table", { "aria-label": label }, h("thead", {}, head), h("tbody", {}, ...body));
  return h("div", { class: "scroll", tabindex: "0" }, table);
}

/** @param {[string, Child][]} pairs */
export function facts(pairs) {
  return h("dl", {}, ...pairs.flatMap(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]));
}

/** @param {string} text */
export function note(text) {
  return h("p", { class: "note" }, text);
}

/** @param {string[]} [texts] */
export function warnings(texts = []) {
  return texts.map((text) => h("p", { class: "warning" }, text));
}

/**
 * @param {string} title
 * @param {Child[]} children
 */
export function openDialog(title, ...children) {
  const close = button("Close", () => dialog.close());
  const heading = h("div", { class: "heading" }, h("h2", {}, title), close);
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, heading, ...children);
  document.body.append(dialog);
  dialog.showModal();
}

/**
 * A part of the page that loads by itself. If a refresh fails, the old numbers go, so that none looks current.
 * @param {string} label
 * @param {() => Promise<Child[]>} load
 */
export function panel(label, load) {
  const loading = h("p", { class: "note", role: "status" }, "Loading…");
  const element = h("section", { "aria-label": label, "aria-busy": "true" }, loading);
  async function refresh() {
    const opened = [...element.querySelectorAll("details")].map((each) => each.open);
    const children = await load().catch((error) => [
      h("p", { class: "failure", role: "alert" }, error.message),
      button("Try again", refresh),
    ]);
    const focusable = () => [...element.querySelectorAll("button, summary, [tabindex]")];
    const focused = document.activeElement ? focusable().indexOf(document.activeElement) : -1;
    element.replaceChildren(...h("div", {}, ...children).childNodes);
    for (const [n, each] of element.querySelectorAll("details").entries()) each.open = opened[n] ?? each.open;
    /** @type {HTMLElement | undefined} */ (focusable()[focused])?.focus({ preventScroll: true });
    element.removeAttribute("aria-busy");
  }
  refresh();
  return { element, refresh };
}
