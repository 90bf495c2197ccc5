// Calls to the service. Paths are relative, so that a proxy may serve it under a prefix.

const TOKEN = "fairlane.token";
const TIMEOUT_MS = 30_000;

class ApiError extends Error {
  /** `status` is 0 if there was no reply. */
  constructor(status, message, method) {
    super(message);
    this.status = status;
    // The service may have acted before its reply was lost, or may still be about to.
    this.unconfirmed = method === "POST" && (status === 0 || status >= 500);
  }

  get denied() {
    return this.status === 401 || this.status === 403;
  }
}

let roles = null;

/** False for a `read` token. */
export const mayAct = () => roles?.includes("admin") ?? false;

export async function learnRoles() {
  roles ??= (await get("caller")).roles;
}

export function setToken(token) {
  sessionStorage.setItem(TOKEN, token);
  roles = null;
}

export const hasToken = () => sessionStorage.getItem(TOKEN) !== null;
export const forgetToken = () => sessionStorage.removeItem(TOKEN);

/** With its `?`, and without the values that are empty. */
export function queryString(values) {
  const given = Object.entries(values).filter(([, value]) => value != null && value !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

export const get = (path, query = {}) => call(`v1/${path}${queryString(query)}`, {});

/** Null if the service has no such thing. */
export const getIfKnown = (path, query) =>
  get(path, query).catch((error) => {
    if (error.status !== 404) throw error;
    return null;
  });

export const post = (path, body) =>
  call(`v1/${path}`, { method: "POST", body: JSON.stringify(body) });

export const publish = (events) => post("events", { events });

async function call(url, options) {
  const headers = hasToken() ? { Authorization: `Bearer ${sessionStorage.getItem(TOKEN)}` } : {};
  const failure = (status, message) => new ApiError(status, message, options.method);
  let response, text;
  try {
    response = await fetch(url, { ...options, headers, signal: AbortSignal.timeout(TIMEOUT_MS) });
    text = await response.text();
  } catch {
    throw failure(0, "The service does not answer. Is `fairlane serve` or `fairlane dev` up?");
  }
  if (!response.headers.get("Content-Type")?.startsWith("application/json")) {
    throw failure(response.status, `A proxy answered with status ${response.status}.`);
  }
  const reply = JSON.parse(text, keepLongIntegers);
  if (!response.ok) throw failure(response.status, reply.error?.message ?? text);
  return reply;
}

// A payload's 64-bit id would otherwise be shown rounded.
function keepLongIntegers(_, value, context) {
  const rounded = Number.isInteger(value) && !Number.isSafeInteger(value);
  return rounded && context ? JSON.rawJSON(context.source) : value;
}
