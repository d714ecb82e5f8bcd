// Sessions of onnxruntime-web. Each line of standard input is a request in JSON, and gets one line in reply.
const fs = require("node:fs");
const { createRequire } = require("node:module");
const path = require("node:path");
const readline = require("node:readline");
const { setTimeout: sleep } = require("node:timers/promises");
const v8 = require("node:v8");
const { Worker } = require("node:worker_threads");

// What transformers.js imports. Its WebAssembly has kernels for fewer types than that of the entry for Node.
const ENTRY = "onnxruntime-web/webgpu";
const ARRAYS = {
  bool: Uint8Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
  int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
};

const IDLE_WAIT_MS = 20, MOST_IDLE_WAITS = 500;

// Left alone, V8 spends many seconds optimizing the code that loads a model, and the kernels wait behind it.
v8.setFlagsFromString("--wasm-tiering-budget=60000000");

// Whatever the runtime prints, its profile included, must not land among the replies.
const write = fs.writeSync;
let print = console.error;
console.log = (line) => print(line);
fs.writeSync = (stream, text, ...rest) => (stream === 1 ? print(text) : write(stream, text, ...rest));

function findEntry() {
  const here = createRequire(path.resolve("index.js"));
  try {
    return here.resolve(ENTRY);
  } catch {
    try {
      return createRequire(here.resolve("@huggingface/transformers")).resolve(ENTRY);
    } catch {
      throw new Error("Node finds no onnxruntime-web from the current folder");
    }
  }
}

// A call that hangs would not see its input close.
function dieWith(parent) {
  const watch = `setInterval(() => {
    try { process.kill(${parent}, 0); } catch { process.kill(process.pid, "SIGKILL"); }
  }, 1000);`;
  new Worker(watch, { eval: true }).unref();
}

const sessions = new Map();
let ort, opened = 0;

function decode({ type, dims, data }) {
  if (type === "string") return new ort.Tensor(type, data, dims);
  if (!ARRAYS[type]) throw new Error(`onnxruntime-web takes no ${type} input`);
  return new ort.Tensor(type, new ARRAYS[type](new Uint8Array(Buffer.from(data, "base64")).buffer), dims);
}

function encode({ type, dims, data }) {
  if (type === "string") return { type, dims, data };
  return { type, dims, data: Buffer.from(data.buffer, data.byteOffset, data.byteLength).toString("base64") };
}

const methods = {
  find() {
    const folder = path.dirname(path.dirname(findEntry()));
    return { folder, version: require(path.join(folder, "package.json")).version };
  },

  start({ threads, parent }) {
    dieWith(parent);
    ort = require(findEntry());
    ort.env.wasm.numThreads = threads;
  },

  async open({ file, weights, settings }) {
    const externalData = Object.entries(weights).map(([name, at]) => ({ path: name, data: fs.readFileSync(at) }));
    const options = { ...settings, externalData, executionProviders: ["wasm"], logSeverityLevel: 4 };
    sessions.set(++opened, await ort.InferenceSession.create(fs.readFileSync(file), options));
    return opened;
  },

  async run({ feeds }, session) {
    if (!session) throw new Error("the runtime was closed");
    const tensors = Object.fromEntries(Object.entries(feeds).map(([name, tensor]) => [name, decode(tensor)]));
    const started = performance.now();
    const outputs = await session.run(tensors);
    const seconds = (performance.now() - started) / 1000;
    return { seconds, outputs: session.outputNames.map((name) => encode(outputs[name])) };
  },

  // Returns whether other threads were at work: V8's compiler, or the runtime's own, spinning after a call.
  async wait_until_idle() {
    let waits = 0;
    for (; waits < MOST_IDLE_WAITS; waits++) {
      const before = process.cpuUsage();
      await sleep(IDLE_WAIT_MS);
      const { user, system } = process.cpuUsage(before);
      if ((user + system) / 1000 < IDLE_WAIT_MS / 10) break;
    }
    return waits > 0;
  },

  end_profiling(_, session) {
    const lines = [];
    print = (line) => lines.push(line);
    session.endProfiling();
    print = console.error;
    return lines.join("\n");
  },

  async release(request, session) {
    sessions.delete(request.session);
    await session?.release();
  },
};

async function serve() {
  process.on("SIGINT", () => {}); // Ctrl-C is the parent's to handle
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const request = JSON.parse(line);
    let reply;
    try {
      reply = { value: (await methods[request.method](request, sessions.get(request.session))) ?? null };
    } catch (error) {
      if (error instanceof WebAssembly.RuntimeError) throw error; // its memory can no longer be trusted
      reply = { error: String(error.message ?? error) };
    }
    process.stdout.write(`${JSON.stringify(reply)}\n`);
  }
  process.exit();
}

serve().catch((error) => {
  console.error(String(error));
  process.exit(1);
});
