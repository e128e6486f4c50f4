// The server turns Markdown into HTML. That is parsed in a document where nothing runs or loads, and the page gets
// new elements of only these kinds.

import { ask } from "./api.js";
import { copyButton, element } from "./dom.js";

const TAGS = new Set("p h1 h2 h3 h4 h5 h6 ul ol li blockquote hr br em strong del code thead tbody tr th td".split(" "));

function link(address, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return element("span", "", ...children);
  const properties = { href: address, title: address, target: "_blank", rel: "noopener noreferrer" };
  return Object.assign(element("a", "", ...children), properties);
}

function codeBlock(node) {
  const language = node.firstChild.className.replace(/^language-/, "");
  const bar = element("div", "", element("small", "", language), copyButton(() => node.textContent));
  return element("div", "code", bar, element("pre", "", node.textContent));
}

// An image becomes a link, since loading it would tell another site what the model chose to put in its address.
function rebuild(node) {
  const tag = node.localName;
  if (tag === "pre") return codeBlock(node);
  if (tag === "img") return link(node.getAttribute("src"), [node.alt || "image"]);
  if (tag === "input") return node.checked ? "☑ " : "☐ ";
  const children = [...node.childNodes].map(rebuild);
  if (tag === "a") return link(node.getAttribute("href"), children);
  if (tag === "table") return element("div", "table", element(tag, "", ...children));
  if (!TAGS.has(tag)) return node.textContent;
  const copy = element(tag, "", ...children);
  if (tag === "ol") copy.start = node.start;
  if (node.align) copy.style.textAlign = node.align;
  return copy;
}

// Without the server, or beyond its limit, the text stays as it is.
export async function rendered(text) {
  try {
    const { html } = await (await ask("markdown", { text })).json();
    return [...new DOMParser().parseFromString(html, "text/html").body.childNodes].map(rebuild);
  } catch {
    return [element("div", "plain", text)];
  }
}
