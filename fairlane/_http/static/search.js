// Finding items from an id, an account, or both.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capital } from "./format.js";
import { groupCard, readGroup } from "./group.js";
import { accountLink, functionLink, functionOf, href, itemLink, itemOf } from "./links.js";
import {
  button, card, clipped, empty, field, leftOut, none, number, pager, submitted, table, when,
} from "./widgets.js";

const PAGE = 25;
const STATES = ["queued", "running", "completed", "dead", "cancelled", "skipped"];

let lastSearch = null;

export const namesOneItem = (query) => Boolean(query.id && query.account && query.function);

export function searchForm(view) {
  // Above one item the form is empty, or its account would narrow the next search unnoticed.
  const query = namesOneItem(view.query) ? {} : view.query;
  const box = (label, name, placeholder) =>
    field(label, { name, value: query[name], maxlength: 256, placeholder });
  const find = (values) => view.narrow({ ...values, state: null });
  return h("form.card.fields.lookup", { onsubmit: submitted(find) },
    box("Id", "id", "any"),
    box("Account", "account", "any"),
    box("Function", "function", "any"),
    box("Environment", "env", "default"),
    h("button.solid", "Find"));
}

export async function search({ query, after, stale }) {
  const { id, account, state } = query;
  if (!id && !account) return { items: null };
  // A search may read every record of an account, or every function, so it is not repeated.
  const address = location.hash;
  if (!stale && lastSearch?.address === address) return lastSearch;
  const found = account
    ? await get("account/items", { ...functionOf(query), id, state, after, limit: PAGE })
    : await searchEverywhere(query, after);
  const items = found.items.map((item) => ({ account, ...item }));
  const group = account && id ? await readGroup(account, id) : null;
  lastSearch = { unreachable: [], ...found, items, group, address };
  return lastSearch;
}

async function searchEverywhere({ id, env, function: name }, after) {
  const address = location.hash;
  const items = [];
  const unreachable = new Set();
  const wanted = (item) => (!env || item.env === env) && (!name || item.function === name);
  let next = after;
  do {
    const page = await get("items/find", { id, after: next, limit: PAGE - items.length });
    items.push(...page.items.filter(wanted));
    page.unreachable.forEach((name) => unreachable.add(name));
    next = page.next;
  } while (next && items.length < PAGE && location.hash === address);
  return { items, next, unreachable: [...unreachable] };
}

export function searchResults(found, view) {
  const { items, group, next, unreachable } = found;
  const { id, account, state } = view.query;
  if (!items) {
    return empty("Name an item above", "Its id is enough. An account alone lists its items, ",
      "and a group is found by its id with its account.");
  }
  const whole = id && !next && !view.after && unreachable.length === 0;
  if (whole && items.length + Boolean(group) === 1 && found.address === location.hash) {
    location.replace(group ? href("group", { account, id }) : href("item", itemOf(items[0])));
  }
  const option = (name) => h("option", { value: name, selected: name === state }, capital(name));
  const choose = (event) => view.narrow({ state: event.target.value });
  return [
    leftOut(unreachable),
    group && groupCard(group),
    card("Items",
      [
        Boolean(account) && h("select", { "aria-label": "State", onchange: choose },
          h("option", { value: "" }, "Any state"),
          STATES.map(option)),
        button("Search again", () => view.turn(view.trail, { replace: true })),
      ],
      items.length > 0
        ? itemsTable(items)
        : empty("No such item", "One that has ended is known only for the dedupe window."),
      pager(view, next)),
  ];
}

function itemsTable(items) {
  const detailed = items[0].state != null;
  const moment = (at) => (at ? when(at) : none);
  return table(items, itemOf,
    ["Item", itemLink],
    !detailed && ["Account", accountLink],
    ["Function", functionLink],
    ...detailed ? [
      ["State", (item) => capital(item.state)],
      ["Enqueued", (item) => moment(item.enqueued_at), "number"],
      ["Ended", (item) => moment(item.ended_at), "number"],
      ["Failed attempts", (item) => number(item.attempts), "number"],
      ["Last error", (item) => clipped(item.error), "wide"],
    ] : []);
}
