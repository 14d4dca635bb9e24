// main.js: switches views, and polls the server's state and shows it, or else shows the error or the form for the API key.
import { updateChat } from "./chat.js";
import { showOverview } from "./overview.js";
import { showRequests } from "./requests.js";
import { call, hasKey, setKey } from "./server.js";
import { CHAT, save } from "./storage.js";
import { byId, setText, sentence } from "./widgets.js";

const POLL_MS = 1000;
const TIMEOUT_MS = 10000;

const main = document.querySelector("main");

function showStatus(text, kind) {
  if (byId("status").textContent !== text) setText(byId("status"), text);
  byId("status").className = kind;
}

function showState(state) {
  const { running, waiting } = state.totals;
  const work = [running && `${running} running`, waiting && `${waiting} waiting`].filter(Boolean).join(", ");
  showStatus(work || "Ready", "on");
  setText(byId("trouble"), "");
  main.hidden = false;
  main.classList.remove("stale");
  byId("key-form").hidden = true;
  byId("lock").hidden = !hasKey();
  showOverview(state);
  showRequests(state);
  updateChat(state);
}

function askForKey() {
  showStatus("Locked", "off");
  setText(byId("trouble"), "");
  main.hidden = byId("lock").hidden = true;
  byId("summary").textContent = "";
  byId("key-problem").hidden = !hasKey();
  byId("key-form").hidden = false;
  byId("key").select();
  setKey("");
}

function showError(error) {
  showStatus(error.status === 503 ? "Not ready" : "No connection", error.status === 503 ? "idle" : "failed");
  setText(byId("trouble"), `${sentence(error.message)} This page keeps trying.`);
  main.classList.add("stale");
}

// Returns when the server asks for an API key. A hidden tab does not poll.
async function poll() {
  for (let isFirst = true; ; isFirst = false) {
    try {
      if (isFirst || !document.hidden)
        showState(await (await call("dashboard/state", { signal: AbortSignal.timeout(TIMEOUT_MS) })).json());
    } catch (error) {
      if (error.status === 401) return;
      showError(error);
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

// Reloading clears everything that the key gave access to.
byId("lock").onclick = () => {
  setKey("");
  save(CHAT, []);
  location.reload();
};

function showView() {
  const chosen = location.hash === "#server" ? "server" : "chat";
  for (const name of ["chat", "server"]) {
    byId(name).hidden = name !== chosen;
    document.querySelector(`nav [href="#${name}"]`).ariaCurrent = name === chosen ? "page" : null;
  }
}

addEventListener("hashchange", showView);
showView();

for (;;) {
  await poll();
  askForKey();
  setKey(await keyEntered());
}
