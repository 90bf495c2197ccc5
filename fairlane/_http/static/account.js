// One account, with its functions and environments.

import { moveButton, pauseButton, settingsButton } from "./actions.js";
import { get } from "./api.js";
import { eraseButton, purgeButton, purgingNotice } from "./clean_up.js";
import { settingsCard } from "./defaults.js";
import { h } from "./dom.js";
import { addDrainTimes, drainTime } from "./drain.js";
import { crumbs, functionLink, functionOf, href } from "./links.js";
import {
  deadLink, holdup, isFull, loadFigures, oldestWait, queued, running, throttle, timeUsed,
} from "./load.js";
import { moveCard, recentMoves } from "./moves.js";
import { stateBadge } from "./reasons.js";
import { readSchedules, schedulesCard } from "./schedules.js";
import { SORTED_ROWS, by, sortedPager, sortedTable } from "./sorting.js";
import {
  actionsColumn, badge, card, empty, heading, leftOut, notice, prose, table,
} from "./widgets.js";

export const account = {
  title: "Account",
  section: "accounts",

  async read({ query, after }) {
    const scope = { account: query.account };
    const [own, list, schedules] = await Promise.all([
      get("account", scope),
      // With one side of a move down there is no list, but the move can still be shown.
      get("functions", { ...scope, after, limit: SORTED_ROWS })
        .catch((error) => ({ functions: [], error })),
      readSchedules(scope),
    ]);
    const functions = list.functions.map((row) => ({ ...scope, ...row }));
    addDrainTimes([own, ...functions]);
    return { own, ...list, functions, schedules };
  },

  lead: () => crumbs(),

  draw({ own, functions, schedules, next, error }, view) {
    const scope = { account: own.account };
    return [
      heading(
        [h("span.name", own.account), stateBadge(own, "account")],
        `Shard ${own.shard} of database ${own.database}`,
        pauseButton(scope, own.paused, own.sources.paused),
        settingsButton(scope, own.settings, own.inherited),
        moveButton(own, view.status.shards),
        purgeButton(scope),
        eraseButton(scope)),
      leftOut(own.unreachable),
      purgingNotice(own),
      own.move ? moveCard(own.move) : holdup(own.why),
      own.note && notice("warn", "An event named another tier", prose(own.note)),
      isFull(own) && notice("warn", "Its queue is full",
        prose("Enqueues are refused while it has `max_queued` items waiting.")),
      loadFigures(own, scope, [own, ...functions]),
      card("Functions",
        [
          h("a", { href: href("search", scope) }, "List its items"),
          h("a", { href: href("usage", { ...scope, by: "function" }) }, "Its usage"),
        ],
        functions.length > 0
          ? functionsTable(functions, view)
          : empty("No functions to show", error?.message ?? "One appears with its first item."),
        sortedPager(view, next)),
      schedulesCard(schedules, scope),
      settingsCard(own),
      environments(own, functions),
      recentMoves(own.recent_moves),
    ];
  },
};

const functionsTable = (functions, view) =>
  sortedTable(view, functions, (row) => [row.env, row.function],
    [by("Function", "function", "env"), functionLink],
    ["State", (row) => stateBadge(row, "function")],
    [by("Queued", "queued"), queued, "number"],
    [by("Oldest wait", "oldest_wait"), oldestWait, "number"],
    ["Drains in", drainTime, "number"],
    [by("Running", "running"), running, "number"],
    ["Throttle", throttle, "number"],
    ["Weight", (row) => row.weight, "number"],
    [by("Time used", "executor_time"), timeUsed, "number"],
    [by("Dead", "dead"), (row) => deadLink(row.dead, functionOf(row)), "number"]);

function environments(own, functions) {
  const set = new Map(Object.entries(own.environments));
  const names = new Set([...set.keys(), ...functions.map((row) => row.env)]);
  if (set.size === 0 && names.size < 2) return null;
  const rows = [...names].sort().map((env) => ({ env, settings: set.get(env) ?? {} }));
  const actions = ({ env, settings }) => {
    const scope = { account: own.account, env };
    return [
      pauseButton(scope, settings.paused), settingsButton(scope, settings), purgeButton(scope),
    ];
  };
  return card("Environments", null,
    table(rows, (row) => row.env,
      ["Environment", (row) => h("span.name", row.env)],
      ["State", (row) => (row.settings.paused ? badge("warn", "Paused") : badge("quiet", "Open"))],
      ["Weight", (row) => row.settings.weight ?? 1, "number"],
      actionsColumn(actions)));
}
