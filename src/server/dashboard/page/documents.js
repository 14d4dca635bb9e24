// documents.js: the text of a file, or an image. The server decodes it, so the page reads what the commands read.

import { call } from "./server.js";

const MAX_FILE_BYTES = 23 * 2 ** 20; // in base64, just under the limit on a request's body

function readAsDataUrl(file) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`“${file.name}” cannot be read; drop files, not folders`));
    reader.readAsDataURL(file);
  });
}

// Returns {text, warning}, where the warning says what may be missing from a PDF's text. An image has `image` as well.
export async function readFile(file) {
  if (file.size > MAX_FILE_BYTES) throw new Error(`“${file.name}” is over 23 MiB; choose a part of it`);
  if (!file.size) throw new Error(`“${file.name}” is empty`);
  const named = (message) => message.replace("`file`", () => `“${file.name}”`);
  const data = await readAsDataUrl(file);
  const response = await call("dashboard/file-text", { body: { file: data } }).catch((error) => {
    throw new Error(named(error.message));
  });
  const { text, warning, type, width, height } = await response.json();
  if (type) return { text: "", image: { url: `data:${type}${data.slice(data.indexOf(";base64,"))}`, width, height } };
  return { text: text.trimEnd(), warning: named(warning) };
}
