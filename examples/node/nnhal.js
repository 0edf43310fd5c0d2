// A small nnhal client: prepare a model file, then run it by single calls or through a burst.
// Tensors are { shape, data }, where data is a Buffer of little-endian, row-major elements.
import { createHash } from "node:crypto";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";
import grpc from "@grpc/grpc-js";
import protoLoader from "@grpc/proto-loader";
import protobuf from "protobufjs";

const PROTOS = fileURLToPath(new URL("../../protos/", import.meta.url));
const CHUNK_BYTES = 2 ** 20;

const root = new protobuf.Root();
root.resolvePath = (_, name) => name.replace("nnhal/protos/", PROTOS);
root.loadSync(["device", "prepared_model", "burst", "session"].map((name) => `nnhal/protos/v1/${name}.proto`));
const definition = protoLoader.fromJSON(root.toJSON(), { longs: Number, enums: String, defaults: true });
const { v1 } = grpc.loadPackageDefinition(definition).nnhal;

const call = (client, method, request) => promisify(client[method]).call(client, request);
const shapesOf = (tensors) => ({ ranksAndExtents: tensors.flatMap(({ shape }) => [shape.length, ...shape]) });

function splitShapes([...numbers]) {
  const shapes = [];
  while (numbers.length) shapes.push(numbers.splice(0, numbers.shift()));
  return shapes;
}

export class Device {
  constructor(target) {
    const credentials = grpc.credentials.createInsecure();
    this.channel = new grpc.Channel(target, credentials, { "grpc.max_receive_message_length": -1 });
    for (const name of ["IDevice", "IPreparedModel", "IBurst", "ISession"]) {
      this[name] = new v1[name](target, credentials, { channelOverride: this.channel });
    }
  }

  /** Takes the bytes of a file from `nnhal convert`, and uploads them only if the server lacks them. */
  async prepare(file) {
    const token = createHash("sha256").update(file).digest();
    try {
      return new Model(this, await call(this.IDevice, "prepareModelFromCache", { token }), true);
    } catch (error) {
      if (error.code !== grpc.status.NOT_FOUND) throw error;
    }
    const { upload } = await new Promise((resolve, reject) => {
      const stream = this.IDevice.uploadModel((error, reply) => (error ? reject(error) : resolve(reply)));
      for (let start = 0; start < file.length; start += CHUNK_BYTES) {
        stream.write({ size: file.length, data: file.subarray(start, start + CHUNK_BYTES) });
      }
      stream.end();
    });
    try {
      return new Model(this, await call(this.IDevice, "prepareModel", { upload, token }), false);
    } finally {
      await this.release(upload);
    }
  }

  release(handle) {
    return call(this.ISession, "release", { handles: [handle] });
  }

  close() {
    this.channel.close();
  }
}

class Model {
  constructor(device, { preparedModel, inputs, outputs }, fromCache) {
    Object.assign(this, { device, handle: preparedModel, inputs, outputs, fromCache });
  }

  async run(inputs) {
    const { outputs, outputShapes } = await call(this.device.IPreparedModel, "executeSynchronously", {
      preparedModel: this.handle,
      inputShapes: shapesOf(inputs),
      inputs: inputs.map(({ data }) => data),
    });
    return outputs.map((data, i) => ({ shape: outputShapes[i].dimensions, data }));
  }

  async burst() {
    const request = { preparedModel: this.handle };
    const { burst } = await call(this.device.IPreparedModel, "configureExecutionBurst", request);
    return new Burst(this.device.IBurst.exchange(), burst);
  }
}

class Burst {
  #stream;
  #pending = new Map(); // by id
  #nextId = 1;
  #frame = null; // the one being filled
  #ended = null;

  constructor(stream, burst) {
    this.#stream = stream;
    stream.on("data", (frame) => this.#receive(frame));
    stream.on("error", (error) => this.#end(error));
    stream.on("end", () => this.#end(new Error("the burst has ended")));
    stream.write({ burst });
  }

  /** Executions that start in one turn of the event loop share a frame, if they share their shapes. */
  run(inputs) {
    if (this.#ended) return Promise.reject(this.#ended);
    const inputShapes = shapesOf(inputs);
    if (this.#frame && `${this.#frame.inputShapes.ranksAndExtents}` !== `${inputShapes.ranksAndExtents}`) {
      this.#flush();
    }
    if (!this.#frame) {
      this.#frame = { ids: [], inputs: [], inputShapes };
      setImmediate(() => this.#flush());
    }
    const id = this.#nextId++;
    this.#frame.ids.push(id);
    this.#frame.inputs.push(...inputs.map(({ data }) => Buffer.from(data)));
    if (this.#frame.ids.length === 16) this.#flush(); // so that the server starts while more are sent
    return new Promise((resolve, reject) => this.#pending.set(id, { resolve, reject }));
  }

  /** The replies that are due still come. */
  close() {
    this.#flush();
    this.#ended ??= new Error("the burst is closed");
    this.#stream.end();
  }

  #flush() {
    if (this.#frame) this.#stream.write(this.#frame);
    this.#frame = null;
  }

  #receive({ ids, outputs, outputShapes, replies, draining }) {
    const shapes = splitShapes(outputShapes?.ranksAndExtents ?? []);
    ids.forEach((id, n) => {
      this.#take(id).resolve(shapes.map((shape, i) => ({ shape, data: outputs[n * shapes.length + i] })));
    });
    for (const { id, error } of replies) this.#take(id).reject(new Error(`${error.status}: ${error.message}`));
    if (draining) this.close();
  }

  #take(id) {
    const promise = this.#pending.get(id);
    this.#pending.delete(id);
    return promise;
  }

  #end(error) {
    this.#ended ??= error;
    for (const id of this.#pending.keys()) this.#take(id).reject(error);
  }
}
