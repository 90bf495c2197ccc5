// node produce.mjs ACCOUNT ID JSON

import { enqueue } from "./fairlane.mjs";

const [account, id, data] = process.argv.slice(2);
console.log(await enqueue(account, "greet", JSON.parse(data), { id }));
