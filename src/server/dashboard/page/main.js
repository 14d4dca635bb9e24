// main.js: asks for the server's state over and over, and shows that, or else what stands in the way.
import { showOverview } from "./overview.js";
import { suitPlayground } from "./playground.js";
import { showRequests } from "./requests.js";
import { call, hasKey, setKey } from "./server.js";
import { byId, say, sentence } from "./widgets.js";

const POLL_MS = 1000;
const PATIENCE_MS = 10000;

const main = document.querySelector("main");

function showStatus(text, kind) {
  if (byId("status").textContent !== text) say(byId("status"), text);
  byId("status").className = kind;
}

function showState(state) {
  const { running, waiting } = state.totals;
  const work = [running && `${running} running`, waiting && `${waiting} waiting`].filter(Boolean).join(", ");
  showStatus(work || "Ready", "on");
  say(byId("trouble"), "");
  main.hidden = false;
  main.classList.remove("stale");
  byId("key-form").hidden = true;
  byId("lock").hidden = !hasKey();
  showOverview(state);
  showRequests(state);
  suitPlayground(state);
}

function askForKey() {
  showStatus("Locked", "off");
  say(byId("trouble"), "");
  main.hidden = byId("lock").hidden = true;
  byId("summary").textContent = "";
  byId("key-problem").hidden = !hasKey();
  byId("key-form").hidden = false;
  byId("key").select();
  setKey("");
}

function showTrouble(error) {
  showStatus(error.status === 503 ? "Not ready" : "No connection", error.status === 503 ? "idle" : "failed");
  say(byId("trouble"), `${sentence(error.message)} This page keeps trying.`);
  main.classList.add("stale");
}

// Until a key is needed. A hidden tab asks nothing.
async function watch() {
  for (let isFirst = true; ; isFirst = false) {
    try {
      if (isFirst || !document.hidden)
        showState(await (await call("dashboard/state", { signal: AbortSignal.timeout(PATIENCE_MS) })).json());
    } catch (error) {
      if (error.status === 401) return;
      showTrouble(error);
    }
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}

function keyEntered() {
  return new Promise((resolve) => {
    byId("key-form").onsubmit = (event) => {
      event.preventDefault();
      resolve(byId("key").value.trim());
      byId("key").value = "";
    };
  });
}

// A reload leaves nothing of what was shown.
byId("lock").onclick = () => {
  setKey("");
  location.reload();
};

for (;;) {
  await watch();
  askForKey();
  setKey(await keyEntered());
}
