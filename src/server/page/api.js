import { $ } from "./dom.js";

// It posts if there is a body, and shows the login if the key is missing.
export async function ask(path, body, signal) {
  const key = sessionStorage.getItem("key");
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const response = await fetch(path, { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) });
  $("login").hidden = response.status !== 401;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// A stream's events, and its comments as a `progress` text.
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", piece; !(piece = await reader.read()).done; ) {
    const lines = (rest + piece.value).split("\n");
    rest = lines.pop();
    for (const line of lines) {
      const [, done, total] = line.match(/^: keepalive (\d+)\/(\d+)/) ?? [];
      if (done / total < 1) yield { progress: `Prefill: ${Math.floor((100 * done) / total)}%` };
      else if (line === ": loading") yield { progress: "Loading the model" };
      else if (line.startsWith("data: {")) yield JSON.parse(line.slice(6));
    }
  }
}
