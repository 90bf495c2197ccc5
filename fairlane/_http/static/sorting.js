// Lists that the tab sorts or pages itself, because the service gives them whole or in no order.

import { count } from "./format.js";
import { pager, sorter, table } from "./widgets.js";

/** How many rows to ask for at once. */
export const SORTED_ROWS = 200;

const collator = new Intl.Collator("en", { numeric: true });
const isText = (value) => typeof value === "string";
const isTime = (field) => field === "since" || field.endsWith("_at");

function compare(one, other, field) {
  const [a, b] = [one[field], other[field]];
  if (a == null || b == null) return (a == null) - (b == null);
  if (isTime(field)) return Date.parse(a) - Date.parse(b);
  return isText(a) ? collator.compare(a, b) : b - a;
}

/** By each of `fields` in turn. Names and times rise, counts fall, and what has none comes last. */
export const sorted = (rows, fields) =>
  rows.toSorted((one, other) =>
    fields.reduce((order, field) => order || compare(one, other, field), 0));

/** The title of a column of `sortedTable` that sorts by these fields. */
export const by = (text, ...fields) => ({ text, fields });

/** The rows in the order that the address asks for, and the columns with titles that change it. */
export function arrange(view, rows, wanted) {
  const columns = wanted.filter(Boolean);
  const orders = columns.map(([title]) => title.fields).filter(Boolean);
  const chosen = orders.find(([field]) => field === view.query.order) ?? orders[0];
  const ordered = sorted(rows, [...chosen, ...orders[0]]);
  const titleOf = ({ text, fields: [field] }) =>
    sorter(view, chosen[0], text, field, isTime(field) || rows.some((row) => isText(row[field])));
  return {
    rows: view.query.reverse === "true" ? ordered.reverse() : ordered,
    columns: columns.map(([title, ...rest]) => [title.fields ? titleOf(title) : title, ...rest]),
  };
}

/** Like `table`. The first column that sorts gives the usual order. */
export function sortedTable(view, all, key, ...wanted) {
  const { rows, columns } = arrange(view, all, wanted);
  return table(rows, key, ...columns);
}

export const sortedPager = (view, next) =>
  pager(view, next, next || view.trail.length > 0
    ? `Page ${count(view.trail.length + 1)}. Each page is sorted by itself.`
    : null);

/** One page of a list that is all here, and its pager. */
export function localPage(view, rows, size) {
  const start = view.trail.length * size;
  const end = Math.min(rows.length, start + size);
  const range = `${count(start + 1)}–${count(end)} of ${count(rows.length)}`;
  const next = end < rows.length && String(end);
  return [rows.slice(start, end), pager(view, next, rows.length > size ? range : null)];
}
