// A group of items: how many have ended, and how.

import { send } from "./actions.js";
import { get, getIfKnown } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { count, plural } from "./format.js";
import { accountLink, crumbs, functionLink, groupLink, href, itemLink } from "./links.js";
import { itemsCard, searchItems } from "./search.js";
import { action, badge, card, figures, heading, meter, notice, number } from "./widgets.js";

/** The group's status, or null if it is not known. */
export const readGroup = (account, id) => getIfKnown("groups", { account, id });

export const group = {
  title: "Group",
  section: "accounts",

  async read({ query: { account, id, state }, after }) {
    const [found, list] = await Promise.all([
      get("groups", { account, id }),
      searchItems({ account, group: id, state }, after),
    ]);
    const { then } = found;
    const isThen = (item) => ["env", "function", "id"].every((name) => item[name] === then?.[name]);
    return { found, list: { ...list, items: list.items.filter((item) => !isThen(item)) } };
  },

  lead: ({ query }) => crumbs(accountLink(query)),

  draw: ({ found, list }, view) => [
    heading([h("span.name", found.id), stateOf(found)],
      "A group. Each member counts by how its work has ended.",
      !found.finished && !found.was_cancelled && cancelButton(found)),
    lacksMembers(found) && notice("warn", "Only partly published",
      `${count(found.missing)} of its ${plural(found.size, "member")} have not arrived. `,
      "If the publish has failed, repeat it or cancel the group."),
    card("Members", null, progress(found)),
    itemsCard(list, view),
  ],
};

const lacksMembers = (found) => found.missing > 0 && !found.was_cancelled;

/** For another page, such as a member's. */
export const groupCard = (found) =>
  card("Group", [groupLink(found.account, found.id), stateOf(found)], progress(found));

function stateOf(found) {
  const { finished, was_cancelled: cancelled } = found;
  if (cancelled) return badge("quiet", finished ? "Cancelled" : "Being cancelled");
  if (lacksMembers(found)) return badge("warn", "Lacks members");
  return finished ? badge("good", "Finished") : badge("info", "Under way");
}

function progress(found) {
  const { account, id, size, pending, then } = found;
  const ended = (state, kind) =>
    found[state]
      ? h("a", { class: kind, href: href("group", { account, id, state }) }, count(found[state]))
      : number(0);
  return [
    figures("facts",
      ["Pending", number(pending)],
      found.missing > 0 && ["Not published", number(found.missing)],
      ["Completed", ended("completed")],
      ["Dead", ended("dead", "alarming")],
      ["Cancelled", ended("cancelled")],
      ["Skipped", ended("skipped")],
      then && ["Then", [functionLink(then), " / ", itemLink(then)]]),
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
    act: () => send("Cancel", { type: "cancel_group", account, id }),
  }), "danger");
