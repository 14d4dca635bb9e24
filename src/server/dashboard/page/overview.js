// overview.js: the panels about the whole server: totals, models, memory, fast paths and speculation.
import { bar, byId, chart, count, element, note, percent, plural, rate, redraw, setText, size } from "./widgets.js";

function summary({ mode, names, shown, device, context, version }) {
  const what = { local: names.length > 1 ? `${shown} and ${plural(names.length - 1, "other model")}` : shown, upstream: `in front of ${names[0]}`, scorer: "scoring only" }[mode];
  const contextSize = mode !== "scorer" && `context of ${count(context)} tokens`;
  return [what, mode !== "upstream" && device, contextSize, `v${version}`].filter(Boolean).join("\u00a0\u00a0·  ");
}

function totals(t) {
  const tile = (name, value, unit) => element("div.card", element("dt", name), element("dd", element("b", value || "–"), unit));
  const { sent } = t.answered;
  const [cached, dropped] = [t.answered.cached, t.answered.dropped].map((n) => Math.floor((100 * n) / sent));
  return [
    tile("Requests", count(t.requests), `${count(t.compressed)} compressed`),
    tile("Prompt tokens saved", sent && `${cached + dropped}%`,
         sent ? `${cached}% from the cache, ${dropped}% skipped` : "by cache and compression"),
    tile("Reading speed (prefill)", t.prefill_ms >= 1 && rate(t.prefilled_tokens, t.prefill_ms), "tokens a second"),
    tile("Writing speed (decode)", t.decode_ms >= 1 && rate(t.reply_tokens, t.decode_ms), "tokens a second"),
  ];
}

function item(state, name, tag, detail, ...more) {
  const heading = element("div.heading", element("b", name), element(`span.tag.${state}`, tag));
  return element("li", heading, detail && note(detail), ...more);
}

const ROLES = { drafter: "scores passages", reranker: "ranks passages", "draft head": "guesses ahead" };

function models(list) {
  if (!list.length) return [element("li.note", "None: text is scored by its words alone.")];
  return list.map(({ role, name, detail, is_down }) => {
    const [, place, file] = (!name.includes("://") && name.match(/^(.+)\/([^/]+)\/?$/)) || [name, "", name];
    return item(is_down ? "failed" : "off", file, ROLES[role] ?? role, [place && `from ${place}`, detail].filter(Boolean).join(", "));
  });
}

function memory({ total, limit, resident, weights, cache, scoring, drafting, backend }) {
  const scratch = total - weights - cache - scoring - drafting;
  const parts = { weights, cache, scoring, drafting, scratch, free: Math.max(limit - total, 0) };
  const caption = `Up to ${size(total)}${limit ? ` of ${size(limit)}` : ""}${["cuda", "vulkan"].includes(backend) ? " on the GPU" : ""}`;
  return [total && chart(caption, parts, size), element("p.note", `riffle now uses ${size(resident)} of host memory.`)];
}

const paths = (list) => list.map(({ name, state, why }) => item(state, name, state, why));

function fallbacks(counts) {
  const reasons = Object.entries(counts).filter(([, n]) => n);
  const list = reasons.map(([reason, n]) => `${reason.replaceAll("_", " ")} (${count(n)})`).join(", ");
  return list && `Long prompts that were read whole: ${list}.`;
}

function acceptance(method, { drafted, accepted }) {
  if (!drafted) return item("on", method, "on", "nothing drafted yet");
  const detail = `${count(accepted)} of ${plural(drafted, "drafted token")} accepted`;
  return item("on", method, percent(accepted, drafted), detail, bar({ reply: accepted, free: drafted - accepted }));
}

// Speculation methods that are off for the same reason share a row.
function methods(statsByMethod) {
  const rows = [], unused = new Map();
  for (const [method, stats] of Object.entries(statsByMethod)) {
    if (stats.why_not === null) rows.push(acceptance(method, stats));
    else unused.set(stats.why_not, [...(unused.get(stats.why_not) ?? []), method]);
  }
  return [...rows, ...[...unused].map(([why, names]) => item("off", names.join(", "), "off", why))];
}

export function showOverview(state) {
  const line = summary(state);
  if (byId("summary").textContent !== line) setText(byId("summary"), line);
  byId("totals").hidden = state.mode === "scorer";
  byId("drafting").hidden = state.mode !== "local";
  redraw(byId("totals"), state.totals, totals);
  redraw(byId("models"), state.models, models);
  redraw(byId("memory"), { ...state.memory, backend: state.backend }, memory);
  redraw(byId("paths"), state.paths, paths);
  redraw(byId("methods"), state.speculation, methods);
  setText(byId("fallbacks"), fallbacks(state.fallbacks));
}
