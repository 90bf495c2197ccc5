// A line chart of the history's points.

import { h } from "./dom.js";
import { duration } from "./format.js";

// A young installation's few points are spread over a shorter time than was asked for.
const SPANS_MS = [2, 5, 15, 60, 360].map((minutes) => minutes * 60_000);
// After this many steps with no point, a line is broken and the latest value is not known.
const GAP_STEPS = 3;

/** Each series is [label, field of a point]; `least` is the lowest that the scale's top may be. */
export function chart(history, { title, about, series, format, least }) {
  const end = Date.parse(history.at);
  const gapMs = GAP_STEPS * history.step * 1000;
  const points = history.points.map((point) => ({ ...point, at: Date.parse(point.at) }));
  const covered = end - (points[0]?.at ?? end);
  const span = Math.min(history.window * 1000, ...SPANS_MS.filter((each) => each >= covered));
  const values = series.flatMap(([, name]) => points.map((point) => point[name] ?? 0));
  const top = roundUp(Math.max(least, ...values));
  const place = (at, value) =>
    [100 - ((end - at) / span) * 100, 100 - (value / top) * 100].map((each) => each.toFixed(2));

  const lines = series.map(([, name], index) =>
    h("g", { class: `series-${index}` }, runs(points, name, gapMs).map((run) => {
      const corners = run.map((point) => place(point.at, point[name]));
      const line = `M${corners[0]}L${corners.join(" ")}`;
      return [
        index === 0 && h("path.area", { d: `${line}V100H${corners[0][0]}Z` }),
        h("path.line", { d: line }),
      ];
    })));
  const legend = series.map(([label, name], index) => {
    const latest = points.at(-1)?.at > end - gapMs ? points.at(-1)[name] : null;
    return h("div", { class: `series-${index}` },
      h("dt", label),
      h("dd", latest == null ? h("span.faint", "–") : format(latest)));
  });
  return h("section.card.chart", { "aria-label": title },
    h("h2", title),
    h("p.faint", about),
    h("dl.legend", legend),
    h("div.plot",
      h("span", format(top)),
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
        lines)),
    h("div.axis", h("span", `${duration(span / 1000)} ago`), h("span", "now")));
}

/** The stretches in which a value is known. */
function runs(points, name, gapMs) {
  const found = [[]];
  for (const point of points) {
    if (point[name] == null || point.at - found.at(-1).at(-1)?.at > gapMs) found.push([]);
    if (point[name] != null) found.at(-1).push(point);
  }
  return found.filter((run) => run.length > 0);
}

function roundUp(value) {
  const power = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 6, 10].find((step) => step * power >= value) * power;
}
