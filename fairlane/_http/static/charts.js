// The overview's charts of the whole installation, from the history that its databases keep.

import { get } from "./api.js";
import { chart } from "./chart.js";
import { h } from "./dom.js";
import { brief, duration } from "./format.js";

const WINDOWS = { "15m": 900, "1h": 3_600, "6h": 21_600, "24h": 86_400 };
const READS_A_STEP = 4;

const nameOf = ({ window }) => (Object.hasOwn(WINDOWS, window) ? window : "15m");
const perSecond = (value) => `${brief(value)}/s`;

let last;

/** A long window has long steps, and so need not be read as often as the rest of the page. */
export async function readHistory(query) {
  const window = WINDOWS[nameOf(query)];
  const at = performance.now();
  if (last?.window !== window || at - last.readAt > (last.step * 1000) / READS_A_STEP) {
    last = { ...(await get("history", { window })), window, readAt: at };
  }
  return last;
}

export function charts(history, view) {
  const choice = ([name, seconds]) =>
    h("button", {
      type: "button",
      "aria-pressed": String(name === nameOf(view.query)),
      onclick: () => view.narrow({ window: name }),
    }, duration(seconds).replace("1 d", "24 h"));
  const draw = (title, about, format, least, ...series) =>
    chart(history, { title, about, series, format, least });
  return [
    h("div.windows", { role: "group", "aria-label": "Time shown" },
      h("span.faint", `Times are in ${Intl.DateTimeFormat().resolvedOptions().timeZone}`),
      Object.entries(WINDOWS).map(choice)),
    h("div.charts",
      draw("Publish rate", "As processors apply them", perSecond, 1, ["Events", "applied"]),
      draw("Completion rate", "Failures include expired leases", perSecond, 1,
        ["Completed", "completed"], ["Failed", "failed"]),
      draw("Backlog", "Queued items, due or not", brief, 10,
        ["Queued", "queued"], ["Running", "running"]),
      draw("Wait before starting", "Of the items that started", duration, 0.01,
        ["Mean", "mean_wait"], ["99% within", "p99_wait"]),
      draw("Oldest wait", "Of the items that have not started", duration, 1,
        ["Due for", "oldest_wait"]),
      draw("Log lag", "Published, and not yet applied", brief, 10, ["Records", "lag"])),
  ];
}
