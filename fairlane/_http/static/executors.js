// The executors that ask for work or hold leases, through whichever service.

import { get } from "./api.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import {
  badge, clipped, empty, heading, leftOut, none, number, pager, prose, table, when,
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

const names = (list) => (list ? clipped(list.join(", ")) : h("span.faint", "any"));
const moment = (at) => (at ? when(at) : none);

const executorsTable = (rows) =>
  table(rows, (row) => row.executor,
    ["Executor", (row) => h("span.name", { title: row.executor }, row.executor)],
    ["State", (row) => badge(...(STATES[row.state] ?? ["info", row.state]))],
    ["Running", (row) => number(row.running), "number"],
    ["Oldest run began", (row) => moment(row.running_since), "number"],
    ["Last asked", (row) => moment(row.asked_at), "number"],
    ["Functions", (row) => names(row.functions), "wide"],
    ["Environments", (row) => names(row.envs)],
    ["Shards", (row) => names(row.shards)]);
