// A workflow's run: its steps in time, and the signal that an operator can send it.

import { requireUnchanged, send } from "./actions.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { count, duration, json, localTime, now, plural } from "./format.js";
import { href, itemOf } from "./links.js";
import { localPage, sorted } from "./sorting.js";
import { action, badge, card, field, when } from "./widgets.js";

const PAGE = 100;
const SHORT_VALUE = 120;
const KINDS = { step: "Step", sleep: "Sleep", signal: "Signal", call: "Child", map: "Children" };
const STATES = {
  waiting: ["info", "Waiting"],
  retrying: ["warn", "Retrying"],
  completed: ["good", "Completed"],
  timed_out: ["warn", "Timed out"],
  failed: ["bad", "Failed"],
};
const UNTIL = { step: "Next attempt", sleep: "Wakes", signal: "Times out" };

const isLive = (run) => ["queued", "running"].includes(run.state);

export function timeline(run, view) {
  const steps = sorted(run.steps, ["started_at"]);
  const times = steps.flatMap((step) => [step.started_at, step.ended_at ?? step.started_at]);
  const start = Date.parse(steps[0].started_at);
  const runEnd = isLive(run) ? now() : Date.parse(run.ended_at) || start;
  const end = Math.max(runEnd, ...times.map(Date.parse));
  const [page, pager] = localPage(view, steps, PAGE);
  return card("Timeline", `${plural(steps.length, "step")} over ${duration((end - start) / 1000)}`,
    h("ol.timeline", page.map((step) => stepRow(step, run, { start, end }))),
    pager);
}

function stepRow(step, run, { start, end }) {
  const open = step.ended_at == null;
  // A run that has ended keeps its last waits as they were, but waits for nothing.
  const [tone, state] = open && !isLive(run) ? ["quiet", "Not finished"] : STATES[step.state];
  const [from, to] = [Date.parse(step.started_at), open ? end : Date.parse(step.ended_at)];
  const part = (ms) => String(Math.max(0, ms) / Math.max(1, end - start));
  return h("li", { key: step.name, class: tone, "aria-label": step.name },
    h("div",
      h("div.step", h("b.name", step.name), h("span.tag", KINDS[step.kind]), badge(tone, state)),
      h("div.soft.times",
        h("time", { datetime: step.started_at }, localTime(step.started_at)),
        ` · ${duration(Math.max(0, to - from) / 1000)}`,
        step.attempts > 0 && ` · ${plural(step.attempts, "failed attempt")}`)),
    h("div.outcome",
      h("div.track", h("span", { "--from": part(from - start), "--part": part(to - from) })),
      open && isLive(run) && waitsFor(step),
      step.children && children(step, run),
      step.error && h("pre.error", step.error),
      value(step)));
}

const waitsFor = ({ kind, signal, until }) =>
  (signal || until) && h("p",
    signal && ["Waits for the signal ", h("code", signal), ". "],
    until && UNTIL[kind] && [`${UNTIL[kind]} `, when(until), `, at ${localTime(until)}.`]);

function children({ kind, children: { function: name, prefix, size, group, failed } }, run) {
  const child = (id) => ({ account: run.account, env: run.env, function: name, id });
  const open = (id, text) => h("a", { href: href("item", child(id)) }, text);
  const numberOf = (id) => `#${id.slice(prefix.length)}`;
  if (kind === "call") return h("p", open(`${prefix}0`, "Its child"), " of ", h("code", name));
  return h("p",
    size > 0
      ? h("a", { href: href("group", { account: run.account, id: group }) },
          size === 1 ? "1 child" : `${count(size)} children`)
      : "No children",
    " of ", h("code", name),
    failed.length > 0 && [". Failed:", failed.map((id) => [" ", open(id, numberOf(id))])]);
}

function value(step) {
  if (step.value_omitted) return h("p.faint", "The run's values are too large to show this one.");
  if (step.value == null) return null;
  const text = json(step.value, 0);
  if (text.length <= SHORT_VALUE) return h("pre", text);
  return h("details",
    h("summary", `Its value, of ${plural(text.length, "character")}`),
    h("pre", json(step.value)));
}

export function signalButton(run) {
  const awaited = run.steps.find((step) => step.signal && step.state === "waiting");
  return action("Send a signal", () => {
    // One id for the dialog, so that a repeat after a lost reply adds nothing.
    const id = `dashboard-${crypto.getRandomValues(new Uint32Array(3)).join("-")}`;
    ask({
      title: "Send a signal",
      scope: itemOf(run),
      body: [
        h("p", "Run ", h("code", run.id), " keeps it until a step asks for that name."),
        field("Name", { name: "name", value: awaited?.signal, required: true, maxlength: 256 }),
        h("label.field",
          h("span", "Data (JSON)"),
          h("textarea", { name: "data", rows: 4, placeholder: "null", spellcheck: "false" })),
      ],
      verb: "Send",
      async act({ name, data }) {
        const event = { type: "signal", ...itemOf(run), name, data: parsed(data), signal_id: id };
        await requireUnchanged(run, (state) => isLive({ state }));
        await send("Signal", event);
      },
    });
  }, awaited && "solid");
}

/** Each number keeps the digits that were typed. */
function parsed(text) {
  try {
    return JSON.parse(text || "null", (_, each, { source }) =>
      typeof each === "number" ? JSON.rawJSON(source) : each);
  } catch (error) {
    throw new Error(`\`data\`: this is not JSON, in which text needs quotes. ${error.message}`);
  }
}
