// Why work waits. A queue's `why` is the service's explanation of the item that has waited longest.

import { capital } from "./format.js";
import { badge } from "./widgets.js";

const NOTABLE_WAIT_SECONDS = 2;

const REASONS = {
  not_due: ["quiet", "Not due yet"],
  paused: ["warn", "paused"],
  throttled: ["warn", "throttled"],
  concurrency: ["warn", "at its limit"],
  ordered: ["warn", "Behind an earlier item"],
  purging: ["warn", "Behind purged items"],
  earlier_event: ["warn", "Behind an event in the log"],
  key_busy: ["warn", "Behind a running item"],
  priority: ["info", "Behind higher priorities"],
  group: ["quiet", "Waiting for its group"],
  sleeping: ["quiet", "Sleeping"],
  signal: ["quiet", "Waiting for a signal"],
  children: ["quiet", "Waiting for its children"],
  moving: ["info", "Moving"],
  replaying: ["info", "Replaying"],
  held: ["info", "Held"],
  set_aside: ["bad", "Its account is set aside"],
  no_owner: ["bad", "No dequeue service"],
  no_executor: ["bad", "No executor"],
  executors_busy: ["warn", "Executors are full"],
  turn: ["info", "Taking turns"],
  running: ["good", "Running"],
  cancelling: ["warn", "Being cancelled"],
  failed: ["bad", "Dead letter"],
  expired: ["bad", "Dead letter"],
  completed: ["good", "Completed"],
  cancelled: ["quiet", "Cancelled"],
  debounce: ["quiet", "Skipped: debounced"],
  singleton: ["quiet", "Skipped: singleton"],
  start_within: ["warn", "Skipped: not started in time"],
  overlap: ["quiet", "Skipped: overlap"],
};

export function verdict({ reason, level }) {
  const [tone, text] = REASONS[reason] ?? ["info", reason];
  const limited = ["paused", "throttled", "concurrency"].includes(reason);
  return { tone, text: capital(limited ? `${level} ${text}` : text) };
}

/** Of an account, function or key. */
export function stateBadge(row, level) {
  const reason = row.why?.reason ?? ownReason(row);
  if (!reason) {
    if (row.running) return badge("good", "Running");
    if (row.oldest_wait != null) return badge("info", "Waiting", "Open it to see why");
    return badge("quiet", row.queued ? "Scheduled" : "Idle");
  }
  const { tone, text } = verdict(row.why ?? { reason, level });
  return badge(tone, text, row.why?.message);
}

function ownReason(row) {
  if (row.moving) return "moving";
  if (row.paused) return "paused";
  if (row.oldest_wait == null) return null;
  if (row.concurrency != null && row.running >= row.concurrency) return "concurrency";
  return row.throttled_until ? "throttled" : null;
}

const STOPS = {
  paused: "paused",
  no_executor: "no executor",
  no_owner: "no service",
  set_aside: "set aside",
};

/** What keeps some of its backlog from ever starting unless someone acts, if anything does. */
export function stoppedBy({ queued, paused, concurrency, why }) {
  if (!queued) return null;
  if (paused) return STOPS.paused;
  const closed = concurrency === 0 || (why?.reason === "concurrency" && why.limit === 0);
  return closed ? "limit is 0" : STOPS[why?.reason];
}

/** Whether it has a backlog that only the lack of a free executor holds up. */
export const wantsMore = (row) =>
  row.oldest_wait >= NOTABLE_WAIT_SECONDS &&
  ["turn", "priority", "executors_busy"].includes(row.why?.reason ?? ownReason(row) ?? "turn");

export const longestWaits = (rows) =>
  rows
    .filter((row) => row.oldest_wait >= NOTABLE_WAIT_SECONDS)
    .sort((one, other) => other.oldest_wait - one.oldest_wait);
