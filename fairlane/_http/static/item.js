// One item: its explanation, history and data.

import { cancelButton, pauseButton } from "./actions.js";
import { get, getIfKnown } from "./api.js";
import { h } from "./dom.js";
import { capital, duration, json } from "./format.js";
import { groupCard, readGroup } from "./group.js";
import { letterButtons, standing } from "./letters.js";
import {
  accountLink, crumbs, executorLink, functionLink, functionOf, href, itemLink, itemOf, keyLink,
  redirect,
} from "./links.js";
import { runningTable } from "./queue.js";
import { verdict } from "./reasons.js";
import { signalButton, timeline } from "./timeline.js";
import { card, clipped, empty, figures, heading, prose, table, when } from "./widgets.js";

const OUTCOMES = {
  complete: "Completed",
  fail: "Failed",
  snooze: "Snoozed",
  release: "Released",
  park: "Began to wait",
  expired: "Lease expired",
};

export const item = {
  title: "Item",
  section: "search",

  async read({ query, stale, last }) {
    const from = location.hash;
    // With no environment, it may be in any.
    const find = query.env ? get : getIfKnown;
    const found = query.id && query.account && query.function && await find("items", itemOf(query));
    if (!found) {
      redirect(from, href("search", query));
      return {};
    }
    const [data, group] = await Promise.all([
      readData(found, stale ? null : last),
      found.group && readGroup(found.account, found.group),
    ]);
    return { ...found, ...data, group };
  },

  lead: ({ query }) => query.account && query.function &&
    crumbs(accountLink(query), functionLink({ env: "default", ...query })),

  draw(found, view) {
    if (!found.id) return empty("Searching…");
    const { tone, text } = verdict(found);
    return [
      heading(h("span.name", found.id), found.steps.length > 0 ? "A workflow" : "An item"),
      h("section.card.verdict", { class: tone, "aria-label": "Explanation" },
        h("div", h("h2", text), h("p", prose(found.message), blockedBy(found))),
        h("div.actions", remedies(found))),
      card("Details", null, details(found)),
      found.steps.length > 0 && timeline(found, view),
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

/** An item's data may be large and never changes, so it is read once. It may go when it ends. */
async function readData(found, last) {
  if (last?.dataRead && last.enqueued_at === found.enqueued_at) {
    return { data: last.data, dataRead: true };
  }
  if (["cancelled", "skipped"].includes(found.state)) return {};
  return getIfKnown("items/data", itemOf(found)).then(
    (reply) => ({ data: reply?.data, dataRead: Boolean(reply) || found.state === "completed" }),
    () => ({}));
}

const jsonCard = (title, value) => card(title, null, h("pre", json(value)));

function blockedBy(found) {
  const other = found.behind ? { ...functionOf(found), id: found.behind } : found.holders[0];
  return other && [" See ", itemLink({ account: found.account, ...other }), "."];
}

function historyTable(runs) {
  const seconds = (run) => (Date.parse(run.ended_at) - Date.parse(run.started_at)) / 1000;
  return table(runs.toReversed(), (run) => run.started_at,
    ["Outcome", (run) => OUTCOMES[run.outcome] ?? run.outcome],
    ["Executor", executorLink],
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
  if (state === "dead") return [h("b", standing(found)), letterButtons([found])];
  const live = ["queued", "running"].includes(state);
  return [
    reason === "paused" && pauseButton(blocker(found), true, found.source ?? "own"),
    ["throttled", "concurrency"].includes(reason) && (level === "total"
      ? open("See the total", "defaults", { function: found.function })
      : open(`See the ${level}`, level, blocker(found))),
    ["moving", "replaying"].includes(reason) && open("See the move", "moves"),
    live && found.steps.length > 0 && signalButton(found),
    live && !found.cancelled && cancelButton(found),
    state === "running" && cancelButton(found, true),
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
    found.parent && ["Parent",
      [itemLink({ ...found, ...found.parent }), ", step ", h("code", found.parent.step)]],
    ["State", capital(found.state)],
    found.priority !== 0 && ["Priority", found.priority],
    found.skipped_by && ["Skipped for", itemLink({ ...found, id: found.skipped_by })],
    found.executor && ["Executor", executorLink(found)],
    moment("Enqueued", found.enqueued_at),
    !found.step && moment("Due", found.due_at),
    moment("Must start by", found.start_by),
    moment("Started", found.started_at),
    moment("Lease expires", found.expires_at),
    moment("Ended", found.ended_at),
    live && ["Failed attempts", found.attempts],
    live && ["Expired leases", found.expiries]);
}
