// Run a compiled opforge bundle in a browser, a web worker or Node.js.
//
//   import { load } from "./opforge_bundle.mjs";
//
//   const bundle = await load(); // The folder of this file; or give another bundle's URL.
//   const [{ data, shape }] = bundle.run(new Float32Array(...));
//
// An input with dynamic dimensions is given as `{ data, shape }`.

// float16 and bfloat16 are passed as their bits.
const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  bfloat16: Uint16Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
};
const ERRORS = {
  1: "the data gives an index or a size that is out of range",
  2: "a buffer is missing",
  4: "a size or a count of passes is past the max_dynamic_size that it was built with",
  5: "the model cannot run with these sizes, or they do not follow on from its state",
  9: "the state is full; call reset(), or build it with a larger max",
};

const PAGE_BYTES = 65536, WEIGHTS_MISMATCH = 7;

const count = (shape) => shape.reduce((product, size) => product * size, 1);
const kindOf = (array) => array?.[Symbol.toStringTag]?.replace("Clamped", "") ?? array?.constructor?.name;

/** A port's shape, with the name of each dynamic dimension in place of its largest size. */
const namedShape = ({ shape, axes }) => shape.map((size, axis) => axes?.[axis] ?? size);

/** An input as `{ data, shape }`, once it fits its port. */
function tensorOf(given, port) {
  const { name, dtype } = port, wanted = namedShape(port), Kind = ARRAYS[dtype];
  const { data, shape } = given?.shape ? given : { data: given, shape: wanted };
  const fits = (size, axis) => Number.isInteger(size) && (size === wanted[axis] || typeof wanted[axis] === "string");
  if (shape.length !== wanted.length || !shape.every(fits)) {
    throw new TypeError(`${name} must be { data, shape: [${wanted.join(", ")}] }, not ${given?.shape ? `of the shape [${shape.join(", ")}]` : kindOf(given)}`);
  }
  if (kindOf(data) !== Kind.name || data.length !== count(shape)) {
    throw new TypeError(`${name} must be ${Kind.name}(${count(shape)}), not ${kindOf(data)}(${data?.length})`);
  }
  return { data, shape };
}

/** The size of a dimension, from the inputs that have it. */
function sizeOf({ name, min, max, step }, ports, tensors) {
  const uses = ports.flatMap((port, index) => tensors[index].shape.filter((_, axis) => port.axes[axis] === name).map((size) => [size, port.name]));
  const [[size, first]] = uses, other = uses.find(([each]) => each !== size);
  if (other) throw new RangeError(`${name} is ${size} in ${first}, and ${other[0]} in ${other[1]}; make them equal`);
  if (size < min || size > max || size % step) {
    throw new RangeError(`${name} is ${size} in ${first}; it must be from ${min} to ${max}${step > 1 ? `, in multiples of ${step}` : ""}`);
  }
  return size;
}

async function read(url) {
  // Bundlers for browsers leave a computed import alone.
  const fromNode = (name) => import(["node", name].join(":"));
  if (url.protocol === "file:") {
    const file = await (await fromNode("fs/promises")).open(url);
    return new Response((await fromNode("stream")).Readable.toWeb(file.createReadStream({ highWaterMark: 2 ** 20 })));
  }
  // Asks the server whether a cached copy is current, as a rebuilt bundle has the same URLs.
  const response = await fetch(url, { cache: "no-cache" });
  if (!response.ok) throw new Error(`${url} answered ${response.status}`);
  return response;
}

/** The bundle in a folder, whose URL may be relative to the page. */
export async function load(folder = new URL(".", import.meta.url)) {
  const base = new URL(String(folder).replace(/\/?$/, "/"), globalThis.location?.href ?? import.meta.url);
  const manifest = await (await read(new URL("manifest.json", base))).json();
  if (manifest.target !== "wasm32") throw new Error(`${base} holds a bundle for ${manifest.target}, not for wasm32`);
  const bytes = await (await read(new URL(manifest.library, base))).arrayBuffer();
  return instantiate(manifest, bytes, manifest.weights && (await read(new URL(manifest.weights, base))));
}

/** The same, from the parsed manifest and the module's bytes. A weights file is given as a Response, a Blob or its bytes. */
export async function instantiate(manifest, bytes, weights) {
  const { exports } = (await WebAssembly.instantiate(bytes)).instance;
  return new Bundle(manifest, exports, manifest.weights ? await placed(weights, manifest, exports.memory) : 0);
}

