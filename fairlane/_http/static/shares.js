// Each account's recent share of executor time, beside the share that its weight would give it.

import { h } from "./dom.js";
import { percent, total } from "./format.js";
import { wantsMore } from "./reasons.js";
import { none } from "./widgets.js";

const WINDOW_MS = 60_000;

let readings = new Map();
let totals = [];

/** Note the executor time that all accounts together have used. */
export function noteExecutorTime({ at, databases }) {
  const reading = { at: Date.parse(at), spent: total(databases, "executor_time") };
  // The total falls, and later jumps, when a database is left out.
  const whole = databases.every((database) => database.ready);
  totals = whole ? [...totals.filter((old) => old.at > reading.at - WINDOW_MS), reading] : [];
}

/** Seconds of executor time spent each second. */
function busyInLast(ms) {
  const last = totals.at(-1);
  const first = totals.find((each) => each.at >= last.at - ms);
  return (last && (1000 * (last.spent - first.spent)) / (last.at - first.at)) || 0;
}

/** Give `share` to the accounts that have been read before, and `fair` to those that want more. */
export function addShares(accounts, at) {
  readings = new Map(accounts.map((row) => {
    const { account, executor_time: spent } = row;
    const recent = (readings.get(account) ?? [])
      .filter((old) => old.at > at - WINDOW_MS && old.spent <= spent);
    return [account, [...recent, { at, spent, wanted: wantsMore(row) }]];
  }));
  const measured = accounts.flatMap((row) => {
    const [first] = readings.get(row.account);
    const ms = at - first.at;
    const busy = (row.executor_time - first.spent) / (ms / 1000);
    return busy > 0 || (busy === 0 && wantsMore(row)) ? [{ row, busy, ms }] : [];
  });
  const listed = total(measured, "busy");
  if (listed === 0) return;
  const everyone = Math.max(listed, busyInLast(Math.max(...measured.map(({ ms }) => ms))));
  for (const { row, busy } of measured) row.share = busy / everyone;

  // Weights divide only the time that is competed for: the others have all that they can use.
  const rivals = measured
    .map(({ row }) => row)
    .filter((row) => readings.get(row.account).every(({ wanted }) => wanted));
  if (rivals.length < 2) return;
  const perWeight = total(rivals, "share") / total(rivals, "weight");
  for (const row of rivals) row.fair = row.weight * perWeight;
}

export function shareBar({ share, fair }) {
  if (share == null) return none;
  return h("span.share",
    h("span.meter", { class: fair != null && "marked", "--part": share, "--mark": fair }),
    h("span", percent(share)),
    fair != null && h("span.faint", `fair ${percent(fair)}`));
}
