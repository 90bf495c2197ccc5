// The defaults of tiers and functions, and where an account's or a function's settings come from.

import { send } from "./actions.js";
import { get } from "./api.js";
import { ask } from "./dialogs.js";
import { h } from "./dom.js";
import { href } from "./links.js";
import { inWords, readSettings, settingsFields } from "./settings.js";
import { running } from "./load.js";
import {
  action, actionsColumn, badge, card, choice, empty, field, heading, leftOut, table,
} from "./widgets.js";

const SOURCES = {
  tier: "Default of its tier",
  function: "Default of its function",
  tier_function: "Default of its tier and function",
};

const TOTALS_HINT = "A total, which all accounts share, needs both a tier and a function.";

export const defaults = {
  title: "Defaults",

  read: () => get("defaults"),

  draw({ defaults: all, unreachable }, view) {
    const only = view.query.function;
    const rows = all.filter((row) => !only || row.function === only);
    return [
      heading("Defaults", "What holds wherever an account has no setting of its own.",
        only && h("a.button", { href: href("defaults") }, "Show all"),
        action("Add a default", () => chooseScope(all, view.status.shards))),
      leftOut(unreachable),
      h("section.card", rows.length > 0
        ? defaultsTable(rows)
        : empty("No defaults",
            "Add one to limit each account of a tier, or a function in them all.")),
    ];
  },
};

const defaultsTable = (rows) =>
  table(rows, (row) => [row.tier, row.function],
    ["For", appliesTo, "wide"],
    ["Settings", settingsList, "wide"],
    ["All accounts together", totalInUse],
    actionsColumn((row) => [action("Change", () => edit(row, rows)), removeButton(row)]));

function removeButton(row) {
  const unset = Object.fromEntries(Object.keys(row.settings).map((name) => [name, null]));
  return action("Remove", () => ask({
    title: "Remove this default?",
    body: [
      h("p", appliesTo(row), " will lose these settings, for items that already wait too."),
      h("div", settingsList(row)),
    ],
    verb: "Remove",
    danger: true,
    act: () =>
      send("Removal", { type: "defaults", tier: row.tier, function: row.function, ...unset }),
  }), "danger");
}

function appliesTo({ tier, function: name }) {
  if (!name) return ["Each account of tier ", h("code", tier)];
  const where = tier ? [" on tier ", h("code", tier)] : " on every tier";
  return ["Function ", h("code", name), where];
}

const settingsList = ({ settings }) =>
  Object.entries(settings).map(([name, value]) => h("div", h("code", name), ` ${inWords(value)}`));

const totalInUse = (row) => [
  row.running != null &&
    running({ running: row.running, concurrency: row.settings.total_concurrency }),
  row.throttled_until && badge("warn", "Throttled"),
];

function chooseScope(rows, shards) {
  const tiers = [...new Set(shards.map((shard) => shard.tier))];
  ask({
    title: "Add a default",
    body: [
      h("p", "With a function it sets that function's limits. Without, it sets each account's."),
      h("p", TOTALS_HINT),
      choice("Tier", { name: "tier" }, "", [["", "Every tier"], ...tiers.map((x) => [x, x])]),
      field("Function", { name: "function" }),
    ],
    verb: "Continue",
    act(values) {
      const scope = { tier: values.tier || null, function: values.function || null };
      if (!scope.tier && !scope.function) throw new Error("Give a tier, a function or both.");
      // After this form has closed and given the focus back.
      setTimeout(() => edit(scope, rows));
    },
  });
}

function edit({ tier, function: name }, rows) {
  const level = !name ? "account" : tier ? "total" : "function";
  const settingsOn = (wanted) =>
    rows.find((row) => row.tier === wanted && row.function === name)?.settings ?? {};
  const settings = settingsOn(tier);
  const inherited = level === "total" ? settingsOn(null) : {};
  ask({
    title: "Defaults",
    body: [
      h("p", appliesTo({ tier, function: name }), ". A change reaches items that already wait."),
      level !== "total" && h("p.soft", TOTALS_HINT),
      settingsFields(level, settings, inherited),
    ],
    verb: "Save",
    async act(values) {
      const changes = readSettings(level, settings, values, inherited);
      if (Object.keys(changes).length === 0) return;
      await send("Change", { type: "defaults", tier, function: name, ...changes });
    },
  });
}

/** The settings of an account or a function that are not the built-in ones. */
export function settingsCard({ settings, inherited, sources }) {
  const rows = Object.entries({ ...inherited, ...settings });
  const source = ([name]) =>
    sources[name] in SOURCES ? h("a", { href: href("defaults") }, SOURCES[sources[name]]) : "Its own";
  return rows.length > 0 && card("Settings", null,
    table(rows, ([name]) => name,
      ["Setting", ([name]) => h("code", name)],
      ["Value", ([, value]) => inWords(value)],
      ["From", source]));
}
