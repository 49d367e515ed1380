// Run a compiled opforge bundle in a browser, a web worker or Node.js.
//
//   import { load } from "./opforge_bundle.mjs";
//
//   const bundle = await load(); // The folder of this file; or give another bundle's URL.
//   const [{ data, shape }] = bundle.run(new Float32Array(...));

// float16 and bfloat16 are passed as their bits.
const ARRAYS = {
  bool: Uint8Array, int8: Int8Array, int16: Int16Array, int32: Int32Array, int64: BigInt64Array,
  uint8: Uint8Array, uint16: Uint16Array, uint32: Uint32Array, uint64: BigUint64Array,
  bfloat16: Uint16Array, float16: Uint16Array, float32: Float32Array, float64: Float64Array,
};
const ERRORS = {
  1: "the data gives an index or a size that is out of range",
  2: "a buffer is missing",
  4: "a loop would make more passes than the max_dynamic_size that it was built with",
};

const count = (shape) => shape.reduce((product, size) => product * size, 1);
const kindOf = (array) => array?.[Symbol.toStringTag]?.replace("Clamped", "") ?? array?.constructor?.name;

async function read(url) {
  // Bundlers for browsers leave a computed import alone.
  if (url.protocol === "file:") return new Response(await (await import(["node", "fs/promises"].join(":"))).readFile(url));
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
  return instantiate(manifest, await (await read(new URL(manifest.library, base))).arrayBuffer());
}

/** The same, from the parsed manifest and the module's bytes. */
export async function instantiate(manifest, bytes) {
  return new Bundle(manifest, (await WebAssembly.instantiate(bytes)).instance.exports);
}

/** It has a memory of its own, which is freed with it. */
class Bundle {
  #exports; #context; #table; #addresses;

  constructor(manifest, exports) {
    this.manifest = manifest;
    this.#exports = exports;
    const ports = [...manifest.inputs, ...manifest.outputs];
    const allocate = (bytes) => exports.malloc(bytes || 1) >>> 0;
    this.#context = this.#call("create", 1);
    this.#addresses = ports.map((port) => allocate(count(port.shape) * ARRAYS[port.dtype].BYTES_PER_ELEMENT));
    this.#table = allocate(4 * ports.length);
    if ([this.#context, this.#table, ...this.#addresses].includes(0)) throw new RangeError("memory ran out");
    this.#view(Uint32Array, this.#table, ports.length).set(this.#addresses);
  }

  /** From a typed array for each input, to a new `{ data, shape }` for each output, in the manifest's order. */
  run(...arrays) {
    const { inputs, outputs } = this.manifest;
    if (arrays.length !== inputs.length) {
      throw new TypeError(`the inputs are [${inputs.map((port) => port.name).join(", ")}], but ${arrays.length} were given`);
    }
    inputs.forEach(({ name, dtype, shape }, index) => {
      const array = arrays[index], Kind = ARRAYS[dtype], size = count(shape);
      if (kindOf(array) !== Kind.name || array.length !== size) {
        throw new TypeError(`${name} must be ${Kind.name}(${size}), not ${kindOf(array)}(${array?.length})`);
      }
      this.#view(Kind, this.#addresses[index], size).set(array);
    });
    const status = this.#call("run", this.#context, this.#table, this.#table + 4 * inputs.length);
    if (status) throw new Error(`the run failed with code ${status}: ${ERRORS[status]}`);
    return outputs.map((port, index) => {
      const sizes = this.#view(BigInt64Array, this.#call("output_shape", this.#context, index), port.shape.length);
      const shape = Array.from(sizes, Number);
      return { data: this.#view(ARRAYS[port.dtype], this.#addresses[inputs.length + index], count(shape)).slice(), shape };
    });
  }

  /** For a model that draws random numbers. After the same seed, its runs draw the same ones. */
  setSeed(seed) {
    this.#call("set_seed", this.#context, BigInt(seed));
  }

  #call(entry, ...values) {
    return this.#exports[`${this.manifest.name}_${entry}`](...values) >>> 0;
  }

  #view(Kind, address, length) {
    return new Kind(this.#exports.memory.buffer, address, length);
  }
}
