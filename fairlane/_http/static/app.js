// Chooses the page, keeps its data fresh and draws it.
//
// A page has a `title`, `read(view)` and `draw(data, view)`. It may have `lead(view)`, which is
// shown even while there is no data, the `section` of the navigation that it belongs to, and
// `emptied(data)`, which says that this page of a list has nothing left on it. A page whose data
// has `asOf` is a report: it stays as it was at that time, and the top bar says so.
//
// Data is always drawn with the view that it was read for, so no row stands under another's query.

import { account } from "./account.js";
import { accounts } from "./accounts.js";
import { forgetToken, get, learnRoles, setToken } from "./api.js";
import { dead } from "./dead.js";
import { defaults } from "./defaults.js";
import { draw, h } from "./dom.js";
import { executor, executors } from "./executors.js";
import { Feed } from "./feed.js";
import { setClock } from "./format.js";
import { group } from "./group.js";
import { item } from "./item.js";
import { lagNotices, noteApplied } from "./lag.js";
import { href, readAddress } from "./links.js";
import { moves } from "./moves.js";
import { overview } from "./overview.js";
import { functionPage, keyPage } from "./queue.js";
import { rejected } from "./rejected.js";
import { schedules } from "./schedules.js";
import { searchPage } from "./search.js";
import { noteExecutorTime } from "./shares.js";
import { alarms, failure, tokenPrompt, topBar } from "./shell.js";
import { usage } from "./usage.js";
import { fitTables } from "./widgets.js";

// About how long a processor takes to apply an event.
const APPLY_MS = 400;
// The status is cheap, and it is what shows that the service is alive.
const STATUS_PAUSE_MS = 4_000;

const PAGES = new Map(Object.entries({
  "": overview, accounts, defaults, executors, dead, rejected, moves, search: searchPage, usage,
  account, function: functionPage, key: keyPage, schedules, group, item, executor,
}));
const TABS = [...PAGES].filter(([, page]) => !page.section);

let visits = 0;
let view, delayed;

const system = new Feed(readSystem, render, STATUS_PAUSE_MS);
const content = new Feed(readContent, () => {
  // Old figures help through an outage, but not if they answer another question.
  if (content.error && isStale()) {
    content.data = null;
    if (content.error.late) content.error = null;
  }
  if (view.trail.length > 0 && content.data && view.page.emptied?.(content.data.found)) {
    content.forget();
    turn(view.trail.slice(0, -1), { replace: true });
  } else {
    render();
  }
});

/** Whether the view has changed since its data was read. */
const isStale = () => content.data?.view !== view;

async function readContent() {
  const asked = view;
  const found = await asked.page.read({ ...asked, stale: isStale(), last: content.data?.found });
  return { view: asked, found };
}

async function readSystem() {
  const askedAt = performance.now();
  const [status] = await Promise.all([get("status"), learnRoles()]);
  setClock(status.at);
  noteExecutorTime(status);
  noteApplied(status, askedAt);
  return { status, askedAt };
}

function visit() {
  const { name: asked, query: { after, ...query } } = readAddress();
  const name = PAGES.has(asked) ? asked : "";
  visits += 1;
  view = { name, page: PAGES.get(name), query, trail: [], turn, narrow };
  document.title = `${query.id ?? query[name] ?? view.page.title} · Fairlane`;
  content.forget();
  scrollTo(0, 0);
  turn(after?.split(".") ?? [], { replace: true });
}

/** Show the page of a list that the last of these cursors leads to. */
function turn(trail, { replace = false, delayMs = 0 } = {}) {
  view = { ...view, trail, after: trail.at(-1) };
  if (content.error) content.data = null;
  const address = href(view.name, { ...view.query, after: trail.join(".") });
  if (replace) history.replaceState(null, "", address);
  else history.pushState(null, "", address);
  content.stop();
  clearTimeout(delayed);
  delayed = setTimeout(() => content.refresh(), delayMs);
  render();
}

/** Change the query without leaving the page, and so without losing what is being typed. */
function narrow(changes, delayMs) {
  view = { ...view, query: { ...view.query, ...changes } };
  // A delay is for typing, and Back should not undo that letter by letter.
  turn([], { replace: Boolean(delayMs), delayMs });
}

function refresh() {
  system.refresh();
  content.refresh();
}

function signIn(token) {
  setToken(token);
  visits += 1;
  system.forget();
  content.forget();
  render();
  refresh();
}

function signOut() {
  forgetToken();
  location.reload();
}

function render() {
  const denial = [system.error, content.error].find((error) => error?.denied);
  draw(document.getElementById("app"),
    topBar(TABS, view.page.section ?? view.name, system, content, signOut),
    denial
      ? h("main", tokenPrompt(denial, signIn))
      : h("main", { key: visits, tabindex: -1, autofocus: visits > 1 }, body()));
  fitTables();
}

function body() {
  const error = content.error ?? system.error;
  const shown = system.data && content.data;
  const stale = isStale();
  const missing = error?.status === 404;
  return [
    h("div.alarms",
      system.data && alarms(system.data.status),
      error && !missing && failure(error, Boolean(shown))),
    view.page.lead?.(view),
    missing && failure(error),
    shown
      ? h("div.page", { class: (error || stale) && "stale" },
          view.page.draw(shown.found, { ...shown.view, ...system.data, stale, asked: view.query }))
      : !error && h("p.loading", "Loading…"),
    // These come and go as the operator acts. Above the page, they would shift its rows.
    system.data && h("div.lag", lagNotices(system.data)),
  ];
}

addEventListener("redraw", render);
addEventListener("resize", render);
addEventListener("hashchange", visit);
addEventListener("published", () => setTimeout(refresh, APPLY_MS));
document.addEventListener("visibilitychange", refresh);
visit();
system.refresh();
