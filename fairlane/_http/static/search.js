// Finding items of any account, and the list of them that a group's page shares.

import { get, getIfKnown } from "./api.js";
import { h } from "./dom.js";
import { capital } from "./format.js";
import { groupCard, readGroup } from "./group.js";
import { standing } from "./letters.js";
import { accountLink, functionLink, href, itemLink, itemOf, redirect } from "./links.js";
import {
  card, choice, clipped, empty, field, heading, leftOut, pager, submitted, table, when,
} from "./widgets.js";

const PAGE = 25;
// A call reads only so much, so a filter that matches little takes several to fill a page.
const CALLS_A_PAGE = 10;
const STATES = ["queued", "running", "completed", "dead", "cancelled", "skipped"];
const BOXES = {
  id: ["Id"],
  account: ["Account"],
  function: ["Function"],
  env: ["Environment"],
  tag: ["Tag"],
  group: ["Group"],
  executor: ["Executor"],
  since: ["Since", "2h, or 2030-01-02"],
  until: ["Until", "now"],
};

export const searchPage = {
  title: "Search",

  async read({ query, after, stale }) {
    const from = location.hash;
    const { id, account, state } = query;
    const filter = Object.fromEntries(Object.keys(BOXES).map((name) => [name, query[name]]));
    const [list, group] = await Promise.all([
      searchItems({ ...filter, state }, after),
      account && id && !query.function ? readGroup(account, id) : null,
    ]);
    if (stale && id && !after && !state) {
      const only = await onlyMatch(list, group, query);
      if (only) redirect(from, only);
    }
    return { list, group };
  },

  lead: (view) => [
    heading("Search", "Items of any account, the latest first. An id is enough to find one."),
    searchForm(view),
  ],

  draw: ({ list, group }, view) => [group && groupCard(group), itemsCard(list, view)],
};

/** The address of the one thing that has the id, if there is just one. */
async function onlyMatch({ items, next, unreachable }, group, query) {
  if (next || unreachable.length > 0 || items.length + Boolean(group) > 1) return null;
  if (group) return href("group", { account: group.account, id: group.id });
  // An item that is held during a move is in no index yet, but can be explained.
  const named = Object.keys(BOXES).every((name) =>
    name === "env" || Boolean(query[name]) === ["id", "account", "function"].includes(name));
  const found = items[0] ?? (named && await getIfKnown("items", itemOf(query)));
  return found && href("item", itemOf(found));
}

function searchForm(view) {
  const box = ([name, [label, placeholder = "any"]]) =>
    field(label, { name, value: view.query[name], maxlength: 256, placeholder });
  return h("form.card.fields.lookup", { onsubmit: submitted((values) => view.narrow(values)) },
    Object.entries(BOXES).map(box),
    h("button.solid", "Search"));
}

export async function searchItems(filter, after, limit = PAGE) {
  const items = [];
  const unreachable = new Set();
  let next = after;
  for (let call = 0; call < CALLS_A_PAGE && next !== null && items.length < limit; call += 1) {
    const page = await get("search", { ...filter, after: next, limit: limit - items.length });
    items.push(...page.items);
    page.unreachable.forEach((name) => unreachable.add(name));
    next = page.next;
  }
  return { items, next, unreachable: [...unreachable] };
}

export function itemsCard({ items, next, unreachable }, view) {
  const onchange = (event) => view.narrow({ state: event.target.value });
  const states = [["", "Any state"], ...STATES.map((name) => [name, capital(name)])];
  return [
    leftOut(unreachable),
    card("Items", choice("State", { onchange }, view.query.state, states),
      items.length > 0 ? itemsTable(items, view.query)
        : next ? empty("None on this page", "Those that match may be further on.")
        : empty("No such item", "One that has ended is known only for the dedupe window."),
      pager(view, next)),
  ];
}

const tagLinks = ({ tags }) =>
  tags.map((tag) => h("a.tag.name", { href: href("search", { tag }), title: tag }, tag));

const itemsTable = (items, query) =>
  table(items, itemOf,
    ["Item", itemLink],
    !query.account && ["Account", accountLink],
    ["Function", functionLink],
    ["State", (item) => (item.death && standing(item)) || capital(item.state)],
    ["Since", (item) => when(item.since), "number"],
    items.some((item) => item.tags.length > 0) && ["Tags", tagLinks, "tags"],
    ["Last error", (item) => clipped(item.error), "wide"]);
