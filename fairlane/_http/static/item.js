// Looking an item up, and its explanation.

import { cancelButton, pauseButton } from "./actions.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { capital } from "./format.js";
import { letterButtons } from "./letters.js";
import { accountLink, functionLink, functionOf, href, itemLink, itemOf, keyLink } from "./links.js";
import { runningTable } from "./queue.js";
import { verdict } from "./reasons.js";
import { card, empty, field, figures, heading, prose, submitted, when } from "./widgets.js";

export const item = {
  title: "Find an item",

  read: async ({ query }) => (query.id ? get("items", itemOf(query)) : {}),

  lead({ query }) {
    const box = (label, name, props = { required: true }) =>
      field(label, { name, value: query[name], maxlength: 256, ...props });
    const open = (values) => location.assign(href("item", itemOf(values)));
    return [
      heading("Find an item", "What has happened to it, and why it waits."),
      h("form.card.fields.lookup", { onsubmit: submitted(open) },
        box("Account", "account"),
        box("Function", "function"),
        box("Id", "id"),
        box("Environment", "env", { placeholder: "default" }),
        h("button.solid", "Explain")),
    ];
  },

  draw(found) {
    if (!found.id) {
      return empty("Name an item above", "An item that has ended is known for the dedupe window. ",
        "With no id at hand, start from its ", h("a", { href: href("accounts") }, "account"), ".");
    }
    const { tone, text } = verdict(found);
    return [
      h("section.card.verdict", { class: tone, "aria-label": "Explanation" },
        h("div", h("h2", text), h("p", prose(found.message))),
        h("div.actions", remedies(found))),
      card("Details", null, details(found)),
      Boolean(found.error) && card("Last error", null, h("pre", found.error)),
      found.holders.length > 0 &&
        card("Holding the slots", null, runningTable(found.account, found.holders)),
    ];
  },
};

/** The account, environment, function or key whose pause or limit holds the item back. */
function blocker(found) {
  const { account, env, key, level } = found;
  const own = functionOf(found);
  const scopes = { account: { account }, environment: { account, env }, key: { ...own, key } };
  return scopes[level] ?? own;
}

function remedies(found) {
  const { state, reason, level } = found;
  const open = (text, page, query) => h("a.button", { href: href(page, query) }, text);
  if (state === "dead") return letterButtons([found]);
  return [
    reason === "paused" && pauseButton(blocker(found), true),
    ["throttled", "concurrency"].includes(reason) &&
      open(`See the ${level}`, level, blocker(found)),
    ["moving", "replaying"].includes(reason) && open("See the move", "moves"),
    ["queued", "running"].includes(state) && !found.cancelled && cancelButton(found),
  ];
}

function details(found) {
  const moment = (label, at) => at && [label, when(at)];
  const live = found.enqueued_at != null;
  return figures("facts",
    ["Id", h("span.name", found.id)],
    ["Account", accountLink(found)],
    ["Function", functionLink(found)],
    found.key && ["Key", keyLink(found)],
    ["State", capital(found.state)],
    found.behind && ["Behind", itemLink({ ...found, id: found.behind })],
    found.skipped_by && ["Skipped for", itemLink({ ...found, id: found.skipped_by })],
    found.executor && ["Executor", h("span.name", found.executor)],
    moment("Enqueued", found.enqueued_at),
    moment("Due", found.due_at),
    moment("Started", found.started_at),
    moment("Lease expires", found.expires_at),
    moment("Ended", found.ended_at),
    live && ["Failed attempts", found.attempts],
    live && ["Expired leases", found.expiries]);
}
