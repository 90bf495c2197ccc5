// Dead letters, and their groups by error.

import { get } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { count, json, plural } from "./format.js";
import { deathOf, fateOf, groupButtons, lastActedMs, letterButtons, standing } from "./letters.js";
import { accountLink, functionLink, functionOf, href, itemLink, link } from "./links.js";
import {
  actionsColumn, button, card, clipped, empty, heading, leftOut, notice, pager, submitted, table,
  when,
} from "./widgets.js";

const PAGE = 25;
const SETTLE_MS = 3_000;

export const dead = {
  title: "Dead letters",

  async read({ query, after, stale, last }) {
    const filter = { ...functionOf(query), error: query.error };
    const [list, summary] = await Promise.all([
      get("dead", { ...filter, after, limit: PAGE }),
      get("dead/groups", filter),
    ]);
    const unreachable = [...new Set([...list.unreachable, ...summary.unreachable])];
    const fresh = { ...summary, unreachable, letters: list.dead, listed: list.dead, next: list.next };
    return stale ? fresh : inPlace(last, fresh);
  },

  emptied: ({ letters, next }) => letters.length === 0 && !next,

  lead(view) {
    const filter = ({ account }) => view.narrow({ account, env: null, function: null });
    const { account, error } = view.query;
    return heading("Dead letters",
      "Items that failed for good. They stay until redriven or discarded.",
      h("form.actions", { onsubmit: submitted(filter) },
        h("input", {
          key: account,
          name: "account",
          placeholder: "Account",
          "aria-label": "Account",
          maxlength: 256,
          value: account,
        }),
        h("button", "Filter")),
      Boolean(account || error) && h("a.button", { href: href("dead") }, "Show all"));
  },

  draw(data, view) {
    const { letters, next, groups, matching, total, complete, unreachable, outdated } = data;
    const { account, env, function: name, error } = view.query;
    const scope = { account, env: env ?? (name && "default"), function: name };
    const actOnAll = (group, suffix) => groupButtons(group, suffix, { ...data, scope });
    const open = letters.filter((letter) => !standing(letter)).length;
    const reread = () => view.turn(view.trail, { replace: true });
    return [
      leftOut(unreachable),
      !complete && notice("info", "There are more",
        `The totals and the actions on all cover the first ${count(total)}.`),
      groups.length > 0 && h("div.by-error",
        card("By error", plural(total, "dead letter"), groupsTable(groups, view.query, actOnAll))),
      card([account || "Every account", env !== "default" && env, name, error]
        .filter(Boolean).join(" / "),
        h("div.actions",
          Boolean(next || view.after) && letterButtons(letters, ` these ${count(open)}`),
          matching && actOnAll(matching, ` all ${count(matching.count)}`)),
        letters.length > 0 ? lettersTable(letters) : nothing(data),
        pager(view, next, letters.length === 0 ? null : [
          `Page ${count(view.trail.length + 1)} · ${count(matching?.count ?? 0)} in all `,
          outdated && button("Update the list", reread),
        ])),
    ];
  },
};

/** While the operator is at work on the list, its rows stay where they are and only change state. */
async function inPlace(old, fresh) {
  const listed = new Set(fresh.letters.map(deathOf));
  const letters = await Promise.all(old.letters.map(async (letter) =>
    letter.fate || listed.has(deathOf(letter))
      ? letter
      : { ...letter, fate: await fateOf(letter).catch(() => null) }));
  const pointing = document.querySelector("dialog[open], .page:hover, .page :focus-visible");
  const justActed = performance.now() - lastActedMs < SETTLE_MS;
  if (!justActed && !(pointing && letters.some((letter) => !letter.fate))) return fresh;
  const groups = old.groups.map((group) =>
    fresh.groups.find((each) => each.error === group.error) ?? { ...group, count: 0 });
  const outdated =
    letters.length !== listed.size ||
    letters.some((letter) => !listed.has(deathOf(letter))) ||
    fresh.groups.some((group) => !groups.includes(group));
  return { ...fresh, letters, groups, next: old.next ?? fresh.next, outdated };
}

function nothing({ next, unreachable }) {
  if (next) return empty("None on this page", "Those that match are further on.");
  if (unreachable.length > 0) return empty("None in the databases that answered");
  return empty("No dead letters here",
    "An item lands here if it uses up its attempts, fails fatally or keeps expiring.");
}

function groupsTable(groups, query, actOnAll) {
  const whose = ({ error, accounts, by_account: largest }) => {
    const [account] = Object.entries(largest).sort((one, other) => other[1] - one[1])[0];
    return [
      link("dead", { account, error }, account),
      accounts > 1 && h("span.faint", ` and ${count(accounts - 1)} more`),
    ];
  };
  const title = ({ error }) => h("a", {
    href: href("dead", { ...functionOf(query), error }),
    "aria-current": error === query.error && "true",
  }, clipped(error));
  return table(groups, (group) => group.error,
    ["Error", title, "wide"],
    ["Dead letters", (group) => count(group.count), "number"],
    ["Accounts", whose],
    ["Last died", (group) => when(group.last_died_at), "number moment"],
    actionsColumn((group) => actOnAll(group, " all")));
}

const lettersTable = (letters) =>
  table(letters, deathOf,
    ["Item", itemLink],
    ["Account", accountLink],
    ["Function", functionLink],
    ["Error", (letter) => clipped(letter.error), "wide"],
    ["Attempts", (letter) => letter.attempts, "number"],
    ["Died", (letter) => (standing(letter) ? h("b", standing(letter)) : when(letter.died_at)),
      "number moment"],
    actionsColumn((letter) => [button("Inspect", () => inspect(letter)), letterButtons([letter])]));

function inspect({ id, error, data, ...scope }) {
  ask({
    title: id,
    scope,
    body: [
      h("h3", "Error"),
      h("pre", error ?? "None was given."),
      h("h3", "Data"),
      h("pre", json(data)),
    ],
  });
}
