// An account's schedules: the first few on its page, and all of them on a page of their own.

import { send } from "./actions.js";
import { get } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { duration } from "./format.js";
import { accountLink, crumbs, functionLink, href, itemOf } from "./links.js";
import { action, badge, card, empty, heading, none, pager, table, when } from "./widgets.js";

const FIRST_FEW = 10;

export const schedules = {
  title: "Schedules",
  section: "accounts",

  read: ({ query, after }) => get("schedules", { account: query.account, after }),

  lead: (view) => crumbs(accountLink(view.query)),

  draw: (list, view) => [
    heading("Schedules"),
    card("Schedules", null,
      list.schedules.length > 0
        ? schedulesTable(list.schedules)
        : empty("No schedules", "A producer sets one with schedule()."),
      pager(view, list.next)),
  ],
};

// With one side of a move down there is no list, but the rest of the account can be shown.
export const readSchedules = (scope) =>
  get("schedules", { ...scope, limit: FIRST_FEW }).catch(() => null);

export const schedulesCard = (list, scope) =>
  list?.schedules.length > 0 &&
  card("Schedules", list.next && h("a", { href: href("schedules", scope) }, "Show all"),
    schedulesTable(list.schedules));

const timing = (row) => [
  row.cron ? [h("code", row.cron), ` ${row.timezone}`] : `Every ${duration(row.every)}`,
  row.jitter > 0 && h("span.tag", `jitter ${duration(row.jitter)}`),
];

const lastTick = (row) =>
  row.last_tick
    ? h("a", { href: href("item", { ...itemOf(row), id: row.last_tick }) }, when(row.last_tick_at))
    : none;

function nextTick(row) {
  if (row.paused) return badge("warn", "Paused");
  if (row.problem) return badge("warn", row.problem);
  return row.next_tick_at ? when(row.next_tick_at) : none;
}

const removeButton = (row) =>
  action("Remove", () => ask({
    title: "Remove this schedule?",
    body: h("p", h("code", row.id), " will make no more items. Those that it has made stay."),
    verb: "Remove",
    danger: true,
    act: () => send("Removal", [{ type: "unschedule", ...itemOf(row) }]),
  }), "danger");

const schedulesTable = (rows) =>
  table(rows, (row) => [row.env, row.function, row.id],
    ["Schedule", (row) => h("span.name", row.id)],
    ["Function", functionLink],
    ["When", timing],
    ["Last tick", lastTick],
    ["Next tick", nextTick],
    ["Missed", (row) => String(row.missed)],
    ["", (row) => h("div.actions", removeButton(row))]);
