// The files of a zip. A pipeline's files are sent one by one, under the names that its config wants.

import { badField } from "./api.js";

const [END_MARK, END_BYTES, MAX_COMMENT_BYTES, ENTRY_BYTES, HEADER_BYTES] = [0x06054b50, 22, 0xffff, 46, 30];
const [STORED, DEFLATED] = [0, 8];

/** Reads little-endian numbers of 2 or 4 bytes. */
async function bytesOf(blob) {
  const view = new DataView(await blob.arrayBuffer());
  return { view, short: (at) => view.getUint16(at, true), long: (at) => view.getUint32(at, true) };
}

async function* entriesOf(zip) {
  const tail = await bytesOf(zip.slice(-END_BYTES - MAX_COMMENT_BYTES));
  let end = tail.view.byteLength - END_BYTES;
  while (tail.long(end) !== END_MARK) end -= 1;
  const { view, short, long } = await bytesOf(zip.slice(tail.long(end + 16)));
  for (let at = 0, left = tail.short(end + 10); left > 0; left -= 1) {
    const name = new TextDecoder().decode(new Uint8Array(view.buffer, at + ENTRY_BYTES, short(at + 28)));
    yield { name, isEncrypted: short(at + 8) & 1, method: short(at + 10), packed: long(at + 20), size: long(at + 24), start: long(at + 42) };
    at += ENTRY_BYTES + short(at + 28) + short(at + 30) + short(at + 32);
  }
}

async function contentOf(zip, { isEncrypted, method, packed, size, start }) {
  if (isEncrypted || ![STORED, DEFLATED].includes(method)) throw new RangeError("an unknown method");
  const { short } = await bytesOf(zip.slice(start, start + HEADER_BYTES));
  const first = start + HEADER_BYTES + short(26) + short(28);
  const data = zip.slice(first, first + packed);
  const content = method === STORED ? data : await new Response(data.stream().pipeThrough(new DecompressionStream("deflate-raw"))).blob();
  if (content.size !== size) throw new RangeError("a wrong size");
  return content;
}

/** Pairs of a path and a Blob. Files at the zip's root get its name as their folder. */
export async function unzipped(name, zip) {
  const found = [];
  try {
    for await (const entry of entriesOf(zip)) {
      if (!entry.name.endsWith("/")) found.push([entry.name.replaceAll("\\", "/"), await contentOf(zip, entry)]);
    }
  } catch {
    throw badField("files", `"${name}" is damaged, encrypted or over 4 GiB; unpack it, and choose its folder`);
  }
  const folder = found.every(([path]) => path.includes("/")) ? name.replace(/[^/]*$/, "") : `${name.replace(/\.zip$/i, "")}/`;
  return found.map(([path, content]) => [folder + path, content]);
}
