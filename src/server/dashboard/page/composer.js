// composer.js: the message that is being written, with its attachments. A message is {text, files: [{name, text, image}]}.
import { readFile } from "./documents.js";
import { button, byId, element, plural, sentence, setText } from "./widgets.js";

const LONG_PASTE_CHARACTERS = 4000; // a longer paste becomes an attachment
const PREVIEW_HEIGHT = 96; // in pixels

const input = byId("message");
let files = []; // one that is still being read has no `text`

export const showProblem = (text) => setText(byId("chat-problem"), sentence(text));

// The page may load no image from a URL, not even a data URL, so the preview is drawn. Each image is decoded once.
const bitmaps = new WeakMap();

function preview(image) {
  if (!bitmaps.has(image)) {
    const bytes = Uint8Array.from(atob(image.url.split(",")[1]), (character) => character.charCodeAt(0));
    bitmaps.set(image, createImageBitmap(new Blob([bytes]), { resizeHeight: PREVIEW_HEIGHT, resizeQuality: "high" }));
  }
  const canvas = element("canvas");
  const paint = (bitmap) => Object.assign(canvas, { width: bitmap.width, height: bitmap.height }).getContext("2d").drawImage(bitmap, 0, 0);
  bitmaps.get(image).then(paint, () => canvas.remove());
  return canvas;
}

export function fileChip({ name, text, warning, image }, ...controls) {
  if (image) return element("li.chip.image", preview(image), element("b", name), element("span.note", `${image.width} × ${image.height}`), ...controls);
  const length = element("span.note", text === undefined ? "reading…" : plural(text.length, "character"));
  return element("li.chip", element("b", name), length, ...controls, warning && element("span.warning", sentence(warning)));
}

function remove(file) {
  files = files.filter((other) => other !== file);
  draw();
}

function draw() {
  const remover = (file) => Object.assign(button("×", () => remove(file)), { ariaLabel: `Remove ${file.name}` });
  byId("attachments").replaceChildren(...files.map((file) => fileChip(file, remover(file))));
  byId("send").disabled = files.some((file) => file.text === undefined) || !(files.length || input.value.trim());
  input.style.height = "auto";
  if (input.value) input.style.height = `${input.scrollHeight}px`;
}

async function attach(chosen) {
  const problems = [], added = chosen.map(({ name }) => ({ name }));
  files.push(...added);
  showProblem("");
  draw();
  input.focus();
  for (const [i, file] of added.entries()) {
    try {
      Object.assign(file, await readFile(chosen[i]));
      draw();
    } catch (error) {
      problems.push(error.message);
      showProblem(problems.join(".\n"));
      remove(file);
    }
  }
}

// Empties the composer. Returns null, and leaves it alone, if there is nothing to send yet.
export function takeMessage() {
  if (byId("send").disabled) return null;
  const message = { text: input.value.trim(), files };
  input.value = "";
  files = [];
  draw();
  return message;
}

// Puts a message back, before anything that has been written since.
export function restoreMessage(message) {
  input.value = [message.text, input.value].filter(Boolean).join("\n\n");
  files = [...message.files, ...files];
  draw();
  input.focus();
}

input.oninput = draw;
input.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return; // 229: Safari's IME
  event.preventDefault();
  byId("composer").requestSubmit();
};
input.onpaste = (event) => {
  const text = event.clipboardData.getData("text/plain"), pasted = [...event.clipboardData.files];
  if (text.length > LONG_PASTE_CHARACTERS) attach([new File([text], "Pasted text")]);
  else if (!text && pasted.length) attach(pasted);
  else return;
  event.preventDefault();
};
byId("attach").onclick = () => byId("file").click();
byId("file").onchange = ({ target }) => {
  attach([...target.files]);
  target.value = "";
};

// A file may be dropped anywhere. If a drop missed a smaller target, the browser would navigate to the file.
for (const type of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault();
    byId("composer").classList.toggle("dropping", type === "dragover");
    if (type !== "drop") return;
    location.hash = "chat";
    attach([...event.dataTransfer.files]);
  });
}
draw();
