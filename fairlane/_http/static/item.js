// One item: its explanation, history and data.

import { cancelButton, pauseButton } from "./actions.js";
import { get } from "./api.js";
import { h } from "./dom.js";
import { capital, duration } from "./format.js";
import { groupCard, readGroup } from "./group.js";
import { letterButtons } from "./letters.js";
import { accountLink, functionLink, functionOf, href, itemLink, itemOf, keyLink } from "./links.js";
import { runningTable } from "./queue.js";
import { verdict } from "./reasons.js";
import { namesOneItem, search, searchForm, searchResults } from "./search.js";
import { card, clipped, figures, heading, prose, table, when } from "./widgets.js";

const OUTCOMES = {
  complete: "Completed",
  fail: "Failed",
  snooze: "Snoozed",
  release: "Released",
  expired: "Lease expired",
};

let lastData = null;

export const item = {
  title: "Find an item",

  async read(view) {
    if (!namesOneItem(view.query)) return search(view);
    const found = await get("items", itemOf(view.query));
    const [data, group] = await Promise.all([
      readData(found),
      found.group && readGroup(found.account, found.group),
    ]);
    return { ...found, data, group };
  },

  lead: (view) => [
    heading("Find an item", "What has happened to it, and why it waits."),
    searchForm(view),
  ],

  draw(found, view) {
    if (!found.id) return searchResults(found, view);
    const { tone, text } = verdict(found);
    return [
      h("section.card.verdict", { class: tone, "aria-label": "Explanation" },
        h("div", h("h2", text), h("p", prose(found.message), blockedBy(found))),
        h("div.actions", remedies(found))),
      card("Details", null, details(found)),
      found.holders.length > 0 &&
        card("Holding the slots", null, runningTable(found.account, found.holders)),
      found.group && groupCard(found.group),
      found.progress != null && jsonCard("Progress", found.progress),
      found.result != null && jsonCard("Result", found.result),
      Boolean(found.result_error) && card("No result", null, h("pre", found.result_error)),
      Boolean(found.error) && card("Last error", null, h("pre", found.error)),
      found.history.length > 0 && card("History", null, historyTable(found.history)),
      found.data !== undefined && jsonCard("Data", found.data),
    ];
  },
};

/** An item's data may be large and never changes, so it is read once. It goes when the item ends. */
async function readData(found) {
  const enqueue = JSON.stringify([itemOf(found), found.enqueued_at]);
  if (lastData?.enqueue !== enqueue) {
    if (!["queued", "running", "dead"].includes(found.state)) return undefined;
    const reply = await get("items/data", itemOf(found)).catch(() => null);
    if (!reply) return undefined;
    lastData = { enqueue, data: reply.data };
  }
  return lastData.data;
}

const jsonCard = (title, value) => card(title, null, h("pre", JSON.stringify(value, null, 2)));

function blockedBy(found) {
  const other = found.behind ? { ...functionOf(found), id: found.behind } : found.holders[0];
  return other && [" See ", itemLink({ account: found.account, ...other }), "."];
}

function historyTable(runs) {
  const seconds = (run) => (Date.parse(run.ended_at) - Date.parse(run.started_at)) / 1000;
  return table(runs.toReversed(), (run) => run.started_at,
    ["Outcome", (run) => OUTCOMES[run.outcome] ?? run.outcome],
    ["Executor", (run) => h("span.name", run.executor)],
    ["Started", (run) => when(run.started_at), "number"],
    ["Took", (run) => duration(seconds(run)), "number"],
    ["Error", (run) => clipped(run.error), "wide"]);
}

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
    reason === "paused" && pauseButton(blocker(found), true, found.source ?? "own"),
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
    found.priority !== 0 && ["Priority", found.priority],
    found.skipped_by && ["Skipped for", itemLink({ ...found, id: found.skipped_by })],
    found.executor && ["Executor", h("span.name", found.executor)],
    moment("Enqueued", found.enqueued_at),
    moment("Due", found.due_at),
    moment("Must start by", found.start_by),
    moment("Started", found.started_at),
    moment("Lease expires", found.expires_at),
    moment("Ended", found.ended_at),
    live && ["Failed attempts", found.attempts],
    live && ["Expired leases", found.expiries]);
}
