// The header, the models and the settings. It asks for the status every second.

import { ask } from "./api.js";
import { complain, restore } from "./chat.js";
import { showCluster, size } from "./cluster.js";
import { $, button, element } from "./dom.js";

let listed = ""; // what the models' rows show, so that one is not replaced under a click

// For a picker that has its options only later, too.
function remember(id) {
  const value = localStorage.getItem(id);
  if (value !== null && ($(id).options ? [...$(id).options].some((option) => option.value === value) : true))
    $(id).value = value;
  $(id).onchange = () => {
    localStorage.setItem(id, $(id).value);
    refresh();
  };
}

function modelRow({ model, state, task, weights_bytes }) {
  const action = state === "loaded" ? "unload" : "load";
  const toggle = button(action, state === "loaded" ? "Unload" : "Load", () => {
    $("trouble").textContent = "";
    toggle.disabled = true;
    ask(`models/${action}`, { model })
      .catch(complain)
      .then(() => {
        listed = "";
        return refresh();
      });
  });
  toggle.disabled = state.endsWith("ing");
  const about = [state, size(weights_bytes), { embed: "embeddings", rerank: "reranker" }[task]].filter(Boolean).join(", ");
  return element("li", "", element("div", "", model, element("small", state, about)), toggle);
}

function showModels(status) {
  const models = status.models ?? [status];
  const now = JSON.stringify(models.map(({ model, state }) => [model, state]));
  if (now !== listed) {
    listed = now;
    const chatting = models.filter(({ task }) => task === "generate");
    const label = ({ model, random_weights }) => model + (random_weights ? " (random weights)" : "");
    $("model").replaceChildren(...(chatting.length ? chatting : models).map((one) => new Option(label(one), one.model)));
    remember("model");
    $("catalog").hidden = !status.models;
    $("models").replaceChildren(...(status.models ?? []).map(modelRow));
  }
  const chosen = models.find(({ model }) => model === $("model").value);
  $("attach").hidden = !chosen.max_image_tokens;
  showCluster(chosen);
}

async function refresh() {
  let health = { status: "unreachable", reason: "The server does not answer" };
  try {
    health = await (await fetch("health")).json();
    if (health.status !== "loading") showModels(await (await ask("status")).json());
  } catch {
    // The health says enough, and `ask` has asked for the key if that was the trouble.
  }
  const missing = health.missing?.map(({ host }) => `${host} is missing`).join(", ");
  $("health").className = missing ? "degraded" : health.status;
  $("health").title = $("health").textContent = health.reason ?? missing ?? "All ranks answer";
}

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  refresh();
};

// A narrow window shows one of the three columns.
for (const tab of $("tabs").children) tab.onclick = () => (document.body.dataset.view = tab.value);

["system", "temperature", "longest"].forEach(remember);
restore().catch(complain);
for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
