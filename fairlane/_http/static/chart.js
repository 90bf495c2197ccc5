// A line chart of the history's points.

import { h, redraw } from "./dom.js";
import { clockTime, count } from "./format.js";

// A young installation's few points are spread over a shorter time than was asked for.
const SPANS_MS = [2, 5, 15, 60, 360].map((minutes) => minutes * 60_000);
// After this many steps with no point, a line is broken and the latest value is not known.
const GAP_STEPS = 3;
const KEY_STEPS = { ArrowLeft: -1, ArrowRight: 1 };

// The time of the point that is pointed at. Every chart shows its values.
let pointedAt = null;

function pointAt(at) {
  if (at === pointedAt) return;
  pointedAt = at;
  redraw();
}

/**
 * Each series is [label, field of a point]; `least` is the lowest that the scale's top may be.
 * A series is a rate if the history has a total of the same name.
 */
export function chart(history, { title, about, series, format, least }) {
  const end = Date.parse(history.at);
  const gapMs = GAP_STEPS * history.step * 1000;
  const points = history.points.map((point) =>
    ({ ...point, at: Date.parse(point.at), since: Date.parse(point.since) }));
  const covered = end - (points[0]?.at ?? end);
  const span = Math.min(history.window * 1000, ...SPANS_MS.filter((each) => each >= covered));
  const values = series.flatMap(([, name]) => points.map((point) => point[name] ?? 0));
  const top = roundUp(Math.max(least, ...values));
  const across = (at) => Math.max(0, 100 - ((end - at) / span) * 100).toFixed(2);
  const place = (at, value) => [across(at), (100 - (value / top) * 100).toFixed(2)];

  const lines = series.map(([, name], index) =>
    h("g", { class: `series-${index}` },
      runs(points, name, gapMs).map((run) => {
        const corners = run.map((point) => place(point.at, point[name]));
        const line = `M${corners[0]}L${corners.join(" ")}`;
        return [
          index === 0 && h("path.area", { d: `${line}V100H${corners[0][0]}Z` }),
          h("path.line", { d: line }),
        ];
      }),
      // It is known how much was done across a gap, but not when.
      name in history && points.filter((point) => point.at - point.since > gapMs).map((point) =>
        h("path.line.mean", { d: `M${place(point.since, point[name])}H${across(point.at)}` }))));
  const pointed = points.find((point) => point.at === pointedAt);
  const shown = pointed ?? (points.at(-1)?.at > end - gapMs ? points.at(-1) : {});
  const legend = series.map(([label, name], index) =>
    h("div", { class: `series-${index}` },
      h("dt", label),
      h("dd", shown[name] == null ? h("span.faint", "–") : format(shown[name])),
      name in history && h("dd.total", `${count(history[name])} in all`)));
  const ticks = [span, span / 2, 0].map((ago) =>
    h("span", clockTime(end - ago, span < SPANS_MS[2] ? "medium" : "short")));
  return h("section.card.chart", { "aria-label": title },
    h("h2", title),
    h("p.faint", pointed ? `At ${clockTime(pointed.at, "medium")}` : about),
    h("dl.legend", legend),
    h("div.plot", pointing(title, points, end, span),
      h("span", format(top)),
      h("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none", "aria-hidden": "true" },
        h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
        lines,
        pointed && h("path.pointed", { d: `M${across(pointed.at)} 0V100` }))),
    h("div.axis", ticks));
}

/** The properties that let the pointer, or the arrow keys, choose a point. */
const pointing = (title, points, end, span) => ({
  tabindex: 0,
  role: "group",
  "aria-label": `${title}: the arrow keys choose a time`,
  onpointermove({ x, currentTarget }) {
    const { right, width } = currentTarget.getBoundingClientRect();
    const at = end - ((right - x) / width) * span;
    const distance = (point) => Math.abs(point.at - at);
    pointAt(points.toSorted((one, other) => distance(one) - distance(other))[0]?.at);
  },
  onkeydown({ key }) {
    if (!(key in KEY_STEPS)) return;
    const index = points.findIndex((point) => point.at === pointedAt);
    pointAt((index < 0 ? points.at(-1) : points[index + KEY_STEPS[key]])?.at ?? pointedAt);
  },
  onpointerleave: () => pointAt(null),
  // A blur can come in the middle of drawing, as its element is removed.
  onblur: () => setTimeout(() => pointAt(null)),
});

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
