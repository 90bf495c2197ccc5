// The form for weights and limits. It saves what it shows, and the service judges the values.

import { h } from "./dom.js";
import { count, rate } from "./format.js";
import { checkbox, field } from "./widgets.js";

const NO_LIMIT = "no limit";

// A setting has one box, named as it is, or a box for each part, named `setting.part`.
// A box with no built-in value is a limit, which "none" lifts.
const box = (name, label, builtIn, step = 1) => ({ name, label, builtIn, step });
const single = (name, ...rest) => ({ name, boxes: [box(name, ...rest)] });
const throttle = (name, label) => ({
  name,
  boxes: [
    box(`${name}.limit`, label),
    box(`${name}.period`, "Every (seconds)", 1, "any"),
    box(`${name}.burst`, "Burst", 1),
  ],
});
const isLimit = ({ boxes }) => boxes[0].builtIn === undefined;

const WEIGHT = single("weight", "Weight", 1, "any");
const BACKOFF = {
  name: "backoff",
  boxes: [
    box("backoff.base", "First backoff (seconds)", 1, "any"),
    box("backoff.max", "Longest backoff (seconds)", 3600, "any"),
  ],
};
const FLOW = [
  [WEIGHT, single("concurrency", "Concurrency")],
  [throttle("throttle", "Throttle (starts)")],
];
const FUNCTION = [
  ...FLOW,
  [single("key_concurrency", "Concurrency of each key")],
  [throttle("key_throttle", "Throttle of each key")],
  [single("max_attempts", "Attempts", 10), single("max_expiries", "Expired leases", 3)],
  [BACKOFF],
];
const ROWS = {
  environment: [[WEIGHT]],
  account: [...FLOW, [single("max_queued", "Most items queued")]],
  key: FLOW,
  function: FUNCTION,
  // The defaults of one function on one tier.
  total: [
    [single("total_concurrency", "Total for all accounts, at once")],
    [throttle("total_throttle", "Total for all accounts (starts)")],
    ...FUNCTION,
  ],
};

/** The number that `settings` has for a box, if any. */
function numberIn(settings, { name }) {
  const value = name.split(".").reduce((at, part) => at?.[part], settings);
  return value === "none" ? undefined : value;
}

/** What an empty box shows and stands for. Undefined is no limit. */
const whenEmpty = (inherited, each) => numberIn(inherited, each) ?? each.builtIn;

export function inWords(value) {
  if (value === "none") return "no limit";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "number") return count(value);
  return value.limit ? `${rate(value)}, burst ${value.burst}` : `${value.base} s to ${value.max} s`;
}

/** An empty box shows the default in `inherited` that holds for it. */
export function settingsFields(level, settings, inherited = {}) {
  const fields = (setting) => fieldsOf(setting, settings, inherited);
  return [
    ROWS[level].map((row) => h("div.fields", row.map(fields))),
    ["function", "total"].includes(level) &&
      checkbox("Run each key's items one at a time, in order", {
        name: "ordered",
        checked: settings.ordered ?? inherited.ordered,
      }),
  ];
}

function fieldsOf(setting, settings, inherited) {
  const { name, boxes } = setting;
  const state = (each, lifted) => lifted
    ? { disabled: true, value: "", placeholder: each === boxes[0] ? NO_LIMIT : "" }
    : {
      disabled: false,
      value: numberIn(settings, each) ?? "",
      placeholder: whenEmpty(inherited, each) ?? NO_LIMIT,
    };
  const onchange = ({ target: { form, checked } }) => {
    for (const each of boxes) Object.assign(form.elements[each.name], state(each, checked));
  };
  const lifted = settings[name] === "none";
  return [
    boxes.map((each) => field(each.label,
      { type: "number", min: 0, name: each.name, step: each.step, ...state(each, lifted) })),
    isLimit(setting) && checkbox("No limit",
      { name: `${name}.none`, "aria-description": boxes[0].label, checked: lifted, onchange }),
  ];
}

/** Only what was edited, so that another operator's change to the rest is kept. */
export function readSettings(level, settings, values, inherited = {}) {
  const changes = {};
  for (const setting of ROWS[level].flat()) {
    const { name, boxes } = setting;
    const lifted = Boolean(values[`${name}.none`]);
    const typed = boxes.map((each) => (values[each.name] ? Number(values[each.name]) : undefined));
    const edited = lifted !== (settings[name] === "none") ||
      boxes.some((each, index) => typed[index] !== numberIn(settings, each));
    if (edited) changes[name] = lifted ? "none" : valueShown(setting, typed, settings, inherited);
  }
  if (Boolean(values.ordered) !== Boolean(settings.ordered ?? inherited.ordered)) {
    changes.ordered = Boolean(values.ordered);
  }
  return changes;
}

/** A setting is inherited whole or not at all, so its empty parts are saved as they are shown. */
function valueShown({ name, boxes }, typed, settings, inherited) {
  if (typed.every((value) => value === undefined)) return null;
  const shown = boxes.map((each, index) => typed[index] ?? whenEmpty(inherited, each));
  if (boxes.length === 1) return shown[0];
  // A throttle whose starts were emptied shows "no limit", whatever its other boxes still hold.
  if (shown[0] === undefined && settings[name]?.limit) return null;
  return Object.fromEntries(boxes.map((each, index) => [each.name.split(".")[1], shown[index]]));
}
