// The load and limits that accounts, functions and keys have in common.

import { h } from "./dom.js";
import { drainTime } from "./drain.js";
import { count, duration, rate } from "./format.js";
import { functionLink, href, itemLink } from "./links.js";
import { verdict } from "./reasons.js";
import { figures, meter, none, notice, number, prose } from "./widgets.js";

const LONG_WAIT_SECONDS = 60;
const KEY_ITEMS_COUNTED = 100;

export const isFull = (row) => row.max_queued != null && row.queued >= row.max_queued;

export function queued(row) {
  if (row.key != null && row.queued >= KEY_ITEMS_COUNTED) return `${count(row.queued)}+`;
  if (row.max_queued == null) return number(row.queued);
  return h("span", { class: isFull(row) && "late", title: "Queued, and the most that may be" },
    count(row.queued), h("span.faint", ` / ${count(row.max_queued)}`));
}

export const oldestWait = ({ oldest_wait: wait }) =>
  wait == null ? none : h("span", { class: wait >= LONG_WAIT_SECONDS && "late" }, duration(wait));

export function running({ running: used, concurrency }) {
  if (concurrency == null) return number(used);
  const full = used >= concurrency;
  return h("span.slots", { title: "Running, and the concurrency limit" },
    meter(full ? 1 : used / concurrency, full && "warn"),
    h("span", count(used), h("span.faint", ` / ${count(concurrency)}`)));
}

export const throttle = (row) => (row.throttle ? rate(row.throttle) : none);

export const deadLink = (dead, scope) =>
  dead ? h("a.alarming", { href: href("dead", scope) }, count(dead)) : number(0);

export const timeUsed = (row) => (row.executor_time ? duration(row.executor_time) : none);

export const loadFigures = (row, scope, parts) =>
  figures("tiles",
    ["Queued", queued(row)],
    ["Oldest wait", oldestWait(row)],
    row.key == null && ["Drains in", drainTime(row, parts)],
    ["Running", running(row)],
    ["Throttle", throttle(row)],
    ["Weight", row.weight],
    row.dead != null && ["Dead letters", deadLink(row.dead, scope)]);

/** Why the oldest item of a queue waits. */
export function holdup(why) {
  if (!why) return null;
  const { tone, text } = verdict(why);
  return notice(tone, text,
    "Item ", itemLink(why), " of ", functionLink(why), " has waited longest. ", prose(why.message));
}
