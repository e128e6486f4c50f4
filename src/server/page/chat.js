// The open conversation. A message has a `role` and `text`. A user's has `images`, and the assistant's `reasoning`,
// and a `note` on how it ended.

import { ask, events } from "./api.js";
import { allConversations, newConversation, removeConversation, saveConversation } from "./conversations.js";
import { $, button, copyButton, element } from "./dom.js";
import { rendered } from "./markdown.js";

const REDRAW_MILLISECONDS = 60;
const SAVE_MILLISECONDS = 1000;

let conversation = newConversation();
let replying = null; // the reply under way: its AbortController, and a promise of its `end`

const picture = (src) => Object.assign(element("img", ""), { src, alt: "An attached image" });

export function complain(error) {
  $("trouble").textContent = error.message;
}

function keepingPlace(change) {
  const log = $("messages");
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 60;
  change();
  if (atEnd) log.scrollTop = log.scrollHeight;
}

// The list of conversations

async function listConversations() {
  const saved = await allConversations();
  const row = (one) => {
    const remove = button("remove", "×", async () => {
      if (one.id === conversation.id) await open(newConversation());
      await removeConversation(one.id).then(listConversations).catch(complain);
    });
    remove.ariaLabel = "Delete this conversation";
    const title = button("open", one.messages[0].text.slice(0, 100) || "An image", () => open(one));
    return element("li", one.id === conversation.id ? "current" : "", title, remove);
  };
  $("conversations").replaceChildren(...saved.map(row));
  return saved;
}

async function save() {
  await saveConversation(conversation).catch(({ message }) => complain({ message: `Not saved: ${message}` }));
  history.replaceState(null, "", `#${conversation.id}`);
}

async function stop() {
  replying?.abort();
  await replying?.end;
}

async function open(chosen) {
  await stop();
  if (chosen.id !== conversation.id) conversation = chosen;
  history.replaceState(null, "", `#${conversation.id}`);
  document.body.dataset.view = "chat";
  showMessages();
  listConversations().catch(complain);
}

export async function restore() {
  const chosen = (await listConversations()).find(({ id }) => `#${id}` === location.hash);
  if (chosen) await open(chosen);
}

// Messages

function editor(message, index) {
  const box = Object.assign(element("textarea", ""), { value: message.text, rows: 3, ariaLabel: "Edited message" });
  const resend = button("resend", "Send", () => answer(index, { ...message, text: box.value }));
  return element("div", "message editor", box, element("div", "actions", button("", "Cancel", showMessages), resend));
}

function userView(message, index) {
  const edit = button("edit", "Edit", async () => {
    await stop();
    const form = editor(message, index);
    view.replaceWith(form);
    form.firstChild.focus();
  });
  const bubble = element("div", "plain", ...message.images.map(picture), message.text);
  const view = element("div", "message user", bubble, element("div", "actions", copyButton(() => message.text), edit));
  return view;
}

// Its `draw` may be called at any rate: one rendering is under way at a time, and the last shows the latest text.
function assistantView(message, index) {
  const thoughts = element("div", "plain");
  const reasoning = element("details", "reasoning", element("summary", "", "Reasoning"), thoughts);
  const text = element("div", "text");
  const note = element("small", "note");
  const again = button("regenerate", "Regenerate", () => answer(index - 1, conversation.messages[index - 1]));
  const actions = element("div", "actions", note, copyButton(() => message.text), again);
  let shown = "";
  let rendering = null;
  const render = async () => {
    while (shown !== message.text) {
      const nodes = await rendered((shown = message.text));
      keepingPlace(() => text.replaceChildren(...nodes));
      await new Promise((resolve) => setTimeout(resolve, REDRAW_MILLISECONDS));
    }
  };
  const draw = () => {
    keepingPlace(() => {
      reasoning.hidden = !message.reasoning;
      thoughts.textContent = message.reasoning;
      note.textContent = message.note;
      note.classList.toggle("error", Boolean(message.failed));
    });
    return (rendering ??= render().finally(() => (rendering = null)));
  };
  draw();
  return Object.assign(element("div", "message assistant", reasoning, text, actions), { draw, reasoning });
}

