// Redriving and discarding. Each action names the deaths that the operator saw, and no others.

import { announce, atOnce, send } from "./actions.js";
import { get, mayAct, post } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { capital, count, plural } from "./format.js";
import { itemOf } from "./links.js";

const NAMED_ACCOUNTS = 5;
const EFFECTS = {
  redrive: "will be queued again, with fresh attempts.",
  discard: "will be removed, data and all. This cannot be undone.",
};

// What this tab has asked for, by death, since a processor may take a while to apply it.
const requests = new Map();
export let lastActedMs = -Infinity;

export const deathOf = (letter) => JSON.stringify([itemOf(letter), letter.death]);

/** Why a letter takes no more actions, if it does not. */
export const standing = (letter) => letter.fate ?? requests.get(deathOf(letter));

/** What has become of a death, or null if it still stands. */
export async function fateOf(letter) {
  const now = await get("items", itemOf(letter)).catch((error) => {
    if (error.status !== 404) throw error;
  });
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
  await send(capital(type), letters.map((each) => ({ type, ...itemOf(each), death: each.death })));
  for (const letter of letters) requests.set(deathOf(letter), `${capital(type)} requested`);
  lastActedMs = performance.now();
}

function confirm(type, subject, { accounts, by_account: largest }, act) {
  const others = accounts - Object.keys(largest).length;
  ask({
    title: type === "redrive" ? "Redrive these dead letters?" : "Discard for good?",
    body: [
      h("p", subject, ` ${EFFECTS[type]}`),
      h("ul", { "aria-label": "Accounts" },
        Object.entries(largest).map(([account, size]) =>
          h("li", `${count(size)} of account `, h("code", account))),
        others > 0 && h("li", `the rest of ${plural(others, "other account")}`)),
    ],
    verb: capital(type),
    danger: type === "discard",
    act,
  });
}

function ownersOf(letters) {
  const owners = [...Map.groupBy(letters, (letter) => letter.account)]
    .map(([account, own]) => [account, own.length])
    .sort((one, other) => other[1] - one[1]);
  const largest = Object.fromEntries(owners.slice(0, NAMED_ACCOUNTS));
  return { accounts: owners.length, by_account: largest };
}

// One that is spent stays in its place, so that it keeps the focus and nothing slides under it.
const spendable = (type, text, spent, onclick) =>
  mayAct() && h("button", {
    type: "button",
    class: type === "discard" && "danger",
    "aria-disabled": spent && "true",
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
      : () => confirm(type, subject, ownersOf(letters), act);
    return spendable(type, capital(type) + suffix, letters.length === 0, onclick);
  });
}

/** The same for all of a group. The service refuses if its members have changed. */
export const groupButtons = (group, suffix) =>
  Object.keys(EFFECTS).map((type) => {
    const subject = [
      plural(group.count, "dead letter"),
      group.error != null && [" with the error ", h("code", group.error)],
    ];
    async function act() {
      await post(`dead/${type}`, { seen: group.seen });
      requests.set(group.seen, true);
      lastActedMs = performance.now();
      announce(capital(type));
    }
    const spent = group.count === 0 || requests.has(group.seen);
    return spendable(type, capital(type) + suffix, spent, () => confirm(type, subject, group, act));
  });
