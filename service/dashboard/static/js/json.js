// From typed text to JSON. What the user typed as a number is sent as typed: 1.0 stays a float, and an int64 exact.

import { badField } from "./api.js";

class Literal {
  constructor(text) {
    this.text = text;
  }
}

/** Keys that are undefined are left out. */
export function jsonOf(value) {
  if (value instanceof Literal) return value.text;
  if (Array.isArray(value)) return `[${value.map(jsonOf).join(", ")}]`;
  if (value === null || typeof value !== "object") return JSON.stringify(value);
  const pairs = Object.entries(value).filter(([, each]) => each !== undefined);
  return `{${pairs.map(([key, each]) => `${JSON.stringify(key)}: ${jsonOf(each)}`).join(", ")}}`;
}

/** The object, or undefined if it would be empty. */
export const unlessEmpty = (object) => (jsonOf(object) === "{}" ? undefined : object);

function literal(text, field, problem) {
  try {
    // The service takes these too.
    JSON.parse(text.replaceAll(/\bNaN\b|\bInfinity\b/g, "0"));
  } catch {
    throw badField(field, problem);
  }
  return new Literal(text);
}

const withWholePart = (text) => text.replaceAll(/(?<![\w."])\.(?=\d)/g, "0.");

// Of a dimension. Not one such as Nx3x224, which means several sizes.
const NAME = /^(?!.*(\dx|x\d))[\p{L}_][\p{L}\d_.]*$/iu;

function unquoted(text) {
  try {
    return text.startsWith('"') ? JSON.parse(text) : text;
  } catch {
    return text;
  }
}

const PYTHON_WORDS = new Map([["True", true], ["False", false], ["None", null]]);

const READERS = {
  text: (text) => text,
  // Blank means an attr's default, so the empty string is written in quotes.
  string: (text) => (text === "null" ? null : unquoted(text)),
  any(text, field) {
    if (PYTHON_WORDS.has(text)) return PYTHON_WORDS.get(text);
    if (/^(?!(true|false|null|NaN|Infinity)$)[A-Za-z_]\w*$/.test(text)) return text;
    return text.startsWith("(") ? READERS.list(text.replace(/,\s*\)$/, ")"), field) : READERS.json(text, field);
  },
  json: (text, field) => literal(text, field, 'is not JSON; write a value such as 2.5, true, [1, 2] or "text"'),
  // For keys that join others, and whose numbers are small.
  object(text, field) {
    const problem = 'is not a JSON object; write one such as {"size": [1080, 1920]}';
    if (!text.startsWith("{") || /NaN|Infinity/.test(text)) throw badField(field, problem);
    return JSON.parse(literal(text, field, problem).text);
  },
  number: (text, field) => literal(withWholePart(text), field, "is not a number; write one such as 2, 0.5 or 1e-5"),
  list(text, field) {
    if (text === "null") return null;
    const list = withWholePart(text.startsWith("[") ? text : `[${text.replace(/^\((.*)\)$/, "$1")}]`);
    return literal(list, field, 'is not a list; write one such as 1, 2, 3 or "a", "b"');
  },
  size(text, field) {
    // A leading zero is refused, since 1,024 may mean one size.
    if (/^(0|[1-9]\d*)$/.test(text)) return +text;
    if (text === "?") return null;
    if (NAME.test(text)) return text;
    throw badField(field, "is not a shape; write whole sizes or names with commas between them, such as batch, 1024");
  },
  shape(text, field) {
    const parts = text.replace(/^[[(](.*)[\])]$/, "$1").split(/(?<![,\s])\s+x\s+(?!,)|[\s,×]+/i);
    const sizes = parts.flatMap((part) => (/^[\d?]+(x[\d?]*)+$|^x[\d?]+$/i.test(part) ? part.split(/x/i) : part));
    return sizes.filter(Boolean).map((size) => READERS.size(size, field));
  },
};

/** Undefined for blank text. */
export const read = (kind, text, field) => (text.trim() ? READERS[kind](text.trim(), field) : undefined);

/** Names with commas between them. One that has a comma or a quote of its own is written as in JSON. */
export const namesIn = (text) =>
  (text.match(/\s*"(?:[^"\\\0-\x1f]|\\["\\/bfnrt]|\\u[\da-f]{4})*"\s*(?=,|$)|[^,]+/g) ?? [])
    .map((each) => each.trim())
    .map(unquoted)
    .filter(Boolean);

export const textOfNames = (names) => names.map((name) => (/[,"]|^\s|\s$/.test(name) ? JSON.stringify(name) : name)).join(", ");

/** Those of a shape's dimensions, or none while it cannot be read. */
export function namesInShape(text) {
  try {
    return (read("shape", text, "") ?? []).filter((size) => typeof size === "string");
  } catch {
    return [];
  }
}

export const shapeText = (shape) => (shape ? shape.map((size) => size ?? "?").join("×") || "scalar" : "");
