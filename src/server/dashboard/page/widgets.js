// widgets.js: elements, figures and bars. Strings only ever become text nodes, so nobody's text can become markup.

export const byId = (id) => document.getElementById(id);

// element("p.note", "text", child); a child that is false, null or empty is left out.
export function element(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children.filter(Boolean));
  return node;
}

export const button = (text, onclick, name = "plain") => Object.assign(element(`button.quiet.${name}`, text), { type: "button", onclick });

// The clipboard's API is missing on a page that comes over plain HTTP from another machine.
async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  const source = document.body.appendChild(Object.assign(element("textarea.offscreen"), { value: text }));
  source.select();
  const isCopied = document.execCommand("copy");
  source.remove();
  if (!isCopied) throw new Error("the browser refused");
}

export function copyButton(getText) {
  return button("Copy", async ({ target }) => {
    target.textContent = await copy(getText()).then(() => "Copied", () => "Not allowed");
    setTimeout(() => (target.textContent = "Copy"), 1500);
  }, "copy");
}

// A paragraph of small text. Flags such as --keep are set as code, and never wrap.
export const note = (text) =>
  element("p.note", ...text.split(/(--[a-z][a-z0-9-]*)/).map((piece, i) => (i % 2 ? element("code.flag", piece) : piece)));

// Sets an element's text, and hides it if there is none.
export function setText(node, text) {
  node.textContent = text;
  node.hidden = !text;
}

const lastDrawnData = new WeakMap();

// Replaces the children with draw(data), but only if the data changed, since redrawing loses the user's text selection.
export function redraw(node, data, draw) {
  const key = JSON.stringify(data);
  if (lastDrawnData.get(node) !== key) node.replaceChildren(...draw(data).filter(Boolean));
  lastDrawnData.set(node, key);
}

export const count = (n) => Math.round(n).toLocaleString("en");
export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;
export const percent = (part, whole) => `${Math.round((100 * part) / whole)}%`;
export const rate = (n, ms) => ((n * 1000) / ms < 100 ? ((n * 1000) / ms).toFixed(1) : count((n * 1000) / ms));
export const duration = (ms) => (ms < 999.5 ? `${count(ms)} ms` : `${(ms / 1000).toFixed(ms < 99950 ? 1 : 0)} s`);
export const size = (bytes) => (bytes < 999.5 * 2 ** 20 ? `${count(bytes / 2 ** 20)} MiB` : `${(bytes / 2 ** 30).toFixed(1)} GiB`);

// `parts` maps a name, which is also its colour's class, to an amount.
export function bar(parts) {
  const whole = Object.values(parts).reduce((sum, amount) => sum + amount, 0);
  const node = element("div.bar");
  for (const [name, amount] of Object.entries(parts).filter(([, amount]) => amount > 0)) {
    const segment = node.appendChild(element(`span.${name}`));
    segment.style.width = `${(100 * amount) / whole}%`;
  }
  return node;
}

const PART_LABELS = {
  cached: "from the cache", kept: "read", dropped: "skipped", scoring: "choosing passages", prefill: "reading", reply: "writing",
  weights: "model", drafting: "speculation", scratch: "working space",
};

// A bar with a caption above and its figures below, so that no fact is in colour alone.
export function chart(caption, parts, format) {
  const shown = Object.entries(parts).filter(([, amount]) => amount >= 0.5);
  const keys = shown.map(([name, amount]) => element("span", element(`i.${name}`), `${PART_LABELS[name] ?? name} `, element("b", format(amount))));
  return element("figure", element("figcaption", caption), bar(Object.fromEntries(shown)), element("div.keys", ...keys));
}

// Two charts for a request: its cached, kept and dropped tokens, and its time by stage.
export function reportCharts(report) {
  const { prompt_tokens: sent, cached_tokens: cached, prefilled_tokens: kept, ttft_ms, score_ms, prefill_ms } = report;
  const tokens = { cached, kept, dropped: Math.max(sent - cached - kept, 0) };
  const waiting = Math.max(ttft_ms - score_ms - prefill_ms, 0);
  const times = { waiting, scoring: score_ms, prefill: prefill_ms, reply: report.decode_ms };
  const timing = report.reply_tokens ? `First token in ${duration(ttft_ms)}` : `Done in ${duration(ttft_ms)}`;
  const speed = report.reply_tokens > 1 && report.decode_ms >= 1 ? `, then ${rate(report.reply_tokens - 1, report.decode_ms)} tokens/s` : "";
  return element("div.charts", chart(`${plural(sent, "token")} sent`, tokens, count), chart(timing + speed, times, duration));
}

// One sentence on why the prompt was or was not compressed, and on the draft tokens that were accepted.
export function reportNote(report) {
  const drafts = Object.entries(report.speculation)
    .filter(([, { drafted }]) => drafted)
    .map(([method, { drafted, accepted }]) => `${method}: ${count(accepted)} of ${count(drafted)} drafted tokens accepted`);
  const signals = report.signals.length ? [`scored by ${report.signals.join(" + ")}`] : [];
  return sentence([report.reason, ...signals, ...drafts].filter(Boolean).join("; "));
}

export const sentence = (text) => text && text[0].toUpperCase() + text.slice(1).replace(/\.?$/, ".");

const STAGES = { waiting: "Waiting", scoring: "Choosing the passages to read", encoding: "Looking at an image", reading: "Reading", writing: "Writing" };

export function progress(stage, shareDone) {
  const done = { waiting: 0, writing: 1 }[stage] ?? shareDone;
  const colour = { scoring: "scoring", encoding: "prefill", reading: "prefill" }[stage] ?? "reply";
  const caption = STAGES[stage] + (done > 0 && done < 1 ? `: ${percent(done, 1)}` : "…");
  return element("figure.progress", element("figcaption", caption), bar({ [colour]: done, free: 1 - done }));
}
