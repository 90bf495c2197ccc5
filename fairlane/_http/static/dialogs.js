// Modal forms and passing messages. They stand outside the page, so a refresh leaves them alone.

import { isSecondClick } from "./clicks.js";
import { draw, h, rememberFocus } from "./dom.js";
import { count } from "./format.js";
import { button, field, figures, notice, prose, submitted } from "./widgets.js";

const TOAST_MS = 6_000;
const UNCONFIRMED = "It may still take effect, so look at the page before you repeat it.";
const UNDER_WAY = "The request is on its way, and closing this does not stop it.";
const NAMES = { account: "Account", env: "Environment", function: "Function", key: "Key" };
const REWORDINGS = [
  [/^events\[\d+\]: /, ""],
  [/`: Object missing required field `(\w+)`/, ".$1`: fill this in too."],
  [/Expected `\w+` >= ([\d.]+)/, (_, least) => `give at least ${count(Number(least))}.`],
  [/Expected `\w+` <= ([\d.]+)/, (_, most) => `give at most ${count(Number(most))}.`],
  [/Expected `int[^`]*`, got `float`/, "give a whole number."],
];

const dialogOf = (click) => click.target.closest?.("dialog") ?? null;

let lastClick = null;

// The first half of a double click may open or close a dialog, and the second hit what that shows.
addEventListener("click", (click) => {
  if (isSecondClick(click, lastClick?.click) && dialogOf(click) !== lastClick.dialog) {
    click.preventDefault();
    click.stopPropagation();
  } else {
    lastClick = { click, dialog: dialogOf(click) };
  }
}, { capture: true });

// A dialog is about the page that opened it.
addEventListener("hashchange", () => {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
});

/** The tone, title and message that tell of an action's error. */
export const setback = (error, title) =>
  error.unconfirmed
    ? ["warn", "Not confirmed", `${UNCONFIRMED} ${error.message}`]
    : ["bad", title, error.message];

/**
 * `act` gets the form's values. If it throws, the form stays open and says why.
 * `scope` has the names of what it acts on, and `confirm` is a name that must be typed first.
 */
export function ask({ title, scope, body, verb, danger = false, confirm, act }) {
  const restoreFocus = rememberFocus();
  const dialog = document.body.appendChild(document.createElement("dialog"));
  let busy = false;
  dialog.ariaLabel = title;
  dialog.onclose = () => {
    dialog.remove();
    restoreFocus();
    if (busy) toast("warn", "Not stopped", "The request was already on its way.");
  };

  async function submit({ confirmation, ...values }) {
    if (busy) return;
    busy = true;
    show();
    try {
      if (confirm != null && confirmation !== confirm.trim()) {
        throw new Error("What you typed is not the name that is shown.");
      }
      await act(values);
      busy = false;
      dialog.close();
    } catch (error) {
      busy = false;
      const [tone, heading, message] = setback(error, "That did not work");
      if (dialog.open) show(notice(tone, heading, prose(inFormsWords(message, dialog))));
      else toast(tone, heading, message);
    }
  }

  function show(problem) {
    draw(dialog, h("form", { onsubmit: submitted(submit) },
      h("h2", title),
      scope && namesIn(scope),
      body,
      confirm != null &&
        field(["Type ", h("code", confirm), " to confirm"], { name: "confirmation" }),
      problem,
      h("div.actions",
        busy && h("p.soft", { role: "status" }, UNDER_WAY),
        button(act && !busy ? "Go back" : "Close", () => dialog.close()),
        act && h("button.solid", { class: danger && "danger", "aria-disabled": busy && "true" },
          verb))));
  }

  show();
  dialog.showModal();
}

const namesIn = (scope) =>
  figures("facts.scope", ...Object.entries(NAMES).map(([name, label]) =>
    scope[name] != null && [label, h("span.name", scope[name])]));

/** The service names an event's field and its type. Name the form's box instead, and go to it. */
function inFormsWords(message, dialog) {
  const plain = REWORDINGS.reduce((text, [from, to]) => text.replace(from, to), message);
  const [, name, rest] = plain.match(/^`([\w.]+)`:? (.*)/s) ?? [];
  const boxes = [...dialog.querySelectorAll(".field [name]")];
  const wrong = boxes.find((box) => box.name === name);
  for (const box of boxes) box.ariaInvalid = box === wrong ? "true" : null;
  wrong?.focus();
  return wrong ? `${wrong.previousElementSibling.textContent}: ${rest}` : plain;
}

export function toast(tone, title, message) {
  const holder = document.getElementById("toasts").appendChild(document.createElement("div"));
  draw(holder, notice(tone, title, prose(message)));
  setTimeout(() => holder.remove(), TOAST_MS);
}
