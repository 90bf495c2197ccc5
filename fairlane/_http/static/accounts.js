// The list of accounts.

import { get } from "./api.js";
import { h } from "./dom.js";
import { count } from "./format.js";
import { accountLink } from "./links.js";
import { stateBadge } from "./reasons.js";
import { addShares, shareBar } from "./shares.js";
import { deadLink, oldestWait, queued, running, throttle, timeUsed } from "./load.js";
import { empty, heading, leftOut, pager, sorter, table } from "./widgets.js";

const PAGE = 25;
const TYPING_MS = 250;

const orderOf = (view) => view.query.order ?? "queued";

export const accounts = {
  title: "Accounts",

  async read(view) {
    const { search, reverse } = view.query;
    const query = { search, order: orderOf(view), reverse, after: view.after, limit: PAGE };
    let list = await get("accounts", query);
    // One request reads only so many accounts.
    while (list.next && list.accounts.length === 0) {
      list = await get("accounts", { ...query, after: list.next });
    }
    const skipped = view.trail.length * PAGE;
    const at = performance.now();
    addShares(list.accounts, at);
    return { ...list, search, skipped };
  },

  emptied: (list) => list.accounts.length === 0,

  lead: (view) =>
    heading("Accounts", "Who is waiting, who is running, and how executor time is shared.",
      h("input.search", {
        type: "search",
        placeholder: "Search accounts",
        "aria-label": "Search accounts",
        maxlength: 256,
        value: view.query.search,
        oninput: (event) => view.narrow({ search: event.target.value.trim() }, TYPING_MS),
      })),

  draw({ accounts: rows, total, next, unreachable, search, skipped }, view) {
    const counted = rows.length > 0 && total !== null;
    const range = () => `${count(skipped + 1)}–${count(skipped + rows.length)} of ${count(total)}`;
    return [
      leftOut(unreachable),
      h("section.card",
        rows.length > 0 ? accountsTable(rows, view) : nobody(search),
        pager(view, next, counted ? range() : null)),
      rows.length > 0 && h("p.footnote",
        "The bar is an account's share of executor time over the last minute. The mark is its ",
        "fair share by weight, among the accounts on this page that wait only for executors."),
    ];
  },
};

const nobody = (search) =>
  search
    ? empty("No account matches", "No name contains ", h("code", search), ".")
    : empty("No accounts to show", "An account appears with its first event.");

function accountsTable(rows, view) {
  const sort = (title, order) => sorter(view, orderOf(view), title, order, order === "name");
  return table(rows, (row) => row.account,
    [sort("Account", "name"), accountLink],
    ["State", (row) => stateBadge(row, "account")],
    [sort("Queued", "queued"), queued, "number"],
    [sort("Oldest wait", "oldest_wait"), oldestWait, "number"],
    [sort("Running", "running"), running, "number"],
    ["Throttle", throttle, "number"],
    ["Weight", (row) => row.weight, "number"],
    ["Share of executor time", shareBar],
    [sort("Time used", "executor_time"), timeUsed, "number"],
    [sort("Dead", "dead"), (row) => deadLink(row.dead, { account: row.account }), "number"],
    ["Shard", (row) => row.shard, "soft"]);
}
