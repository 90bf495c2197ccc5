// What accounts have run in a range of days. A long range is slow to read, so it is read once.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capital, count, duration, localTime, now, total } from "./format.js";
import { accountLink, functionLink } from "./links.js";
import { arrange, by, localPage } from "./sorting.js";
import {
  card, choice, empty, field, figures, heading, number, prose, submitted, table,
} from "./widgets.js";

const PAGE = 50;
const DAY_MS = 86_400_000;
const ROWS_FOR = [
  ["account", "Account"],
  ["function", "Function"],
  ["account,env,function", "Account and function"],
  ["day", "Day"],
  ["hour", "Hour"],
];
const COUNTS = { runs: "Runs", completed: "Completed", dead: "Dead" };

const dayOf = (ms) => new Date(ms).toISOString().slice(0, 10);
const name = (text) => h("span.name", { title: text }, text);

// Each press of Show reads it again, and sorting or paging does not.
let presses = 0;

/** By default, this month so far. */
function choices({ first, last, account, by: fields }) {
  const today = dayOf(now());
  const isDay = (text) => /^\d{4}-\d\d-\d\d$/.test(text) && Date.parse(text) >= 0;
  return {
    first: isDay(first) ? first : `${today.slice(0, 8)}01`,
    last: isDay(last) ? last : today,
    account,
    by: fields ?? "account",
  };
}

export const usage = {
  title: "Usage",

  async read({ query, last: shown }) {
    const asked = JSON.stringify([query.first, query.last, query.account, query.by, presses]);
    if (shown?.asked === asked) return shown;
    const { first, last, ...rest } = choices(query);
    if (first > last) throw new Error("The first day must not be after the last.");
    const end = dayOf(Date.parse(last) + DAY_MS);
    const report = await get("usage", { ...rest, start: first, end });
    return { ...report, asked, asOf: now(), fields: rest.by.split(",") };
  },

  lead(view) {
    const { first, last, account, by: fields } = choices(view.query);
    const day = (label, box, value) =>
      field(label, { type: "date", name: box, value, required: true, max: "9998-12-31" });
    function show(values) {
      presses += 1;
      view.narrow(values);
    }
    return [
      heading("Usage", "The runs that have ended, and the time for which they held a slot."),
      h("form.card.fields.lookup", { onsubmit: submitted(show) },
        day("First day (UTC)", "first", first),
        day("Last day (UTC)", "last", last),
        field("Account", { name: "account", value: account, maxlength: 256, placeholder: "any" }),
        choice("A row for each", { name: "by" }, fields, ROWS_FOR),
        h("button.solid", "Show")),
    ];
  },

  draw: (report, view) => [
    figures("tiles",
      ...Object.entries(COUNTS).map(([each, label]) => [label, number(total(report.rows, each))]),
      ["Time held", duration(total(report.rows, "seconds"))]),
    card(view.query.account || "Every account",
      `${localTime(report.start, "UTC")} to ${localTime(report.end, "UTC")}`,
      report.rows.length > 0 ? rowsTable(report, view) : empty("No run ended in that time")),
    h("p.footnote", prose("`fairlane usage --csv` writes the same for a spreadsheet.")),
  ],
};

const CELLS = {
  account: accountLink,
  env: (row) => name(row.env),
  function: (row) => (row.account && row.env ? functionLink(row)[0] : name(row.function)),
  day: (row) => row.day,
  hour: (row) => localTime(row.hour, "UTC"),
};

function rowsTable({ rows: all, fields }, view) {
  const title = (each) => by(each === "env" ? "Environment" : capital(each), each, ...fields);
  const { rows, columns } = arrange(view, all, [
    ...fields.map((each) => [title(each), CELLS[each]]),
    ...Object.entries(COUNTS).map(([each, label]) =>
      [by(label, each), (row) => number(row[each]), "number"]),
    [by("Seconds", "seconds"), (row) => count(row.seconds), "number"],
  ]);
  const [page, pager] = localPage(view, rows, PAGE);
  return [table(page, (row) => fields.map((each) => row[each]), ...columns), pager];
}
