// When a backlog will be gone. The service estimates it for shards, and the tab for what it watches.

import { h } from "./dom.js";
import { duration } from "./format.js";
import { stoppedBy } from "./reasons.js";
import { none } from "./widgets.js";

const WINDOW_MS = 60_000;
const LEAST_FALL_MS = 1_500;

const readings = new Map();

/** Give `drain_seconds` to accounts or functions, by the pace of their fall since its peak. */
export function addDrainTimes(rows, at = performance.now()) {
  for (const [name, own] of readings) {
    if (own.at(-1).at < at - WINDOW_MS) readings.delete(name);
  }
  for (const row of rows) {
    const name = JSON.stringify([row.account, row.env, row.function]);
    const recent = (readings.get(name) ?? []).filter((old) => old.at > at - WINDOW_MS);
    readings.set(name, [...recent, { at, queued: row.queued }]);
    const earlier = recent.filter((old) => old.at <= at - LEAST_FALL_MS);
    if (earlier.length === 0) continue;
    const peak = earlier.reduce((most, old) => (old.queued >= most.queued ? old : most));
    const falling = row.queued > 0 && row.queued < peak.queued;
    row.drain_seconds = falling
      ? (row.queued * (at - peak.at)) / 1000 / (peak.queued - row.queued)
      : null;
  }
}

/** `parts` are the rows whose backlogs it includes. If one is stopped, the whole never drains. */
export function drainTime(row, parts = [row]) {
  const { drain_seconds: seconds, queued, oldest_wait: wait } = row;
  const stopped = queued > 0 && parts.find(stoppedBy);
  if (stopped) return h("span.faint", stoppedBy(stopped), stopped.queued < queued && ", in part");
  if (seconds != null) {
    const unit = [86_400, 3_600, 60].find((each) => seconds >= 2 * each) ?? 1;
    const rounded = Math.max(1, Math.round(seconds / unit));
    return `≈ ${unit === 1 ? `${rounded} s` : duration(rounded * unit)}`;
  }
  return seconds === null && queued > 0 && wait >= 2 ? h("span.faint", "not falling") : none;
}