function showMessages() {
  const view = (message, index) => (message.role === "user" ? userView : assistantView)(message, index);
  $("messages").replaceChildren(...conversation.messages.map(view));
  $("messages").scrollTop = $("messages").scrollHeight;
}

// Replies

function wireMessage({ role, text, images, reasoning }) {
  if (role === "assistant") return { role, content: text, reasoning: reasoning || null };
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  return { role, content: images.length ? parts : text };
}

function request(messages) {
  const system = $("system").value.trim();
  const said = messages.filter(({ role, text, reasoning }) => role === "user" || text || reasoning);
  return {
    model: $("model").value,
    messages: [...(system ? [{ role: "system", content: system }] : []), ...said.map(wireMessage)],
    temperature: $("temperature").value ? Number($("temperature").value) : null,
    max_tokens: Number($("longest").value) || null,
    stream: true,
    stream_options: { include_usage: true },
  };
}

function summary({ usage, model }, seconds, cutOff) {
  const count = usage.completion_tokens;
  const speed = count > 1 && seconds > 0 ? `, ${((count - 1) / seconds).toFixed(1)} tokens/s` : "";
  const prompt = `${usage.prompt_tokens} in the prompt, ${usage.prompt_tokens_details.cached_tokens} cached`;
  return `${model.split("/").at(-1)}: ${count} tokens${speed}; ${prompt}${cutOff ? "; cut off" : ""}`;
}

async function receive(body, reply, view, signal) {
  let first, cutOff, last;
  for await (const event of events(await ask("v1/chat/completions", body, signal))) {
    if (event.error) throw new Error(event.error.message);
    const { delta = {}, finish_reason } = event.choices?.[0] ?? {};
    cutOff ||= finish_reason === "length";
    last = event.usage ? event : last;
    if (delta.content || delta.reasoning) {
      first ??= performance.now();
      reply.note = "…";
      if (!reply.text) view.reasoning.open = !delta.content;
    }
    reply.text += delta.content ?? "";
    reply.reasoning += delta.reasoning ?? "";
    reply.note = event.progress ?? reply.note;
    view.draw();
  }
  if (!last) throw new Error("The connection was lost");
  return summary(last, (performance.now() - first) / 1000, cutOff);
}

async function writeReply(signal) {
  const body = request(conversation.messages);
  const reply = { role: "assistant", text: "", reasoning: "", note: "…" };
  conversation.messages.push(reply);
  showMessages();
  const view = $("messages").lastChild;
  await save().then(listConversations).catch(complain);
  const saving = setInterval(save, SAVE_MILLISECONDS);
  try {
    reply.note = await receive(body, reply, view, signal);
  } catch (error) {
    Object.assign(reply, { note: signal.aborted ? "Stopped" : error.message, failed: !signal.aborted });
  }
  clearInterval(saving);
  await Promise.all([save(), view.draw()]);
}

// Puts a user's message in place of all from `index` on.
async function answer(index, message) {
  await stop();
  conversation.messages.splice(index, Infinity, message);
  $("trouble").textContent = "";
  $("send").textContent = "Stop";
  replying = new AbortController();
  replying.end = writeReply(replying.signal).finally(() => {
    replying = null;
    $("send").textContent = "Send";
  });
}

// The composer

function attach(url) {
  const chip = Object.assign(button("", picture(url), () => chip.remove()), { title: "Remove this image" });
  $("attachments").append(chip);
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
  const images = [...$("attachments").querySelectorAll("img")].map((image) => image.src);
  const text = $("prompt").value;
  if (replying) return replying.abort();
  if (!text.trim() && !images.length) return;
  $("prompt").value = "";
  $("attachments").replaceChildren();
  answer(conversation.messages.length, { role: "user", text, images });
};

$("prompt").onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  if (!replying) $("composer").requestSubmit();
};

$("clear").onclick = async () => {
  await open(newConversation());
  $("prompt").focus();
};
