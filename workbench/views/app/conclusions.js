// Draws the sentences that open a run's summary. A click on one opens its evidence.
import { h, isShown } from "./dom.js";

export function conclusionsBlock({ rows }, { goTo, selection, scope }) {
  async function follow({ tab, target, heading }) {
    const body = element.closest(".wb-body");
    goTo(tab);
    await selection.set(Object.keys(target).length ? { ...scope, ...target } : null);
    scrollToEvidence(body, heading);
  }

  const sentence = ({ topic, text, evidence }) => [
    h("dt", {}, topic),
    h(
      "dd",
      {},
      h("span.wb-sentence", { onclick: () => getSelection().isCollapsed && follow(evidence[0]) }, text),
      evidence.map((each) => [
        " ",
        h("button.wb-link", { type: "button", onclick: () => follow(each) }, each.label),
      ]),
    ),
  ];
  const element = h("dl.wb-conclusions", {}, rows.map(sentence));
  return element;
}

/** Waits until the view has been drawn, because its charts move what is below them. */
function scrollToEvidence(body, heading, tries = 100) {
  const shown = (selector) => [...body.querySelectorAll(selector)].filter(isShown);
  if (shown("[aria-busy]").length > 0) {
    if (tries) setTimeout(() => scrollToEvidence(body, heading, tries - 1), 100);
    return;
  }
  const title = heading && shown("h3").find((each) => each.textContent.startsWith(heading));
  if (title) title.scrollIntoView({ block: "center" });
  else (shown(".wb-annotated")[0] ?? shown(".wb-selected")[0])?.scrollIntoView({ block: "nearest" });
}
