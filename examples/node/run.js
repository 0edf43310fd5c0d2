// node run.js HOST:PORT MODEL.nnhal INPUT.bin...
// Runs a model of one input on each file of raw bytes, and prints each result as a line of JSON.
import { readFileSync } from "node:fs";
import { Device } from "./nnhal.js";

const [target, modelPath, ...inputPaths] = process.argv.slice(2);
if (!inputPaths.length) {
  console.error("usage: node run.js HOST:PORT MODEL.nnhal INPUT.bin...");
  process.exit(2);
}

const device = new Device(target);
try {
  const model = await device.prepare(readFileSync(modelPath));
  console.log(JSON.stringify({ fromCache: model.fromCache }));
  const shape = model.inputs[0].dimensions.map((extent) => (extent < 0 ? 1 : extent));
  const executions = inputPaths.map((path) => [{ shape, data: readFileSync(path) }]);

  await print("single call", model.run(executions[0]));

  const burst = await model.burst();
  const results = executions.map((inputs) => burst.run(inputs));
  burst.close();
  await Promise.allSettled(results);
  for (const result of results) await print("burst", result);
  await device.release(model.handle);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
} finally {
  device.close();
}

async function print(by, result) {
  const outcome = await result.then(
    (outputs) => ({ outputs: outputs.map(({ shape, data }) => ({ shape, hex: data.toString("hex") })) }),
    (error) => ({ error: error.message }),
  );
  console.log(JSON.stringify({ by, ...outcome }));
}
