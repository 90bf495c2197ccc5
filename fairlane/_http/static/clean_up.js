// The two actions that cannot be undone and cover many items. Each asks for the account's name.

import { levelOf, nameOf, send } from "./actions.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { href, redirect } from "./links.js";
import { action, notice } from "./widgets.js";

export const purgeButton = (scope) =>
  action("Purge", () => ask({
    title: `Purge this ${levelOf(scope)}?`,
    scope,
    body: h("p",
      "Every item of ", nameOf(scope), " that has been published so far will be cancelled,",
      " running items and dead letters too. Later items will run. This cannot be undone."),
    verb: "Purge",
    danger: true,
    confirm: scope.account,
    act: () => send("Purge", { type: "purge", ...scope }),
  }), "danger");

export const eraseButton = ({ account }) =>
  action("Erase", () => ask({
    title: "Erase this account?",
    body: h("p",
      h("code", account), " will be removed from every database, with its items, results,",
      " schedules and settings. This cannot be undone."),
    verb: "Erase",
    danger: true,
    confirm: account,
    async act() {
      const from = location.hash;
      await send("Erase", { type: "erase", account });
      redirect(from, href("accounts"));
    },
  }), "danger");

export const purgingNotice = ({ purging }) =>
  purging && notice("warn", "Clearing purged items", "They will not run, but are still counted.");
