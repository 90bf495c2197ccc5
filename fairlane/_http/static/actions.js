// What an operator can do. Each action publishes events; a scope names an account or a part of one.

import { get, publish } from "./api.js";
import { ask, setback, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { itemOf } from "./links.js";
import { readSettings, settingsFields } from "./settings.js";
import { action, checkbox } from "./widgets.js";

const FORCE_WARNING = "Items that are running lose their leases, and will run again.";
const SECOND_CLICK_MS = 1_500;
const SAME_SPOT_PIXELS = 4;

let lastClick = null;

export function announce(what) {
  toast("good", `${what} requested`, "It takes effect when a processor reads it from the log.");
  dispatchEvent(new CustomEvent("published", { detail: what }));
}

export async function send(what, events) {
  await publish(events);
  announce(what);
}

/** The click handler of an action that does not ask first. */
export const atOnce = (what, act) => (click) => {
  // The page may have changed under the pointer, so a second click may be on another action.
  const repeated = click.detail > 0 && lastClick !== null &&
    click.timeStamp - lastClick.timeStamp < SECOND_CLICK_MS &&
    Math.hypot(click.x - lastClick.x, click.y - lastClick.y) <= SAME_SPOT_PIXELS;
  if (repeated) return;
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
  const onclick = atOnce(verb, () => send(verb, [event]));
  return action(`${verb} ${levelOf(scope)}`, onclick, paused && "solid");
}

export function settingsButton(scope, settings, inherited = {}) {
  const level = levelOf(scope);
  const title = level === "environment" ? "Weight" : "Weight and limits";
  return action(title, () => ask({
    title,
    body: [
      h("p", `For ${level} `, nameOf(scope), ". An empty box takes the default that it shows."),
      settingsFields(level, settings, inherited),
    ],
    verb: "Save",
    async act(values) {
      const changes = readSettings(level, settings, values, inherited);
      if (Object.keys(changes).length === 0) return;
      await send("Change", [{ type: "configure", ...scope, ...changes }]);
    },
  }));
}

export const cancelButton = (item) =>
  action("Cancel item", () => ask({
    title: "Cancel this item?",
    body: h("p",
      h("code", item.id),
      item.state === "running" ? " will be asked to stop, and not retried." : " will never run.",
      " Its id cannot be enqueued again during the dedupe window."),
    verb: "Cancel item",
    danger: true,
    async act() {
      const { state, enqueued_at: enqueuedAt } = await get("items", itemOf(item));
      if (state !== item.state) refuse(`the item has gone from ${item.state} to ${state}`);
      if (enqueuedAt !== item.enqueued_at) refuse("another item has taken its id");
      await send("Cancel", [{ type: "cancel", ...itemOf(item) }]);
    },
  }), "danger");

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
      await send("Move", [{ type: "move", account, to, force: forced }]);
    },
  }));
}
