// What an operator can do. Each action publishes events; a scope names an account or a part of one.

import { get, publish } from "./api.js";
import { isSecondClick } from "./clicks.js";
import { ask, setback, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { isWaiting, noteRequest } from "./lag.js";
import { itemOf } from "./links.js";
import { readSettings, settingsFields } from "./settings.js";
import { action, checkbox } from "./widgets.js";

const FORCE_WARNING = "Items that are running lose their leases, and will run again.";
const CANCEL_WARNING = "Its lease ends now, which frees its limits and its key. The handler may " +
  "still be running when the next item starts.";

let lastClick = null;
// This tab's latest request to erase each account.
const erasures = new Map();

/** Returns the request, for `isWaiting`. */
export function announce(what) {
  toast("good", `${what} requested`, "It takes effect when a processor reads it from the log.");
  return noteRequest(what);
}

export async function send(what, event) {
  if (event.account) await requireAccount(event.account);
  await publish([event]);
  const request = announce(what);
  if (event.type === "erase") erasures.set(event.account, request);
}

/** An event would bring an erased account back. A database that is down is no reason to refuse. */
async function requireAccount(account) {
  const gone = isWaiting(erasures.get(account)) ||
    await get("account", { account }).then(() => false, (error) => error.status === 404);
  if (gone) refuse("the account has been erased");
}

/** The click handler of an action that does not ask first. */
export const atOnce = (what, act) => (click) => {
  // The page may have changed under the pointer, so a second click may be on another action.
  if (isSecondClick(click, lastClick)) return;
  lastClick = click;
  act().catch((error) => toast(...setback(error, `${what} failed`)));
};

function refuse(reason) {
  throw new Error(`Nothing was done: ${reason} since this was opened. Look at the page again.`);
}

export const levelOf = (scope) =>
  scope.key ? "key" : scope.function ? "function" : scope.env ? "environment" : "account";

export const nameOf = (scope) =>
  h("code", scope.key ?? scope.function ?? scope.env ?? scope.account);

/** `source` is where the pause comes from. Unsetting would not end one that is a default. */
export function pauseButton(scope, paused, source = "own") {
  const verb = paused ? "Resume" : "Pause";
  const resumed = source === "own" ? null : false;
  const event = { type: "configure", ...scope, paused: paused ? resumed : true };
  const onclick = atOnce(verb, () => send(verb, event));
  return action(`${verb} ${levelOf(scope)}`, onclick, paused && "solid");
}

export function settingsButton(scope, settings, inherited = {}) {
  const level = levelOf(scope);
  const title = level === "environment" ? "Weight" : "Weight and limits";
  return action(title, () => ask({
    title,
    scope,
    body: [
      h("p", "An empty box takes the default that it shows."),
      settingsFields(level, settings, inherited),
    ],
    verb: "Save",
    async act(values) {
      const changes = readSettings(level, settings, values, inherited);
      if (Object.keys(changes).length === 0) return;
      await send("Change", { type: "configure", ...scope, ...changes });
    },
  }));
}

/** `force` is for a running item whose handler ignores a cancel. */
export function cancelButton(item, force = false) {
  const verb = force ? "Force cancel" : "Cancel item";
  const effect = force ? ` will be cancelled. ${CANCEL_WARNING}`
    : item.state === "running" ? " will be asked to stop, and not retried."
    : item.steps?.length > 0 ? " will run no more steps."
    : " will never run.";
  return action(verb, () => ask({
    title: force ? "Cancel this item by force?" : "Cancel this item?",
    scope: item,
    body: h("p", h("code", item.id), effect,
      item.steps?.some((step) => step.children) && " Its children are cancelled too, and theirs.",
      " Its id cannot be enqueued again during the dedupe window."),
    verb,
    danger: true,
    async act() {
      await requireUnchanged(item, (state) => state === item.state);
      await send("Cancel", { type: "cancel", ...itemOf(item), force });
    },
  }), "danger");
}

/** Refuse unless it is still the same item, in a state that `fits`. */
export async function requireUnchanged(item, fits) {
  const { state, enqueued_at: enqueuedAt } = await get("items", itemOf(item));
  if (!fits(state)) refuse(`the item has gone from ${item.state} to ${state}`);
  if (enqueuedAt !== item.enqueued_at) refuse("another item has taken its id");
}

// A move keeps this from its request to its end.
const planOf = ({ shard, move }) => JSON.stringify([move?.to ?? shard, move?.next_to ?? null]);

export function moveButton(own, shards) {
  const { account, shard, move } = own;
  const waiting = move && (move.to === shard ? move.next_to : move.to);
  const option = ({ name, database, accounts }) =>
    h("option", { value: name, disabled: name === shard && !waiting },
      `${name} (database ${database}, ${plural(accounts, "account")})`);
  return action("Move", () => ask({
    title: "Move this account",
    body: [
      h("p", h("code", account), " is on shard ", h("code", shard),
        ". Each of its functions stops starting items until those that are running have ended."),
      waiting && h("p", "This takes the place of its move to ", h("code", waiting),
        ", which has not begun. To call that off, choose ", h("code", shard), "."),
      h("label.field",
        h("span", "To shard"),
        h("select", { name: "to", required: true },
          h("option", { value: "" }, "Choose a shard"),
          shards.map(option))),
      checkbox(`Force. ${FORCE_WARNING}`, { name: "force" }),
    ],
    verb: "Move",
    async act({ to, force }) {
      if (planOf(await get("account", { account })) !== planOf(own)) {
        refuse("another move of this account has been requested");
      }
      const forced = Boolean(force) && to !== shard;
      await send("Move", { type: "move", account, to, force: forced });
    },
  }));
}
