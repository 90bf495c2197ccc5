// Moves and replays: how far each has come, and what it waits for.

import { get } from "./api.js";
import { h } from "./dom.js";
import { capital, plural } from "./format.js";
import { accountLink, href } from "./links.js";
import { badge, card, empty, heading, leftOut, meter, prose, table, when } from "./widgets.js";

const OUTCOMES = {
  completed: ["good", "Completed"],
  called_off: ["quiet", "Called off", "A later move told the account to stay where it was"],
  replaced: ["quiet", "Replaced", "A later move sent the account elsewhere"],
  abandoned: ["warn", "Abandoned", "Its shard was removed, or a replay took the account"],
};

export const moves = {
  title: "Moves",

  read: () => get("moves"),

  lead: () => heading("Moves", "Accounts on their way to another shard, and replays from the log."),

  draw: (list) => [
    leftOut(list.unreachable),
    list.moves.map(moveCard),
    list.moves.length === 0 &&
      h("section.card", empty("No move is under way",
        "Start one from an ", h("a", { href: href("accounts") }, "account"), "'s page, or let ",
        h("code", "fairlane rebalance"), " plan some.")),
    recentMoves(list.recent),
  ],
};

export const recentMoves = (ended) =>
  ended.length > 0 &&
  card("Recent moves", null,
    table(ended, (move) => [move.account, move.to, move.requested_at],
      ["Account", accountLink],
      ["From", (move) => move.source],
      ["To", (move) => move.to],
      ["Outcome", (move) => [
        badge(...OUTCOMES[move.outcome]),
        move.force && h("span.tag", "Forced"),
      ]],
      ["Requested", (move) => when(move.requested_at), "number"],
      ["Ended", (move) => when(move.ended_at), "number"]));

function stepsOf({ step, source, destination }) {
  const steps = source === destination
    ? ["requested", "rehoming"]
    : ["requested", "preparing", "copying", "catching_up"];
  return steps.includes(step) ? steps : [step];
}

export function moveCard(move) {
  const { account, source, destination, copied, left } = move;
  const steps = stepsOf(move);
  const reached = steps.indexOf(move.step);
  const step = (name, index) =>
    h("li", { class: index < reached && "done", "aria-current": index === reached && "step" },
      capital(name.replaceAll("_", " ")));
  const crosses = source != null && source !== destination;
  return h("section.card.move", { key: account, "aria-label": `Move of ${account}` },
    h("header",
      h("h2", accountLink(move), ` → ${move.to}`),
      h("div.aside",
        move.force && badge("warn", "Forced"),
        crosses ? `From database ${source} to ${destination}` : `In database ${destination}`)),
    h("ol.steps", steps.map(step)),
    crosses && h("div.progress",
      meter(copied / (copied + left || 1)),
      h("span", `${plural(copied, "record")} copied, ${plural(left, "item")} left`)),
    h("footer", h("p", prose(`${move.message}.`))),
    move.next_to &&
      h("footer", h("p", "A second move, to ", h("code", move.next_to), ", waits for this one.")));
}
