// chat.js: the conversation. A turn is {message, replies}; a second reply is from the whole text, for comparison.
import { fileChip, restoreMessage, showProblem, takeMessage } from "./composer.js";
import { newReply, replyView, streamReply } from "./reply.js";
import { call } from "./server.js";
import { chosenSettings, chosenShare, loadModels } from "./settings.js";
import { CHAT, load, save } from "./storage.js";
import { button, byId, copyButton, element, sentence } from "./widgets.js";

const thread = byId("thread"), scroller = byId("scroller");
let turns = load(CHAT) ?? [];
let running = null; // an AbortController
let onlyScores = false; // the server has no model, so a turn only shows what would be kept
let modelsKey = null;

export function updateChat({ mode, names, started_s }) {
  onlyScores = mode === "scorer";
  byId("chat").classList.toggle("scorer", onlyScores);
  const key = JSON.stringify([names, started_s]);
  if (modelsKey === null) scroller.scrollTop = scroller.scrollHeight;
  if (key !== modelsKey) loadModels();
  modelsKey = key;
}

// Images may not fit in the browser's storage. The chat then outlives a reload without them.
function saveChat() {
  const forget = (file) => (file.image ? { name: file.name, text: "[This image is no longer here.]" } : file);
  if (!save(CHAT, turns))
    save(CHAT, turns.map((turn) => ({ ...turn, message: { ...turn.message, files: turn.message.files.map(forget) } })));
}

// Requests

const documentOf = ({ files }) => files.filter((file) => !file.image).map(({ name, text }) => `==> ${name} <==\n${text}`).join("\n\n");

// The history up to the question of the turn at `index`.
function messagesFor(index) {
  const messages = turns.slice(0, index + 1).flatMap(({ message, replies }) => [
    { role: "user", content: [documentOf(message), message.text].filter(Boolean).join("\n\n") },
    { role: "assistant", content: replies.at(-1).text, reasoning_content: replies.at(-1).reasoning || undefined },
  ]);
  return messages.slice(0, -1);
}

// The same with the images, each before the text of its message.
function withImages({ role, content, ...rest }, i) {
  const images = role === "user" ? turns[i / 2].message.files.filter((file) => file.image) : [];
  const parts = images.map(({ image }) => ({ type: "image_url", image_url: { url: image.url } }));
  return { role, content: parts.length ? [...parts, { type: "text", text: content }] : content, ...rest };
}

async function fillReply(reply, overrides, signal, onChange) {
  const { message } = turns.at(-1);
  if (onlyScores) {
    if (!documentOf(message)) throw new Error("attach a document; this server has no model to chat with");
    const body = { document: documentOf(message), question: message.text, keep: chosenShare() };
    const { spans } = await (await call("v1/compress", { body, signal })).json();
    Object.assign(reply, { spans, onlyScores });
    return;
  }
  const body = { ...chosenSettings(), ...overrides, messages: messagesFor(turns.length - 1).map(withImages) };
  if (documentOf(message) && message.text) body.riffle.query = message.text;
  await streamReply(reply, body, signal, onChange);
}

// Drawing

// Times are compared only if neither prompt came largely from the cache.
function compare(compressed, whole) {
  if ([compressed, whole].some((report) => report.cached_tokens > report.prefilled_tokens / 4))
    return "Part of a prompt came from the cache, so these times do not show what compression saves.";
  const speedup = whole.ttft_ms / compressed.ttft_ms;
  return `From excerpts, the reply began ${Math.max(speedup, 1 / speedup).toFixed(1)} times ${speedup >= 1 ? "sooner" : "later"}.`;
}

// The style sheet shows all but Copy on the last turn only.
function actions({ replies }) {
  const last = replies.at(-1);
  const askWhole = () => answer([replies[0]], { riffle: { compress: "off" } });
  return element("div.actions",
    last.text && copyButton(() => last.text),
    button("Retry", () => answer([]), "retry"),
    button("Edit", editLastTurn, "edit"),
    replies[0].report?.path === "compressed" && !replies[1]?.report && button("Answer from the whole text", askWhole, "whole"));
}

// Draws or redraws a turn, and returns the function that updates its last reply.
function drawTurn(index) {
  const { message, replies } = turns[index];
  const sent = replies[0].onlyScores || onlyScores ? [{ role: "user", content: documentOf(message) }] : messagesFor(index);
  const titles = replies.length > 1 ? ["From excerpts", "From the whole text"] : [];
  const opensKept = documentOf(message) !== "" && replies.length === 1;
  const views = replies.map((reply, i) => replyView(reply, sent, { title: titles[i], opensKept }));
  const node = element("li.turn",
    element("ul.chips", ...message.files.map((file) => fileChip(file))),
    message.text && element("p.question", message.text),
    element("div.replies", ...views.map((view) => view.node)));
  if (thread.children[index]) thread.children[index].replaceWith(node);
  else thread.append(node);
  const update = () => {
    views.at(-1).update();
    if (replies.at(-1).stage || node.querySelector(".actions")) return;
    if (replies[1]?.report) node.append(element("p.comparison", compare(replies[0].report, replies[1].report)));
    node.append(actions({ replies }));
  };
  update();
  return update;
}

// Keeps the end of the chat in view through a change, unless the user has scrolled up.
function follow(change) {
  const wasAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 40;
  change();
  if (wasAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

// Actions

function editLastTurn() {
  thread.lastChild.remove();
  restoreMessage(turns.pop().message);
  saveChat();
}

function setRunning(controller) {
  running = controller;
  byId("chat").classList.toggle("running", Boolean(running));
  thread.ariaBusy = Boolean(running);
}

// Gives the last turn a new reply, after those in `kept`. If none comes, the turn goes back to how it was.
async function answer(kept, overrides = {}) {
  const turn = turns.at(-1), before = turn.replies, reply = newReply();
  turn.replies = [...kept, reply];
  setRunning(new AbortController());
  showProblem("");
  const update = drawTurn(turns.length - 1);
  scroller.scrollTop = scroller.scrollHeight;

  let frame = 0, problem = null;
  const drawSoon = () => {
    cancelAnimationFrame(frame);
    frame = requestAnimationFrame(() => follow(update));
  };
  await fillReply(reply, overrides, running.signal, drawSoon).catch((error) => (problem = error));
  cancelAnimationFrame(frame);
  reply.stage = null;
  if (turns.at(-1) !== turn) return; // a new chat has begun
  setRunning(null);

  const wasStopped = problem?.name === "AbortError";
  if (problem && !reply.text && !reply.reasoning) {
    turn.replies = before;
    if (before.length) drawTurn(turns.length - 1);
    else editLastTurn();
    if (!wasStopped) showProblem(problem.message);
    return;
  }
  if (problem) reply.ending = wasStopped ? "Stopped." : sentence(problem.message);
  follow(update);
  saveChat();
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const message = !running && takeMessage();
  if (!message) return;
  turns.push({ message, replies: [] });
  answer([]);
};
byId("stop").onclick = () => running?.abort();
byId("new-chat").onclick = () => {
  running?.abort();
  setRunning(null);
  turns = [];
  saveChat();
  thread.replaceChildren();
  showProblem("");
  byId("message").focus();
};

turns.forEach((_, index) => drawTurn(index));
