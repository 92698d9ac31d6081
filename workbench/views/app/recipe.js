// Draws a tuned run's recipe, with a button that copies it.
import { button, fill, h } from "./dom.js";
import { coloured } from "./listing.js";

const CONFIRMATION_MS = 4000;

export function recipeBlock({ text, lines, spans }) {
  // The lines are one text and not rows, so that a selection of them keeps the blank ones.
  const code = h(
    "div.wb-listing",
    { tabindex: 0, role: "group", "aria-label": "Recipe" },
    lines.map((line, n) => [coloured(line, spans[n]), "\n"]),
  );
  const status = h("span.wb-quiet", { role: "status" });
  let timer = null;

  async function copy() {
    clearTimeout(timer);
    if (await copyToClipboard(text)) {
      fill(status, "Copied to the clipboard.");
      timer = setTimeout(() => fill(status), CONFIRMATION_MS);
    } else {
      getSelection().selectAllChildren(code);
      fill(status, "The browser doesn't allow copying from here. The recipe is selected: press Ctrl+C or ⌘C.");
    }
  }

  return h("div.wb-recipe", {}, h("div.wb-controls", {}, button("Copy the recipe", copy), status), code);
}

/** A page that is served over plain HTTP has no `navigator.clipboard`, and a frame may be denied it. */
async function copyToClipboard(text) {
  try {
    await navigator.clipboard.writeText(text);
    return true;
  } catch {
    let isCopied = false;
    const oncopy = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
      event.stopImmediatePropagation();
      isCopied = true;
    };
    addEventListener("copy", oncopy, true);
    document.execCommand("copy");
    removeEventListener("copy", oncopy, true);
    return isCopied;
  }
}
