// Whatever comes from the server goes into the page as text nodes, and never as markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

export const button = (className, label, onclick) =>
  Object.assign(element("button", className, label), { type: "button", onclick });

// navigator.clipboard exists only on HTTPS and localhost, and this works everywhere.
export function copyButton(textOf) {
  return button("copy", "Copy", ({ target }) => {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", textOf());
      event.preventDefault();
    };
    document.addEventListener("copy", fill);
    target.textContent = document.execCommand("copy") ? "Copied" : "Not copied";
    document.removeEventListener("copy", fill);
    setTimeout(() => (target.textContent = "Copy"), 1500);
  });
}
