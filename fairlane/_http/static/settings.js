// The form for weights and limits. The service judges the values.

import { h } from "./dom.js";
import { count, rate } from "./format.js";
import { checkbox, field } from "./widgets.js";

const box = (label, placeholder, step = 1) => ({ label, placeholder, step });
const throttle = (label) => ({
  limit: box(label, "no limit"),
  period: box("Every (seconds)", "1", "any"),
  burst: box("Burst", "1"),
});

// Each row of the form has boxes named `setting`, or `setting.part`.
const parts = (setting, boxes) =>
  Object.fromEntries(Object.entries(boxes).map(([part, each]) => [`${setting}.${part}`, each]));

const WEIGHT = { weight: box("Weight", "1", "any") };
const FLOW = [
  { ...WEIGHT, concurrency: box("Concurrency", "no limit") },
  parts("throttle", throttle("Throttle (starts)")),
];
const FUNCTION = [
  ...FLOW,
  { key_concurrency: box("Concurrency of each key", "no limit") },
  parts("key_throttle", throttle("Throttle of each key")),
  { max_attempts: box("Attempts", "10"), max_expiries: box("Expired leases", "3") },
  parts("backoff", {
    base: box("First backoff (seconds)", "1", "any"),
    max: box("Longest backoff (seconds)", "3600", "any"),
  }),
];
const ROWS = {
  environment: [WEIGHT],
  account: [...FLOW, { max_queued: box("Most items queued", "no limit") }],
  key: FLOW,
  function: FUNCTION,
  // The defaults of one function on one tier.
  total: [
    { total_concurrency: box("Total for all accounts, at once", "no limit") },
    parts("total_throttle", throttle("Total for all accounts (starts)")),
    ...FUNCTION,
  ],
};

/** A limit that is lifted with "none" has an empty box, and stays lifted while that is empty. */
function valueAt(settings, name) {
  const value = name.split(".").reduce((at, part) => at?.[part], settings);
  return value === "none" ? undefined : value;
}

export function inWords(value) {
  if (value === "none") return "no limit";
  if (typeof value === "boolean") return value ? "yes" : "no";
  if (typeof value === "number") return count(value);
  return value.limit ? `${rate(value)}, burst ${value.burst}` : `${value.base} s to ${value.max} s`;
}

/** An empty box shows the default in `inherited` that holds for it. */
export function settingsFields(level, settings, inherited = {}) {
  const input = ([name, { label, step, placeholder }]) =>
    field(label, {
      type: "number", min: 0, name, step,
      value: valueAt(settings, name),
      placeholder: valueAt(inherited, name) ?? placeholder,
    });
  return [
    ROWS[level].map((row) => h("div.fields", Object.entries(row).map(input))),
    ["function", "total"].includes(level) &&
      checkbox("Run each key's items one at a time, in order", {
        name: "ordered",
        checked: settings.ordered ?? inherited.ordered,
      }),
  ];
}

/** Only what was edited, so that another operator's change to the rest is kept. */
export function readSettings(level, settings, values, inherited = {}) {
  const typed = {};
  const edited = new Set();
  for (const name of ROWS[level].flatMap(Object.keys)) {
    const [setting, part] = name.split(".");
    const value = values[name] === "" ? undefined : Number(values[name]);
    if (value !== valueAt(settings, name)) edited.add(setting);
    if (value !== undefined) typed[setting] = part ? { ...typed[setting], [part]: value } : value;
  }
  for (const name of ["throttle", "key_throttle", "total_throttle"]) {
    // Emptying the number of starts lifts a throttle, whatever its other boxes still hold.
    if (settings[name] && values[`${name}.limit`] === "") delete typed[name];
  }
  const changes = Object.fromEntries([...edited].map((name) => [name, typed[name] ?? null]));
  if (Boolean(values.ordered) !== Boolean(settings.ordered ?? inherited.ordered)) {
    changes.ordered = Boolean(values.ordered);
  }
  return changes;
}
