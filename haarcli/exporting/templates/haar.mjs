// Runs the detector in haar.wasm, which must be beside this file. It works in browsers and in Node.js.

const PAGE_BYTES = 65536;
const DETECTION_BYTES = 28;
const ERRORS = {
  [-2]: "the model accepts more windows in this image than the workspace holds",
  [-3]: "the scale factor is too close to 1 for an image of this size",
};

async function readModule(url) {
  if (url.protocol === "file:") return process.getBuiltinModule("node:fs").readFileSync(url);
  const response = await fetch(url);
  if (!response.ok) throw new Error(`${url}: HTTP status ${response.status}`);
  return response.arrayBuffer();
}

function convertToBgr(rgba, bgr) {
  for (let source = 0, target = 0, end = bgr.length; target < end; source += 4, target += 3) {
    bgr[target] = rgba[source + 2];
    bgr[target + 1] = rgba[source + 1];
    bgr[target + 2] = rgba[source];
  }
}

/** Returns an object with the class names in `labels`, and `detect`. */
export async function loadDetector() {
  const { instance } = await WebAssembly.instantiate(await readModule(new URL("haar.wasm", import.meta.url)));
  const { memory, haar_detect, haar_get_label, haar_get_workspace_size } = instance.exports;
  const heapStart = memory.buffer.byteLength;
  const labels = [];
  for (let address; (address = haar_get_label(labels.length)); ) {
    const bytes = new Uint8Array(memory.buffer, address);
    labels.push(new TextDecoder("utf-8", { ignoreBOM: true }).decode(bytes.subarray(0, bytes.indexOf(0))));
  }

  /** Takes RGBA pixels, as in `ImageData`. Returns {x, y, w, h, angle, score, label} for each object, best first. */
  function detect({ data, width, height }) {
    const workspaceSize = haar_get_workspace_size(width, height);
    if (!workspaceSize || data.length !== 4 * width * height) {
      throw new RangeError(`expected RGBA pixels of a supported size, not ${data.length} values for ${width}x${height}`);
    }
    const workspace = heapStart + data.length;
    const results = workspace + workspaceSize;
    for (let capacity = 4096; ; capacity *= 16) {
      const missingBytes = results + capacity * DETECTION_BYTES - memory.buffer.byteLength;
      if (missingBytes > 0) memory.grow(Math.ceil(missingBytes / PAGE_BYTES));
      const bgr = new Uint8Array(memory.buffer, heapStart, 3 * width * height);
      convertToBgr(data, bgr);
      const count = haar_detect(heapStart, width, height, 3 * width, 3, workspace, results, capacity);
      if (count < 0) throw new Error(ERRORS[count]);
      if (count < capacity) return Array.from({ length: count }, (_, index) => readDetection(results, index));
    }
  }

  function readDetection(results, index) {
    const address = results + index * DETECTION_BYTES;
    const [x, y, w, h, , , label] = new Int32Array(memory.buffer, address, 7);
    const [angle, score] = new Float32Array(memory.buffer, address + 16, 2);
    return { x, y, w, h, angle, score, label: labels[label] };
  }

  return { labels, detect };
}
