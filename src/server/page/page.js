// Whatever comes from the server goes into the page as text nodes, and never as markup.

const $ = (id) => document.getElementById(id);
const conversation = [];
const speeds = Array(61).fill(0);
let replying = null; // the AbortController of the reply under way

function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

async function ask(path, options = {}) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { ...options, headers });
  $("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// The chat

async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      const progress = line.match(/^: keepalive (\d+)\/(\d+)/);
      if (progress) yield { share: progress[1] / progress[2] };
      else if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
    }
  }
}

// Of Markdown, only code and bold text.
function formatted(text) {
  return text.split(/\n?^```.*\n?/m).flatMap((part, index) =>
    index % 2
      ? element("pre", "", part)
      : part.split(/(`[^`\n]+`|\*\*[^*\n]+\*\*)/).map((span, place) => {
          if (place % 2 === 0) return span;
          return span[0] === "`" ? element("code", "", span.slice(1, -1)) : element("b", "", span.slice(2, -2));
        }),
  );
}

function keepingPlace(change) {
  const log = $("messages");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

function request() {
  const system = $("system").value.trim();
  return {
    messages: [...(system ? [{ role: "system", content: system }] : []), ...conversation],
    temperature: $("temperature").value ? Number($("temperature").value) : null,
    max_tokens: Number($("longest").value) || null,
    stream: true,
    stream_options: { include_usage: true },
  };
}

function summary(usage, seconds, cutOff) {
  const count = usage.completion_tokens;
  const speed = count > 1 && seconds > 0 ? `, ${((count - 1) / seconds).toFixed(1)} tokens/s` : "";
  const cached = usage.prompt_tokens_details.cached_tokens;
  return `${count} tokens${speed}; ${usage.prompt_tokens} in the prompt, ${cached} cached${cutOff ? "; cut off" : ""}`;
}

async function streamReply(reply, signal) {
  const thoughts = element("div", "");
  const reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), thoughts);
  const text = element("div", "text");
  const note = element("small", "", "…");
  reasoning.hidden = reasoning.open = true;
  keepingPlace(() => $("messages").append(element("div", "message assistant", reasoning, text, note)));
  let frame, first, cutOff, total;
  const draw = () =>
    keepingPlace(() => {
      frame = cancelAnimationFrame(frame);
      reasoning.hidden = !reply.reasoning;
      thoughts.textContent = reply.reasoning;
      text.replaceChildren(...formatted(reply.content));
    });
  try {
    const response = await ask("v1/chat/completions", { method: "POST", body: JSON.stringify(request()), signal });
    for await (const { error, share, usage, choices } of events(response)) {
      if (error) throw new Error(error.message);
      const delta = choices?.[0]?.delta ?? {};
      cutOff ||= choices?.[0]?.finish_reason === "length";
      total ??= usage;
      if (delta.content || delta.reasoning) first ??= performance.now();
      if (delta.content && !reply.content) reasoning.open = false;
      reply.content += delta.content ?? "";
      reply.reasoning += delta.reasoning ?? "";
      note.textContent = share < 1 ? `Reading the prompt: ${Math.floor(100 * share)}%` : "…";
      frame ??= requestAnimationFrame(draw);
    }
    if (!total) throw new Error("The connection was lost");
    note.textContent = summary(total, (performance.now() - first) / 1000, cutOff);
  } catch (error) {
    note.textContent = signal.aborted ? "Stopped" : error.message;
    note.className = signal.aborted ? "" : "error";
  }
  draw();
}

