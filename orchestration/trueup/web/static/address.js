/** The page's state, all of which is in its address. */

/** @param {string} name */
export function get(name) {
  return new URLSearchParams(location.search).get(name) ?? "";
}

/** @param {string} name */
export function all(name) {
  return new URLSearchParams(location.search).getAll(name);
}

/**
 * Changes some of the state, and shows the result. An empty value removes its name.
 * @param {Record<string, string | string[] | boolean>} changes
 * @param {string} [from] The state to start from.
 */
export function go(changes, from = location.search) {
  const state = new URLSearchParams(from);
  for (const [name, value] of Object.entries(changes)) {
    state.delete(name);
    for (const each of [value].flat().filter(Boolean)) state.append(name, String(each));
  }
  history.pushState(null, "", `?${state}`);
  dispatchEvent(new PopStateEvent("popstate"));
}
