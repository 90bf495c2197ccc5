// What surrounds every page: navigation, alarms, errors and the token prompt.

import { hasToken, mayAct } from "./api.js";
import { h } from "./dom.js";
import { brief, clockTime, plural, total } from "./format.js";
import { behind } from "./lag.js";
import { accountLink, href } from "./links.js";
import { badge, button, empty, field, notice, prose, submitted } from "./widgets.js";

const NAMED_ACCOUNTS = 5;

/** `tabs` are [name, page]. */
export function topBar(tabs, current, system, content, signOut) {
  const status = system.data?.status;
  const counts = status && { dead: total(status.databases, "dead"), moves: status.moves.length };
  const tab = ([name, { title }]) =>
    h("a", { href: href(name), "aria-current": name === current && "page" },
      title,
      counts?.[name] > 0 && h("span.tag", brief(counts[name])));
  return h("header.top", h("div",
    h("a.brand", { href: href("") }, h("img", { src: "static/icon.svg", alt: "" }), "Fairlane"),
    h("nav", { "aria-label": "Pages" }, tabs.map(tab)),
    status && !mayAct() && badge("quiet", "Read-only", "Acting needs a token with the admin role"),
    health(system, content),
    hasToken() && button("Forget token", signOut)));
}

function health({ data, error }, content) {
  if (error?.denied || content.error?.denied) return badge("quiet", "Locked");
  if (error || (content.error && content.data)) return badge("bad", "Not updating");
  if (!data) return badge("quiet", "Connecting");
  if (alarms(data.status).length > 0) return badge("bad", "Degraded");
  const asOf = content.data?.found.asOf;
  if (asOf) return badge("quiet", `As of ${clockTime(asOf, "medium")}`);
  return behind(data.status).length > 0 ? badge("warn", "Behind") : badge("good", "Live");
}

export function alarms({ databases, log_error: logError }) {
  const trouble = ({ name, reachable, error }) =>
    notice("bad", `Database ${name} is ${reachable ? "not ready" : "down"}`,
      prose(`${error}. The figures here leave it out.`));
  const aside = databases.flatMap((database) => database.set_aside);
  return [
    ...databases.filter((database) => !database.ready).map(trouble),
    logError && notice("bad", "The log cannot be read", prose(logError)),
    aside.length > 0 && setAside(aside),
  ].filter(Boolean);
}

const setAside = (accounts) =>
  notice("bad", `${plural(accounts.length, "account")} set aside`,
    "Scheduling failed, so nothing starts for ",
    accounts.slice(0, NAMED_ACCOUNTS)
      .map((account, index) => [index > 0 && ", ", accountLink({ account })]),
    accounts.length > NAMED_ACCOUNTS && " and others",
    prose(". Other accounts go on. `fairlane doctor` gives the cause."));

export function failure(error, showsOldData) {
  if (error.status === 404) {
    return h("section.card", empty("Not found", prose(`${error.message}.`)));
  }
  const title = showsOldData ? "These figures are out of date" : "This page cannot be shown";
  return notice("bad", title, prose(error.message));
}

export function tokenPrompt(error, signIn) {
  const refusal = error.status === 401 ? "The service does not know that token." : error.message;
  return h("form.card.sign-in", { onsubmit: submitted(({ token }) => signIn(token)) },
    h("h1", "This service wants a token"),
    h("p", prose("Give one from `server.tokens`: `read` to look, or `admin` to act as well. " +
      "Only this tab keeps it.")),
    field("Token", {
      type: "password",
      name: "token",
      required: true,
      autofocus: true,
      pattern: "[ -~]+",
      title: "Printable ASCII",
    }),
    (hasToken() || error.status !== 401) && notice("bad", "Refused", prose(refusal)),
    h("button.solid", "Continue"));
}
