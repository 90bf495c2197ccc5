// A producer and an executor for Fairlane's HTTP service. It needs Node 20, and no package.

import { randomUUID } from "node:crypto";
import { hostname } from "node:os";
import { setTimeout as sleep } from "node:timers/promises";

const url = process.env.FAIRLANE_URL ?? "http://127.0.0.1:7480";
const token = process.env.FAIRLANE_TOKEN;
const WAIT_SECONDS = 20;

/** A handler throws this to make a dead letter at once. */
export class Fatal extends Error {}

/** The service has said no, and would say so again. */
export class Refused extends Error {}

/** Posts until the service answers, or `signal` aborts. Each of its calls is safe to repeat. */
async function post(path, request, signal, seconds = 10) {
  const body = JSON.stringify(request);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  for (let pause = 100; ; pause = Math.min(2 * pause, 2000)) {
    const attempt = new AbortController();
    const abort = () => attempt.abort();
    const timer = setTimeout(abort, seconds * 1000);
    signal.addEventListener("abort", abort);
    try {
      signal.throwIfAborted();
      const options = { method: "POST", headers, body, signal: attempt.signal };
      const reply = await fetch(url + path, options);
      const answer = await reply.json(); // throws for a proxy's own page, which is tried again
      if (reply.ok && answer.results?.[0].status !== "retry") return answer;
      if (answer.error && reply.status < 500) throw new Refused(answer.error.message);
    } catch (error) {
      if (error instanceof Refused || signal.aborted) throw error;
    } finally {
      clearTimeout(timer);
      signal.removeEventListener("abort", abort);
    }
    await sleep(pause * (0.5 + Math.random()), null, { signal });
  }
}

/** Returns the item's id once the log has it. The id is made here, so a repeat adds nothing. */
export async function enqueue(account, name, data, options = {}) {
  const event = { account, function: name, data, ...options, id: options.id ?? randomUUID() };
  await post("/v1/events", { events: [event] }, AbortSignal.timeout(30_000));
  return event.id;
}

/**
 * Runs `handlers`, an object with an async function for each function's name, until `stop` aborts.
 * Running handlers then get `grace` seconds, and those that are still running are released.
 */
export async function work(handlers, { stop, concurrency = 10, ttl = 30, grace = 20 }) {
  const ask = { executor: `${hostname()}-${process.pid}`, functions: Object.keys(handlers), ttl };
  const stopped = aborted(stop);
  const running = new Map(); // each job's promise, and the controller that ends it early
  try {
    while (!stop.aborted) {
      if (running.size >= concurrency) {
        await Promise.race([...running.keys(), stopped]);
        continue;
      }
      const request = { ...ask, max: concurrency - running.size, wait: WAIT_SECONDS };
      const { leases } = await post("/v1/leases", request, stop, WAIT_SECONDS + 10);
      for (const lease of leases) {
        const ending = new AbortController();
        const job = run(lease, handlers[lease.function], ttl, ending)
          .catch((error) => console.error(`${lease.id} was not reported: ${error.message}`))
          .finally(() => running.delete(job));
        running.set(job, ending);
      }
    }
  } catch (error) {
    if (!stop.aborted) throw error;
  } finally {
    const timer = setTimeout(() => running.forEach((ending) => ending.abort()), grace * 1000);
    await Promise.all(running.keys());
    clearTimeout(timer);
  }
}

async function run(lease, handler, ttl, ending) {
  const report = async (result, signal) =>
    (await post("/v1/results", { results: [{ token: lease.token, ...result }] }, signal)).results[0];
  const [cancel, done] = [new AbortController(), new AbortController()];

  // Renews at a third of the ttl. A lease that cannot be renewed in time is another executor's.
  async function renew() {
    for (;;) {
      await sleep((ttl * 1000) / 3, null, { signal: done.signal });
      const left = AbortSignal.timeout(Math.round((ttl * 2000) / 3));
      const { status, cancelled } = await report({ outcome: "extend", ttl }, left);
      if (status !== "ok") return;
      if (cancelled) cancel.abort();
    }
  }

  async function handle() {
    try {
      const result = await handler(lease, cancel.signal);
      JSON.stringify(result); // a value that cannot be sent is the handler's failure
      return { outcome: "complete", result };
    } catch (error) {
      return { outcome: "fail", error: String(error).slice(0, 1000), fatal: error instanceof Fatal };
    }
  }

  const release = () => ({ outcome: "release" });
  const lost = renew().then(release, release);
  const result = await Promise.race([handle(), lost, aborted(ending.signal).then(release)]);
  cancel.abort();
  done.abort();
  await report(result, AbortSignal.timeout(Math.round(ttl * 1000)));
}

function aborted(signal) {
  return new Promise((resolve) => signal.addEventListener("abort", resolve, { once: true }));
}
