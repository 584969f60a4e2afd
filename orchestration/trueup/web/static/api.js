/** Calls the public routes. The token comes in the address's fragment, and is kept for this tab only. */

const KEY = "trueup-token";

export class TokenError extends Error {}

/** @param {string} token */
export function keepToken(token) {
  sessionStorage.setItem(KEY, token);
}

export function token() {
  const given = new URLSearchParams(location.hash.slice(1)).get("token");
  if (given) {
    keepToken(given);
    history.replaceState(null, "", location.pathname + location.search);
  }
  return sessionStorage.getItem(KEY);
}

/**
 * @param {string} route
 * @param {object} [body]
 * @returns {Promise<Loose>}
 */
export async function call(route, body) {
  const headers = { Authorization: `Bearer ${encodeURI(token() ?? "")}`, "Content-Type": "application/json" };
  const response = await fetch(`v1/${route}`, {
    method: body ? "POST" : "GET",
    headers,
    body: JSON.stringify(body),
  }).catch(() => {
    throw new Error("The server does not answer. Check that trueup serve runs.");
  });
  if (response.ok) return response.json();
  const { detail } = await response.json().catch(() => ({ detail: `The server answered ${response.status}.` }));
  const said = Array.isArray(detail) ? detail.map((each) => `${each.loc.at(-1)}: ${each.msg}`).join(". ") : detail;
  if (response.status !== 401) throw new Error(said);
  dispatchEvent(new CustomEvent("refused", { detail: said }));
  throw new TokenError(said);
}

/**
 * Wide numbers come as text, so that none is rounded.
 * @param {string} route
 * @param {object} body
 * @returns {Promise<Answer>}
 */
export function read(route, body) {
  return call(route, { ...body, wide_as_text: true, explain: true });
}