const notOurs = ({ weights }) => new Error(`${weights} is cut short, or is another build's; use the one that came with the module`);

/** The address of the weights, which stream into pages of their own. malloc would round them up to a power of two. */
async function placed(weights, manifest, memory) {
  if (!weights) throw new TypeError(`this bundle keeps its weights in ${manifest.weights}; give that file too`);
  const size = manifest.weights_bytes, start = memory.grow(Math.ceil(size / PAGE_BYTES)) * PAGE_BYTES;
  const reader = (weights.body ?? new Response(weights).body).getReader(), room = new Uint8Array(memory.buffer, start, size);
  let filled = 0;
  for (let chunk; (chunk = (await reader.read()).value); filled += chunk.length) {
    if (filled + chunk.length > size) {
      await reader.cancel();
      throw notOurs(manifest);
    }
    room.set(chunk, filled);
  }
  if (filled < size) throw notOurs(manifest);
  return start;
}

/** It has a memory of its own, which is freed with it. */
class Bundle {
  #exports; #context; #table; #addresses; #dims;

  constructor(manifest, exports, weights) {
    this.manifest = manifest;
    this.#exports = exports;
    const ports = [...manifest.inputs, ...manifest.outputs];
    const allocate = (bytes) => exports.malloc(bytes || 1) >>> 0;
    const error = allocate(4);
    this.#context = weights ? this.#call("create_from_memory", 1, weights, manifest.weights_bytes, error) : this.#call("create", 1);
    if (weights && this.#view(Int32Array, error, 1)[0] === WEIGHTS_MISMATCH) throw notOurs(manifest);
    this.#addresses = ports.map((port) => allocate(count(port.shape) * ARRAYS[port.dtype].BYTES_PER_ELEMENT));
    this.#table = allocate(4 * ports.length);
    this.#dims = allocate(8 * (manifest.dims?.length ?? 0));
    if ([this.#context, this.#table, this.#dims, ...this.#addresses].includes(0)) throw new RangeError("memory ran out");
    this.#view(Uint32Array, this.#table, ports.length).set(this.#addresses);
  }

  /** From a typed array or a `{ data, shape }` for each input, to a new `{ data, shape }` for each output, in the manifest's order. */
  run(...arrays) {
    const { inputs, outputs } = this.manifest;
    if (arrays.length !== inputs.length) {
      throw new TypeError(`the inputs are [${inputs.map((port) => port.name).join(", ")}], but ${arrays.length} were given`);
    }
    const tensors = inputs.map((port, index) => tensorOf(arrays[index], port));
    if (this.manifest.dims) this.#setDims(tensors);
    tensors.forEach(({ data }, index) => this.#view(ARRAYS[inputs[index].dtype], this.#addresses[index], data.length).set(data));
    const status = this.#call("run", this.#context, this.#table, this.#table + 4 * inputs.length);
    if (status) throw new Error(`the run failed with code ${status}: ${ERRORS[status]}`);
    return outputs.map((port, index) => {
      const sizes = this.#view(BigInt64Array, this.#call("output_shape", this.#context, index), port.shape.length);
      const shape = Array.from(sizes, Number);
      return { data: this.#view(ARRAYS[port.dtype], this.#addresses[inputs.length + index], count(shape)).slice(), shape };
    });
  }

  /** For a model with state. The next run starts it again. */
  reset() {
    this.#call("reset", this.#context);
  }

  /** For a model that draws random numbers. After the same seed, its runs draw the same ones. */
  setSeed(seed) {
    this.#call("set_seed", this.#context, BigInt(seed));
  }

  #setDims(tensors) {
    const { dims, inputs } = this.manifest;
    const sizes = dims.map((each) => sizeOf(each, inputs, tensors));
    this.#view(BigInt64Array, this.#dims, sizes.length).set(sizes.map(BigInt));
    if (this.#call("set_dims", this.#context, this.#dims)) {
      throw new RangeError(`the model cannot run with ${dims.map(({ name }, index) => `${name} = ${sizes[index]}`).join(", ")}`);
    }
  }

  #call(entry, ...values) {
    return this.#exports[`${this.manifest.name}_${entry}`](...values) >>> 0;
  }

  #view(Kind, address, length) {
    return new Kind(this.#exports.memory.buffer, address, length);
  }
}
