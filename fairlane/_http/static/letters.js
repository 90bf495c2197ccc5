// Redriving and discarding. Each action names the deaths that the operator saw, and no others.

import { announce, atOnce } from "./actions.js";
import { getIfKnown, mayAct, post, publish } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { capital, count, plural } from "./format.js";
import { isWaiting, mayBeOutdated } from "./lag.js";
import { functionOf, itemOf } from "./links.js";

const EFFECTS = {
  redrive: "will be queued again, with fresh attempts.",
  discard: "will be removed, data and all. This cannot be undone.",
};

// What this tab has asked for, by death, since a processor may take a while to apply it.
const requests = new Map();
// And its actions on whole groups, which also cover letters that it has not listed.
const sweeps = [];
export let lastActedMs = -Infinity;

export const deathOf = (letter) => JSON.stringify([itemOf(letter), letter.death]);

/** Whether two filters can match the same letter. A letter is a filter that matches itself. */
const overlap = (one, other) =>
  ["account", "env", "function", "error"].every((name) =>
    one[name] == null || other[name] == null || one[name] === other[name]);

const covers = ({ filter, until }, letter) =>
  Date.parse(letter.died_at) <= until &&
  overlap(filter, { ...functionOf(letter), error: letter.error_group });

/** Why a letter takes no more actions, if it does not. */
export const standing = (letter) =>
  letter.fate ??
  requests.get(deathOf(letter)) ??
  sweeps.find((sweep) => sweep.whole && letter.error_group != null && covers(sweep, letter))?.label;

function mark(type, letters) {
  for (const letter of letters) requests.set(deathOf(letter), labelOf(type));
  lastActedMs = performance.now();
}

const labelOf = (type) => `${capital(type)} requested`;

/** What has become of a death, or null if it still stands. */
export async function fateOf(letter) {
  const now = await getIfKnown("items", itemOf(letter));
  if (now?.state === "dead") return now.death === letter.death ? null : "Died again";
  return !now || now.state === "cancelled" ? "Removed" : "Redriven";
}

async function actOn(type, letters) {
  lastActedMs = performance.now();
  const fates = await Promise.all(letters.map(fateOf));
  const changed = fates.findIndex(Boolean);
  if (changed >= 0) {
    const fate = fates[changed].toLowerCase();
    throw new Error(`Nothing was done: since it was listed, \`${letters[changed].id}\` has ` +
      `${fate === "died again" ? fate : `been ${fate}`}. Look at the page again.`);
  }
  await publish(letters.map((each) => ({ type, ...itemOf(each), death: each.death })));
  mark(type, letters);
  announce(capital(type));
}

/** `owners` are the lines of a list that says whose the letters are. */
function confirm(type, { subject, scope, owners, note }, act) {
  ask({
    title: type === "redrive" ? "Redrive these dead letters?" : "Discard for good?",
    scope,
    body: [
      h("p", subject, ` ${EFFECTS[type]}`),
      h("ul", { "aria-label": "Accounts" }, owners.map((line) => line && h("li", line))),
      note && h("p", note),
      mayBeOutdated() && h("p", "It may take fewer: the log has events that are not applied yet, " +
        "and an earlier redrive or discard among them comes first."),
    ],
    verb: capital(type),
    danger: type === "discard",
    act,
  });
}

const ofAccount = (size, account) => [`${count(size)} of account `, h("code", account)];

function ownersOf(letters) {
  const parts = [...Map.groupBy(letters, (letter) => JSON.stringify(functionOf(letter))).values()];
  return parts.sort((one, other) => other.length - one.length).map(({ length, 0: first }) => [
    ofAccount(length, first.account),
    ", function ", h("code", first.function), ", environment ", h("code", first.env),
  ]);
}

// One that is spent stays in its place, so that it keeps the focus and nothing slides under it.
const spendable = (type, text, spent, onclick, title) =>
  mayAct() && h("button", {
    type: "button",
    class: type === "discard" && "danger",
    "aria-disabled": spent && "true",
    title,
    onclick: spent ? null : onclick,
  }, text);

/** Redrive and Discard, for one letter or for those of a page. */
export function letterButtons(listed, suffix = "") {
  const letters = listed.filter((letter) => !standing(letter));
  const subject =
    letters.length === 1 ? h("code", letters[0].id) : plural(letters.length, "dead letter");
  return Object.keys(EFFECTS).map((type) => {
    const act = () => actOn(type, letters);
    const onclick = type === "redrive" && !suffix
      ? atOnce("Redrive", act)
      : () => confirm(type, { subject, owners: ownersOf(letters) }, act);
    return spendable(type, capital(type) + suffix, letters.length === 0, onclick);
  });
}

/**
 * The same for all of a group, within the `scope` of a list. `listed` has the letters of its last
 * reading: a row that was only kept in place may be in a database that the group leaves out.
 * The service refuses if the group's members have changed.
 */
export function groupButtons(group, suffix, { scope, listed, complete, unreachable }) {
  const filter = { ...scope, error: group.error };
  const others = group.accounts - Object.keys(group.by_account).length;
  const every = h("span.faint", "every one");
  const about = {
    subject: [
      plural(group.count, "dead letter"),
      group.error != null && [" with the error ", h("code", group.error)],
    ],
    scope: { ...scope, env: scope.env ?? every, function: scope.function ?? every },
    owners: [
      ...Object.entries(group.by_account).map(([account, size]) => ofAccount(size, account)),
      others > 0 && `the rest of ${plural(others, "other account")}`,
    ],
    note: unreachable.length > 0 &&
      `Those in database ${unreachable.join(" and ")} could not be listed, and stay as they are.`,
  };
  // Until that is applied, this group's count has letters that are already spoken for.
  const earlier = sweeps.find((sweep) =>
    sweep.seen === group.seen || (isWaiting(sweep.request) && overlap(sweep.filter, filter)));
  return Object.keys(EFFECTS).map((type) => {
    async function act() {
      await post(`dead/${type}`, { seen: group.seen });
      const sweep = {
        filter,
        seen: group.seen,
        until: Date.parse(group.last_died_at),
        whole: complete && unreachable.length === 0,
        label: labelOf(type),
        request: announce(capital(type)),
      };
      mark(type, listed.filter((letter) => !standing(letter) && covers(sweep, letter)));
      sweeps.push(sweep);
    }
    return spendable(type, capital(type) + suffix, group.count === 0 || Boolean(earlier),
      () => confirm(type, about, act),
      earlier && `${earlier.label} for some of these. Wait for a processor to apply that.`);
  });
}
