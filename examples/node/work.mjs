// node work.mjs

import { setTimeout as sleep } from "node:timers/promises";
import { Fatal, work } from "./fairlane.mjs";

async function greet({ data, attempt }, signal) {
  if (typeof data?.name !== "string") throw new Fatal("`name` must be text");
  if (attempt <= (data.failures ?? 0)) throw new Error("the mail server is busy");
  await sleep((data.seconds ?? 0) * 1000, null, { signal }); // stands for a slow call
  return `Hello, ${data.name}`;
}

const stop = new AbortController();
for (const name of ["SIGTERM", "SIGINT"]) process.once(name, () => stop.abort());

const { TTL = 30, GRACE = 20 } = process.env;
await work({ greet }, { stop: stop.signal, ttl: Number(TTL), grace: Number(GRACE) });
process.exit(); // a handler that ignores its signal would keep Node running
