// Numbers and times, as people read them.

const whole = new Intl.NumberFormat("en");
const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const UNITS = [["d", 86_400], ["h", 3_600], ["min", 60], ["s", 1]];

let skewMs = 0;

/** Ages are measured on the service's clock, which the browser's may not match. */
export function setClock(at) {
  skewMs = Date.parse(at) - Date.now();
}

export const now = () => Date.now() + skewMs;
export const count = (value) => whole.format(value);
export const brief = (value) => compact.format(value);
export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;
export const percent = (part) => (part > 0 && part < 0.005 ? "<1%" : `${Math.round(part * 100)}%`);
export const sum = (values) => values.reduce((total, value) => total + value, 0);
export const total = (rows, field) => sum(rows.map((row) => row[field]));
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const rate = ({ limit, period }) =>
  `${count(limit)} / ${period === 1 ? "s" : `${period} s`}`;

export function duration(seconds) {
  if (seconds < 1) return `${Number((seconds * 1000).toFixed(seconds < 0.01 ? 1 : 0))} ms`;
  if (seconds < 10) return `${Number(seconds.toFixed(1))} s`;
  const first = UNITS.findIndex(([, size]) => seconds >= size);
  const [[unit, size], [lesser, lesserSize] = []] = UNITS.slice(first);
  const rest = lesser ? Math.floor((seconds % size) / lesserSize) : 0;
  return `${count(Math.floor(seconds / size))} ${unit}${rest ? ` ${rest} ${lesser}` : ""}`;
}

export function relative(at) {
  const seconds = Math.round((Date.parse(at) - now()) / 1000);
  if (seconds === 0) return "now";
  return seconds > 0 ? `in ${duration(seconds)}` : `${duration(-seconds)} ago`;
}

/** With the name of its zone, which is the browser's unless one is given. */
export const localTime = (at, timeZone) =>
  new Date(at).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "long", timeZone });

export const clockTime = (at, timeStyle = "short") =>
  new Date(at).toLocaleTimeString(undefined, { timeStyle });

/** A character that changes the direction of text is escaped, or it would scramble what follows. */
export const json = (value, indent = 2) =>
  JSON.stringify(value, null, indent)
    .replace(/[\u202a-\u202e\u2066-\u2069]/g, (mark) => `\\u${mark.charCodeAt(0).toString(16)}`);
