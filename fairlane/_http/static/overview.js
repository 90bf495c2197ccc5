// The whole installation: what is held up, the rates, and each database and shard.

import { get } from "./api.js";
import { charts, readHistory } from "./charts.js";
import { h } from "./dom.js";
import { addDrainTimes, drainTime } from "./drain.js";
import { count, duration, sum, total } from "./format.js";
import { accountLink, functionLink, href, itemLink } from "./links.js";
import { longestWaits, stateBadge } from "./reasons.js";
import { deadLink, oldestWait, queued } from "./load.js";
import { badge, card, empty, figures, meter, none, number, prose, table, when } from "./widgets.js";

const WAITS_SHOWN = 8;

export const overview = {
  title: "Overview",

  async read({ query }) {
    const [{ accounts }, history] = await Promise.all([
      get("waits", { limit: WAITS_SHOWN }),
      readHistory(query),
    ]);
    addDrainTimes(accounts);
    return { due: accounts, history };
  },

  draw({ due, history }, view) {
    const waiting = longestWaits(due);
    const { databases, shards, moves } = view.status;
    const accounts = total(shards, "accounts");
    const whole = databases.every((database) => database.ready);
    return [
      h("h1.unseen", "Overview"),
      figures("tiles",
        ["Queued", number(total(databases, "queued"))],
        ["Drains in", drainTime(backlogOf(view.status), due)],
        ["Running", number(total(databases, "running"))],
        ["Dead letters", deadLink(total(databases, "dead"), {})],
        ["Accounts", h("a", { href: href("accounts") }, count(accounts))],
        ["Moves", moves.length ? h("a", { href: href("moves") }, count(moves.length)) : number(0)]),
      card("Longest waits",
        h("a", { href: href("accounts", { order: "oldest_wait" }) }, "All accounts"),
        waiting.length > 0 ? waitsTable(waiting) : noWaits(accounts, whole)),
      charts(history, view),
      h("div.databases", databases.map((each) => databaseCard(each, shards, due))),
    ];
  },
};

const backlogOf = ({ databases, drain_seconds }) => ({
  drain_seconds,
  queued: total(databases, "queued"),
  oldest_wait: Math.max(...databases.map((database) => database.oldest_wait)),
});

const waitsTable = (waiting) =>
  table(waiting, (row) => row.account,
    ["Account", accountLink],
    ["Queued", queued, "number"],
    ["Oldest wait", oldestWait, "number"],
    ["Drains in", drainTime, "number"],
    ["Why", (row) => stateBadge(row, "account")],
    ["Oldest item", ({ why }) => (why ? [functionLink(why), " / ", itemLink(why)] : none)],
    ["", ({ why }) => why && prose(why.message), "wide soft"]);

function noWaits(accounts, whole) {
  if (!whole) return empty("No long waits are known", "Some databases cannot be asked.");
  if (accounts > 0) {
    return empty("No long waits", "Nothing has been due for more than a moment.");
  }
  return empty("Nothing has been published yet",
    "An account appears with its first event. Try this:",
    h("code.command", `echo '{"account": "acme", "function": "hello"}' | fairlane publish -`));
}

function logLag({ lag, lag_seconds: ages }) {
  const age = Math.max(...Object.values(ages));
  return [number(sum(Object.values(lag))), age >= 1 && `, for ${duration(age)}`];
}

function databaseCard(database, allShards, due) {
  const { name, reachable, ready, lag } = database;
  const shards = allShards.filter((shard) => shard.database === name);
  const deepest = Math.max(1, ...allShards.map((shard) => shard.queued));
  const backlog = (shard) => h("span.slots", meter(shard.queued / deepest), queued(shard));
  const drains = (shard) => drainTime(shard, due.filter((row) => row.shard === shard.name));
  const state = ready ? badge("good", "Up") : badge("bad", reachable ? "Not ready" : "Down");
  const body = ready
    ? [
        figures("facts",
          ["Log lag", lag ? logLag(database) : "unknown"],
          ["Held events", number(database.held)],
          ["Outbox", number(database.outbox)],
          ["Snapshot", database.last_snapshot_at ? when(database.last_snapshot_at) : "none yet"]),
        table(shards, (shard) => shard.name,
          ["Shard", (shard) => shard.name],
          ["Accounts", (shard) => number(shard.accounts), "number"],
          ["Queued", backlog, "number"],
          ["Drains in", drains, "number"],
          ["Running", (shard) => number(shard.running), "number"],
          ["Dead", (shard) => number(shard.dead), "number"]),
      ]
    : empty("Its accounts are not being served",
        `Events for ${shards.map((shard) => shard.name).join(", ")} wait in the log. `,
        prose("`fairlane doctor` checks the connection."));
  return h("div", { key: name, class: !ready && "down" }, card(`Database ${name}`, state, body));
}
