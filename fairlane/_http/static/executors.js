// The executors that ask for work or hold leases, through whichever service.

import { cancelButton } from "./actions.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { accountLink, executorLink, functionLink, href, itemLink, itemOf } from "./links.js";
import { searchItems } from "./search.js";
import { SORTED_ROWS, by, sortedPager, sortedTable } from "./sorting.js";
import {
  actionsColumn, badge, card, clipped, empty, heading, leftOut, moment, number, pager, prose, table,
  when,
} from "./widgets.js";

const STATES = {
  free: ["good", "Has free slots", "It has lately asked for more work than there was"],
  busy: ["info", "Busy", "Each slot that comes free is filled at once"],
  not_asking: ["warn", "Not asking", "It holds leases: its slots are all taken, or it has stopped"],
};

export const executors = {
  title: "Executors",

  read: ({ after }) => get("executors", { after }),

  emptied: (list) => list.executors.length === 0,

  lead: () => heading("Executors", "Those that have asked for work in the last 5 s, or hold leases."),

  draw: ({ executors: rows, total, next, unreachable }, view) => [
    leftOut(unreachable),
    h("section.card",
      rows.length > 0
        ? executorsTable(rows)
        : empty("No executor is running", prose("start one with `fairlane work`.")),
      pager(view, next, rows.length > 0 ? plural(total, "executor") : null)),
  ],
};

export const executor = {
  title: "Executor",
  section: "executors",

  read: ({ query, after }) =>
    searchItems({ executor: query.executor, state: "running" }, after, SORTED_ROWS),

  emptied: (list) => list.items.length === 0,

  lead: ({ query }) =>
    heading(h("span.name", query.executor),
      "What this executor holds. Force a cancel if a handler ignores a plain one."),

  draw: ({ items, next, unreachable }, view) => [
    leftOut(unreachable),
    card("Running", !next && view.trail.length === 0 && plural(items.length, "item"),
      items.length > 0 ? heldTable(items, view) : empty("It holds nothing"),
      sortedPager(view, next)),
  ],
};

const heldTable = (items, view) =>
  sortedTable(view, items, itemOf,
    ["Item", itemLink],
    [by("Started", "since", "id"), (item) => when(item.since)],
    [by("Account", "account", "since"), accountLink],
    [by("Function", "function", "since"), functionLink],
    ["Lease expires", (item) => moment(item.expires_at), "number"],
    actionsColumn((item) => [cancelButton(item), cancelButton(item, true)]));

const names = (list) => (list ? clipped(list.join(", ")) : h("span.faint", "any"));

const holds = ({ executor: name, running }) =>
  running ? h("a", { href: href("executor", { executor: name }) }, count(running)) : number(0);

const executorsTable = (rows) =>
  table(rows, (row) => row.executor,
    ["Executor", executorLink],
    ["State", (row) => badge(...(STATES[row.state] ?? ["info", row.state]))],
    ["Running", holds, "number"],
    ["Oldest run began", (row) => moment(row.running_since), "number"],
    ["Last asked", (row) => moment(row.asked_at), "number"],
    ["Functions", (row) => names(row.functions), "wide"],
    ["Environments", (row) => names(row.envs)],
    ["Shards", (row) => names(row.shards)]);
