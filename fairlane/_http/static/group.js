// A group of items: how many have ended, and how.

import { send } from "./actions.js";
import { get } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { accountLink, crumbs, link } from "./links.js";
import { deadLink } from "./usage.js";
import { action, badge, card, figures, heading, meter, number } from "./widgets.js";

export const groupLink = (account, id) => link("group", { account, id }, id);

/** The group's status, or null if it is not known. */
export const readGroup = (account, id) =>
  get("groups", { account, id }).catch((error) => {
    if (error.status !== 404) throw error;
    return null;
  });

export const group = {
  title: "Group",
  section: "accounts",

  read: ({ query }) => get("groups", { account: query.account, id: query.id }),

  lead: ({ query }) => crumbs(accountLink(query)),

  draw: (found) => [
    heading([h("span.name", found.id), stateOf(found)],
      "A group. Each member counts by how its work has ended.",
      !found.finished && !found.was_cancelled && cancelButton(found)),
    card("Members", null, progress(found)),
  ],
};

/** For another page, such as a member's. */
export const groupCard = (found) =>
  card("Group", [groupLink(found.account, found.id), stateOf(found)], progress(found));

function stateOf({ finished, was_cancelled: cancelled }) {
  if (cancelled) return badge("quiet", finished ? "Cancelled" : "Being cancelled");
  return finished ? badge("good", "Finished") : badge("info", "Under way");
}

function progress(found) {
  const { account, size, pending } = found;
  return [
    figures("facts",
      ["Pending", number(pending)],
      ...(found.missing ? [["Not published", number(found.missing)]] : []),
      ["Completed", number(found.completed)],
      ["Dead", deadLink(found.dead, { account })],
      ["Cancelled", number(found.cancelled)],
      ["Skipped", number(found.skipped)]),
    h("div.progress",
      meter(size ? 1 - pending / size : 1),
      h("span", `${count(size - pending)} of ${count(size)} have ended`)),
  ];
}

const cancelButton = ({ account, id, pending }) =>
  action("Cancel group", () => ask({
    title: "Cancel this group?",
    body: h("p", "Up to ", plural(pending, "member"), " of group ", h("code", id), " of account ",
      h("code", account), " will be cancelled: all that have not ended."),
    verb: "Cancel group",
    danger: true,
    act: () => send("Cancel", [{ type: "cancel_group", account, id }]),
  }), "danger");
