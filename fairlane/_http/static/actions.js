// What an operator can do. Each action publishes events; a scope names an account or a part of one.

import { publish } from "./api.js";
import { ask, setback, toast } from "./dialogs.js";
import { h } from "./dom.js";
import { plural } from "./format.js";
import { itemOf } from "./links.js";
import { readSettings, settingsFields } from "./settings.js";
import { action, checkbox } from "./widgets.js";

const FORCE_WARNING = "Items that are running lose their leases, and will run again.";

export async function send(what, events) {
  await publish(events);
  toast("good", `${what} requested`, "It takes effect when a processor reads it from the log.");
  dispatchEvent(new Event("published"));
}

const sendAtOnce = (what, events) =>
  send(what, events).catch((error) => toast(...setback(error, `${what} failed`)));

const levelOf = (scope) =>
  scope.key ? "key" : scope.function ? "function" : scope.env ? "environment" : "account";

const nameOf = (scope) => h("code", scope.key ?? scope.function ?? scope.env ?? scope.account);

export function pauseButton(scope, paused) {
  const verb = paused ? "Resume" : "Pause";
  const event = { type: "configure", ...scope, paused: paused ? null : true };
  return action(`${verb} ${levelOf(scope)}`, () => sendAtOnce(verb, [event]), paused && "solid");
}

export function settingsButton(scope, settings) {
  const level = levelOf(scope);
  const title = level === "environment" ? "Weight" : "Weight and limits";
  return action(title, () => ask({
    title,
    body: [
      h("p", `For ${level} `, nameOf(scope), ". An empty box means the default."),
      settingsFields(level, settings),
    ],
    verb: "Save",
    async act(values) {
      const changes = readSettings(level, settings, values);
      if (Object.keys(changes).length === 0) return;
      await send("Change", [{ type: "configure", ...scope, ...changes }]);
    },
  }));
}

// Naming the death keeps a stale page from acting on a later one.
const deadEvents = (type, letters) =>
  letters.map((letter) => ({ type, ...itemOf(letter), death: letter.death }));

const describe = (letters) =>
  letters.length === 1 ? h("code", letters[0].id) : plural(letters.length, "dead letter");

export function redriveButton(letters, text = "Redrive") {
  const events = deadEvents("redrive", letters);
  if (letters.length === 1) return action(text, () => sendAtOnce("Redrive", events));
  return action(text, () => ask({
    title: "Redrive these dead letters?",
    body: h("p", describe(letters), " will be queued again, with fresh attempts."),
    verb: "Redrive",
    act: () => send("Redrive", events),
  }));
}

export const discardButton = (letters, text = "Discard") =>
  action(text, () => ask({
    title: "Discard for good?",
    body: h("p", describe(letters), " will be removed, data and all. This cannot be undone."),
    verb: "Discard",
    danger: true,
    act: () => send("Discard", deadEvents("discard", letters)),
  }), "danger");

export const cancelButton = (item) =>
  action("Cancel item", () => ask({
    title: "Cancel this item?",
    body: h("p",
      h("code", item.id),
      item.state === "running" ? " will be asked to stop, and not retried." : " will never run.",
      " Its id cannot be enqueued again during the dedupe window."),
    verb: "Cancel item",
    danger: true,
    act: () => send("Cancel", [{ type: "cancel", ...itemOf(item) }]),
  }), "danger");

export function moveButton({ account, shard }, shards) {
  const option = ({ name, database, accounts }) =>
    h("option", { value: name, disabled: name === shard },
      `${name} (database ${database}, ${plural(accounts, "account")})`);
  return action("Move", () => ask({
    title: "Move this account",
    body: [
      h("p", h("code", account), " is on shard ", h("code", shard),
        ". Each of its functions stops starting items until those that are running have ended."),
      h("label.field",
        h("span", "To shard"),
        h("select", { name: "to", required: true },
          h("option", { value: "" }, "Choose a shard"),
          shards.map(option))),
      checkbox(`Force. ${FORCE_WARNING}`, { name: "force" }),
    ],
    verb: "Move",
    act: ({ to, force }) => send("Move", [{ type: "move", account, to, force: Boolean(force) }]),
  }));
}

export const forceButton = ({ account, to }) =>
  action("Force", () => ask({
    title: "Force this move?",
    body: h("p", "The move of ", h("code", account), ` will wait no longer. ${FORCE_WARNING}`),
    verb: "Force",
    danger: true,
    act: () => send("Forced move", [{ type: "move", account, to, force: true }]),
  }), "danger");
