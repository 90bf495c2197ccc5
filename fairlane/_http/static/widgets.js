// The parts that pages are made of. A tone is good, info, warn, bad or quiet.

import { mayAct } from "./api.js";
import { h, textOf } from "./dom.js";
import { capital, count, localTime, relative } from "./format.js";

const MOMENT = /\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00/g;
const PHONE_PIXELS = 720;

// For each table, the window's width when it was found not to fit.
const tooWideAt = new WeakMap();

export const none = h("span.faint", "–");
export const badge = (tone, text, title) => h("span.badge", { class: tone, title }, text);
export const number = (value) => (value ? count(value) : h("span.faint", "0"));
export const when = (at) => h("time", { datetime: at, title: localTime(at) }, relative(at));
export const moment = (at) => (at ? when(at) : none);
export const meter = (part, tone) => h("span.meter", { class: tone, "--part": Math.min(1, part) });
export const clipped = (text) => (text ? h("span.clipped", { title: text }, text) : none);

export const button = (text, onclick, kind) =>
  h("button", { type: "button", class: kind, onclick }, text);

/** A button that changes something, which a `read` token is not shown. */
export const action = (text, onclick, kind) => mayAct() && button(text, onclick, kind);

/** A message of ours or the service's, with its `names` as code and its times in the local zone. */
export function prose(message) {
  return capital(message)
    .split(/`([^`]*)`/)
    .map((part, index) =>
      index % 2 ? h("code", part) : part.replace(MOMENT, (at) => localTime(at)));
}

export function heading(title, about, ...actions) {
  return h("header.heading",
    h("div", h("h1", title), about && h("p", about)),
    h("div.actions", actions));
}

export function card(title, aside, ...body) {
  return h("section.card", { "aria-label": title },
    h("header", h("h2", title), h("div.aside", aside)),
    body);
}

export function notice(tone, title, ...body) {
  return h("div.notice", { class: tone, role: tone === "bad" ? "alert" : null },
    h("strong", title),
    h("div", body));
}

export const leftOut = (databases) =>
  databases.length > 0 &&
  notice("warn", "This list is incomplete",
    prose(`it leaves out ${databases.map((name) => `database \`${name}\``).join(" and ")}.`));

export const empty = (title, ...hint) => h("div.empty", h("strong", title), h("p", hint));

/** Each figure is [label, value], and is left out if false. */
export const figures = (kind, ...all) =>
  h(`dl.${kind}`, all.map((each) => each && h("div", h("dt", each[0]), h("dd", each[1]))));

/** A column is [title, cell, class]; `key` names a row. */
export function table(rows, key, ...wanted) {
  const columns = wanted.filter(Boolean);
  // A narrow screen has no row of titles, and shows each cell's label instead.
  const cells = (row) => columns.map(([title, cell, kind]) =>
    h("td", { class: kind, "data-label": textOf(title) }, cell(row)));
  return h("div.scroll",
    h("table",
      h("thead", h("tr", columns.map(([title, , kind]) => h("th", { class: kind }, title)))),
      h("tbody", rows.map((row) => h("tr", { key: JSON.stringify(key(row)) }, cells(row))))));
}

/** Stack the cells of each table that is too wide. It stays so, or its rows would jump about. */
export function fitTables() {
  for (const holder of document.querySelectorAll(".scroll")) {
    if (tooWideAt.get(holder) === innerWidth) continue;
    holder.toggleAttribute("data-stacked", false);
    if (innerWidth < PHONE_PIXELS || holder.scrollWidth > holder.clientWidth) {
      holder.toggleAttribute("data-stacked", true);
      tooWideAt.set(holder, innerWidth);
    }
  }
}

export const actionsColumn = (buttons) => ["", (row) => h("div.actions", buttons(row)), "acts"];

/** A column's title that sorts by it, and in reverse if it does already. Names rise, counts fall. */
export function sorter(view, current, title, order, rises = false) {
  const chosen = order === current;
  const reversed = chosen && view.query.reverse === "true";
  // A second click may come before the rows of the first.
  const turns = order === (view.asked.order ?? current) && view.asked.reverse !== "true";
  return h("button.sort", {
    type: "button",
    class: rises !== reversed && "rising",
    "aria-pressed": String(chosen),
    onclick: () => view.narrow({ order, reverse: turns ? "true" : null }),
  }, title);
}

export function pager(view, next, summary) {
  const { trail } = view;
  const turn = (text, able, to) =>
    h("button", { disabled: !able, onclick: () => view.stale || view.turn(to) }, text);
  const paged = Boolean(next) || trail.length > 0;
  return (paged || Boolean(summary)) && h("footer.pager",
    h("span", summary ?? `Page ${count(trail.length + 1)}`),
    paged && h("div.actions",
      turn("Previous", trail.length > 0, trail.slice(0, -1)),
      turn("Next", next, [...trail, next])));
}

export const field = (label, props) =>
  h("label.field",
    h("span", label),
    h("input", { autocomplete: "off", spellcheck: "false", ...props }));

/** Each choice is [value, text]. */
export const choice = (label, props, chosen, choices) =>
  h("label.field",
    h("span", label),
    h("select", { "aria-label": label, ...props }, choices.map(([value, text]) =>
      h("option", { value, selected: value === (chosen ?? "") }, text))));

export const checkbox = (label, props) =>
  h("label.check", h("input", { type: "checkbox", ...props }), h("span", label));

/** A submit handler that is given the form's values, without the spaces that pasting adds. */
export const submitted = (use) => (event) => {
  event.preventDefault();
  const values = [...new FormData(event.target)].map(([name, value]) => [name, value.trim()]);
  use(Object.fromEntries(values));
};
