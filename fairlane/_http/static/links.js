// Addresses of pages. Names go in the fragment's query, where any text is safe.

import { queryString } from "./api.js";
import { h } from "./dom.js";

const KEPT_END = 10;

export const href = (page, query = {}) => `#/${page}${queryString(query)}`;

export function readAddress() {
  const [, name, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  return { name, query: Object.fromEntries(new URLSearchParams(query)) };
}

/** Ids often differ only at their ends, so a table that lacks room cuts a name in the middle. */
function cuttable(text) {
  const letters = [...text];
  if (letters.length <= 2 * KEPT_END) return text;
  const [start, end] = [letters.slice(0, -KEPT_END), letters.slice(-KEPT_END)];
  return [h("span.start", start.join("")), h("span.end", end.join(""))];
}

export const link = (page, query, text = "") =>
  h("a.name", { href: href(page, query), title: text, "aria-label": text }, cuttable(text));

export const functionOf = (row) => ({ account: row.account, env: row.env, function: row.function });
export const itemOf = (row) => ({ ...functionOf(row), id: row.id });

export const accountLink = ({ account }) => link("account", { account }, account);
export const keyLink = (row) => link("key", { ...functionOf(row), key: row.key }, row.key);
export const itemLink = (row) => link("item", itemOf(row), row.id);
export const groupLink = (account, id) => link("group", { account, id }, id);
export const executorLink = ({ executor }) => link("executor", { executor }, executor);

export const functionLink = (row) => [
  link("function", functionOf(row), row.function),
  row.env !== "default" && h("span.tag.name", { title: "Environment" }, row.env),
];

/** Go elsewhere in place of the page at `from`, unless the operator has left that meanwhile. */
export function redirect(from, to) {
  if (location.hash === from) location.replace(to);
}

/** The way down to a function, key or item. */
export function crumbs(...steps) {
  const all = [h("a", { href: href("accounts") }, "Accounts"), ...steps.filter(Boolean)];
  return h("nav.crumbs", { "aria-label": "Breadcrumbs" }, all.map((step) => h("span", step)));
}
