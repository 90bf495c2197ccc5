// A function or one of its keys: its limits, and the items at its front.

import { pauseButton, settingsButton } from "./actions.js";
import { get } from "./api.js";
import { purgeButton } from "./clean_up.js";
import { settingsCard } from "./defaults.js";
import { h } from "./dom.js";
import { addDrainTimes } from "./drain.js";
import { count, rate } from "./format.js";
import {
  accountLink, crumbs, executorLink, functionLink, functionOf, href, itemLink, keyLink,
} from "./links.js";
import { stateBadge } from "./reasons.js";
import { holdup, oldestWait, queued, running, throttle, loadFigures } from "./load.js";
import { SORTED_ROWS, by, sortedPager, sortedTable } from "./sorting.js";
import { card, clipped, empty, heading, none, number, table, when } from "./widgets.js";

const PAGE = 20;
const SEARCH_PAGE = 1_000;
const SEARCH_PAGES = 5;

const scopeOf = (query) => functionOf({ env: "default", ...query });

/** The service lists functions, and has no call for just one. */
async function findFunction({ account, env, function: name }) {
  let after;
  for (let page = 0; page < SEARCH_PAGES && after !== null; page += 1) {
    const reply = await get("functions", { account, after, limit: SEARCH_PAGE });
    const found = reply.functions.find((row) => row.env === env && row.function === name);
    if (found) return found;
    after = reply.next;
  }
  return null;
}

const readFront = async (scope) => ({ ...(await get("queue", { ...scope, limit: PAGE })), scope });

export const functionPage = {
  title: "Function",
  section: "accounts",

  async read({ query, after }) {
    const scope = scopeOf(query);
    const [front, own, list] = await Promise.all([
      readFront(scope),
      findFunction(scope),
      get("keys", { ...scope, after, limit: SORTED_ROWS }),
    ]);
    const keys = list.keys.map((row) => ({ ...scope, ...row }));
    addDrainTimes(own ? [Object.assign(own, scope)] : []);
    return { ...front, own, keys, next: list.next };
  },

  lead: ({ query }) => crumbs(accountLink(query)),

  draw(data, view) {
    const { scope, own, keys, next } = data;
    return [
      queueHeading(data, "function", [`Function in environment ${scope.env}`, ...keyRules(own)]),
      holdup(own?.why),
      own && loadFigures(own, scope),
      (keys.length > 0 || view.trail.length > 0) &&
        card("Keys", null, keysTable(keys, view), sortedPager(view, next)),
      itemCards(data),
      own && settingsCard(own),
    ];
  },
};

export const keyPage = {
  title: "Key",
  section: "accounts",

  async read({ query }) {
    const scope = { ...scopeOf(query), key: query.key };
    const [front, { keys }] = await Promise.all([readFront(scope), get("keys", scope)]);
    return { ...front, own: keys[0] };
  },

  lead: ({ query }) => crumbs(accountLink(query), functionLink(scopeOf(query))),

  draw: (data) => [
    queueHeading(data, "key", [`Key of function ${data.scope.function}`]),
    holdup(data.own?.why),
    data.own && loadFigures(data.own),
    itemCards(data),
  ],
};

function queueHeading({ scope, own }, level, about) {
  return heading(
    [h("span.name", scope[level]), own && stateBadge(own, level)],
    about.join(" · "),
    pauseButton(scope, own?.paused, own?.sources.paused),
    settingsButton(scope, own?.settings ?? {}, own?.inherited),
    purgeButton(scope));
}

function keyRules(own) {
  const { ordered, key_concurrency: slots, key_throttle: limit } =
    { ...own?.inherited, ...own?.settings };
  return [
    ordered && "each key runs in order",
    Number.isInteger(slots) && `each key runs ${count(slots)} at a time`,
    limit?.limit && `each key starts ${rate(limit)}`,
  ].filter(Boolean);
}

const keysTable = (keys, view) =>
  sortedTable(view, keys, (row) => row.key,
    [by("Key", "key"), keyLink],
    ["State", (row) => stateBadge(row, "key")],
    [by("Queued", "queued"), queued, "number"],
    [by("Oldest wait", "oldest_wait"), oldestWait, "number"],
    [by("Running", "running"), running, "number"],
    ["Throttle", throttle, "number"],
    ["Weight", (row) => row.weight, "number"]);

const keyColumn = (rows) =>
  rows.some((row) => row.key != null) && ["Key", (row) => (row.key == null ? none : keyLink(row))];

export function runningTable(account, items) {
  const rows = items.map((item) => ({ account, ...item }));
  return table(rows, (row) => [row.env, row.function, row.id],
    ["Item", itemLink],
    keyColumn(rows),
    ["Executor", executorLink],
    ["Attempt", (row) => row.attempt, "number"],
    ["Started", (row) => when(row.started_at), "number"],
    ["Lease expires", (row) => when(row.expires_at), "number"]);
}

function itemCards({ scope, waiting, running: leased }) {
  const rows = waiting.map((item) => ({ ...scope, ...item }));
  const first = (items) => items.length === PAGE && `The first ${PAGE}`;
  const lookUp = h("a", { href: href("search", functionOf(scope)) }, "Search its items");
  return [
    leased.length > 0 && card("Running", first(leased), runningTable(scope.account, leased)),
    card("Waiting", [h("span", first(rows)), lookUp],
      rows.length === 0
        ? empty("Nothing is waiting", "Items that are queued show here, the earliest due first.")
        : table(rows, (row) => row.id,
            ["Item", itemLink],
            keyColumn(rows),
            ["Due", (row) => when(row.due_at), "number"],
            ["Failed attempts", (row) => number(row.attempts), "number"],
            ["Last error", (row) => clipped(row.error), "wide"])),
  ];
}