// A message that got no reply goes back into the box, so that it can be sent again.
async function send(text) {
  const reply = { role: "assistant", content: "", reasoning: "" };
  const urls = [...$("attachments").querySelectorAll("img")].map((image) => image.src);
  const parts = [...urls.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const question = { role: "user", content: urls.length ? parts : text };
  conversation.push(question);
  $("attachments").replaceChildren();
  $("messages").append(element("div", "message user text", ...urls.map(picture), text));
  $("messages").scrollTop = $("messages").scrollHeight;
  $("prompt").value = "";
  $("send").textContent = "Stop";
  replying = new AbortController();
  await streamReply(reply, replying.signal);
  replying = null;
  $("send").textContent = "Send";
  if (conversation.at(-1) !== question) return;
  if (reply.content || reply.reasoning) conversation.push({ ...reply, reasoning: reply.reasoning || null });
  else if (conversation.pop() && !$("prompt").value) {
    $("prompt").value = text;
    urls.forEach(attach);
  }
}

const picture = (src) => Object.assign(element("img", ""), { src, alt: "An attached image" });

function attach(url) {
  const button = Object.assign(element("button", "", picture(url)), { title: "Remove this image" });
  button.onclick = () => button.remove();
  $("attachments").append(button);
}

// From the button, the clipboard or a drop.
async function attachFiles(event, files) {
  const images = [...files].filter((file) => file.type.startsWith("image/"));
  if ($("attach").hidden || !images.length) return;
  event.preventDefault();
  for (const file of images) {
    const reader = new FileReader();
    await new Promise((resolve) => Object.assign(reader, { onloadend: resolve }).readAsDataURL(file));
    if (reader.result) attach(reader.result);
  }
  $("files").value = "";
}

$("attach").onclick = () => $("files").click();
$("files").onchange = (event) => attachFiles(event, $("files").files);
document.onpaste = (event) => attachFiles(event, event.clipboardData.files);
document.ondrop = (event) => attachFiles(event, event.dataTransfer.files);
document.ondragover = (event) => {
  if (!$("attach").hidden) event.preventDefault();
};

$("composer").onsubmit = (event) => {
  event.preventDefault();
  if (replying) replying.abort();
  else if ($("prompt").value.trim() || $("attachments").firstChild) send($("prompt").value);
};

$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) $("composer").requestSubmit();
};

$("clear").onclick = () => {
  replying?.abort();
  conversation.length = 0;
  $("messages").replaceChildren();
  $("attachments").replaceChildren();
  $("prompt").focus();
};

$("login").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", $("key").value.trim());
  refresh();
};

// The cluster

const size = (bytes) => (bytes < 1e9 ? `${Math.round(bytes / 1e6)} MB` : `${(bytes / 1e9).toFixed(1)} GB`);
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function bar(start, share) {
  const filled = element("div", "");
  filled.style.marginLeft = `${100 * start}%`;
  filled.style.width = `${100 * share}%`;
  return element("div", "bar", filled);
}

function card(rank, number, ranks) {
  const layers = ranks.at(-1).first_layer + ranks.at(-1).layers;
  const range = rank.layers ? `Layers ${rank.first_layer}–${rank.first_layer + rank.layers - 1} of ${layers}` : "No layers";
  const held = rank.weights_bytes + rank.cache_bytes;
  const peers = new Map();
  rank.links.forEach((link, peer) => peer !== number && peers.set(link, [...(peers.get(link) ?? []), peer]));
  return element(
    "section",
    "rank",
    element("span", `state ${rank.state}`, rank.state),
    element("b", "", `Rank ${number} on ${rank.host}`),
    element("small", "", `${rank.device}, ${counted(rank.threads, "thread")}`),
    element("small", "", range),
    bar(rank.first_layer / layers, rank.layers / layers),
    element("small", "", `Weights ${size(rank.weights_bytes)}, cache ${size(rank.cache_bytes)} of ${size(rank.cache_limit_bytes)}`),
    bar(0, held / (rank.weights_bytes + rank.cache_limit_bytes)),
    ...[...peers].map(([link, numbers]) => element("small", "link", `To rank ${numbers.join(", ")}: ${link}`)),
  );
}

function show(status) {
  const { ranks, stages } = status;
  $("attach").hidden = !status.max_image_tokens;
  $("model").textContent = status.model + (status.random_weights ? " (random weights)" : "");
  for (const figure of $("figures").querySelectorAll("dd")) figure.textContent = status[figure.id].toLocaleString();
  speeds.shift();
  speeds.push(status.generation_tps);
  const fastest = Math.max(1, ...speeds);
  $("history").setAttribute("points", speeds.map((speed, x) => `${x},${20 - (18 * speed) / fastest}`).join(" "));
  const split = stages === 1 ? "as a tensor split" : `in a pipeline of ${counted(stages, "stage")}`;
  $("split").textContent = ranks.length === 1 ? "One rank" : `${ranks.length} ranks ${split}`;
  $("ranks").replaceChildren(...ranks.map(card));
}

async function refresh() {
  let health = { status: "unreachable" };
  try {
    health = await (await fetch("health")).json();
    if (health.status !== "loading") show(await (await ask("status")).json());
  } catch {
    // The health says enough, and `ask` has asked for the key if that was the trouble.
  }
  const well = health.missing?.map(({ host, reason }) => `${host} is missing: ${reason}`).join("; ") ?? "All ranks answer";
  $("health").className = health.status;
  $("health").textContent = health.reason ?? (health.status === "ok" ? well : "The server does not answer");
}

for (;;) {
  if (!document.hidden) await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
