// An account's schedules: the first few on its page, and all of them on a page of their own.

import { send } from "./actions.js";
import { get } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { count, duration, localTime, relative } from "./format.js";
import { accountLink, crumbs, functionLink, href, itemOf } from "./links.js";
import { SORTED_ROWS, by, sorted, sortedPager, sortedTable } from "./sorting.js";
import {
  action, actionsColumn, badge, card, empty, heading, none, prose, table,
} from "./widgets.js";

const FIRST_FEW = 10;
const CAUGHT_UP = { latest: "only the latest", all: "the last 1,000", none: "none" };

export const schedules = {
  title: "Schedules",
  section: "accounts",

  read: ({ query, after }) =>
    get("schedules", { account: query.account, after, limit: SORTED_ROWS }),

  lead: (view) => crumbs(accountLink(view.query)),

  draw: (list, view) => [
    heading("Schedules"),
    card("Schedules", null,
      list.schedules.length > 0
        ? sortedTable(view, list.schedules, nameOf, ...columns(by))
        : empty("No schedules", "A producer sets one with schedule()."),
      sortedPager(view, list.next)),
  ],
};

// With one side of a move down there is no list, but the rest of the account can be shown.
export const readSchedules = (scope) =>
  get("schedules", { ...scope, limit: SORTED_ROWS }).catch(() => null);

export const schedulesCard = (list, scope) =>
  list?.schedules.length > 0 &&
  card("Schedules", h("a", { href: href("schedules", scope) }, "Show all"),
    table(sorted(list.schedules, ["id", "function", "env"]).slice(0, FIRST_FEW), nameOf,
      ...columns((title) => title)));

const nameOf = (row) => [row.env, row.function, row.id];

const timing = (row) => [
  row.cron ? row.cron_in_words : `Every ${duration(row.every)}`,
  row.jitter > 0 && h("span.tag", `jitter ${duration(row.jitter)}`),
  row.cron && h("div.faint", h("code", row.cron), ` ${row.timezone}`),
];

/** In the schedule's own zone, so that it can be checked against the rule. */
function tickTime(at, { timezone }) {
  let text;
  try {
    text = localTime(at, timezone ?? undefined);
  } catch {
    text = localTime(at); // the browser does not know that zone
  }
  return [h("time", { datetime: at }, text), h("div.faint", relative(at))];
}

const lastTick = (row) =>
  row.last_tick
    ? h("a", { href: href("item", { ...itemOf(row), id: row.last_tick }) },
        tickTime(row.last_tick_at, row))
    : none;

function nextTick(row) {
  if (row.paused) return badge("warn", "Paused");
  if (row.problem) return h("div.late.problem", prose(row.problem));
  return row.next_tick_at ? tickTime(row.next_tick_at, row) : none;
}

const missed = (row) =>
  row.missed > 0
    ? [h("span.late", count(row.missed)), h("div.faint", `catches up ${CAUGHT_UP[row.catch_up]}`)]
    : none;

const removeButton = (row) =>
  action("Remove", () => ask({
    title: "Remove this schedule?",
    scope: row,
    body: h("p", h("code", row.id), " will make no more items. Those that it has made stay."),
    verb: "Remove",
    danger: true,
    act: () => send("Removal", { type: "unschedule", ...itemOf(row) }),
  }), "danger");

const columns = (title) => [
  [title("Schedule", "id", "function", "env"), (row) => h("span.name", { title: row.id }, row.id)],
  [title("Function", "function", "env"), functionLink],
  ["When", timing, "wide"],
  [title("Last tick", "last_tick_at"), lastTick],
  [title("Next tick", "next_tick_at"), nextTick],
  [title("Missed ticks", "missed"), missed, "number"],
  actionsColumn(removeButton),
];
