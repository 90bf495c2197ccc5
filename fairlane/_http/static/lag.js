// Says when the pages are behind the log, and which of this tab's changes may still wait there.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { notice, prose } from "./widgets.js";

// An import is expected to take a while.
const BEHIND_SECONDS = { events: 10, moves: 10, bulk: 60 };
const CLOCK_SLACK_MS = 1_000;
const PATIENCE_MS = 2_000;
const HINT = "Does `fairlane process` run for it?";

let requests = [];
let latest = { databases: [] };

/** Note that this tab has published something, and return its request. */
export function noteRequest(what) {
  requests.push({ what, at: performance.now() });
  dispatchEvent(new Event("published"));
  return requests.at(-1);
}

/** Until a status shows that the log has been applied up to it. */
export const isWaiting = (request) => requests.includes(request);

/** Whether the log may hold a request, of this tab or another, that the pages do not show yet. */
export const mayBeOutdated = () =>
  requests.length > 0 ||
  latest.databases.some(({ lag_seconds: ages }) => ages?.events * 1000 >= PATIENCE_MS);

/** Ages count back from when the status was asked for, so a slow reply drops no request early. */
const holding = (request, { databases }, at) =>
  databases.filter(({ lag, lag_seconds: ages }) =>
    lag?.events > 0 && at - ages.events * 1000 <= request.at + CLOCK_SLACK_MS);

export function noteApplied(status, at) {
  latest = status;
  requests = requests.filter((each) =>
    at < each.at + CLOCK_SLACK_MS || holding(each, status, at).length > 0);
}

/** The databases whose log is far behind, each with the age of its oldest unapplied event. */
export const behind = ({ databases }) =>
  databases.flatMap(({ name, lag_seconds: lag }) => {
    const ages = Object.entries(lag ?? {}).filter(([lane, age]) => age >= BEHIND_SECONDS[lane]);
    return ages.length > 0 ? [{ name, age: Math.max(...ages.map(([, age]) => age)) }] : [];
  });

export function lagNotices({ status, askedAt: at }) {
  const waiting = requests.filter((each) => at >= each.at + PATIENCE_MS);
  const line = (request) => {
    const names = holding(request, status, at).map(({ name }) => `\`${name}\``).join(" and ");
    return h("p", prose(`${request.what} requested ${duration((at - request.at) / 1000)} ago. ` +
      `Database ${names} has not yet applied the log up to then.`));
  };
  return [
    status.databases.filter(({ ready, owned }) => ready && owned === false).map(({ name }) =>
      notice("bad", "No dequeue service",
        prose(`database \`${name}\` has no owner, so nothing in it starts and its events wait. ` +
          "Does `fairlane serve` run with the dequeue role?"))),
    waiting.length > 0 &&
      notice("warn", "Waiting for a processor", waiting.map(line),
        h("p", "The log keeps what was requested, so there is no need to repeat it.")),
    behind(status).map(({ name, age }) =>
      notice("warn", "Events are waiting in the log",
        prose(`database \`${name}\` is ${duration(age)} behind, and so are these pages. ${HINT}`))),
  ];
}
