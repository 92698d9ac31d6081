// Draws the blocks of views/pages/blocks.py.
import { annotatedSourceBlock } from "./annotated_source.js";
import { chartBlock } from "./chart.js";
import { codeBlock } from "./code.js";
import { conclusionsBlock } from "./conclusions.js";
import { fixOf, h, load, menu, quiet } from "./dom.js";
import { drawingBlock } from "./drawing.js";
import { patchBlock } from "./listing.js";
import { memoryTimelineBlock } from "./memory_timeline.js";
import { recipeBlock } from "./recipe.js";
import { runsBlock } from "./runs.js";
import { tableBlock } from "./table.js";
import { timelineBlock } from "./timeline.js";

const DRAWERS = {
  heading: ({ text, about }) => [h("h3", {}, text), quiet(about)],
  note: ({ text }) => quiet(text),
  command: ({ about, text }) => [quiet(about), h("pre.wb-command", {}, text)],
  table: (block, context) => tableBlock(block, context),
  chart: (block, context) => chartBlock(block, context),
  conclusions: (block, context) => conclusionsBlock(block, context),
  source: (block, context) => loadAsync(context, () => annotatedSourceBlock(block, context)),
  recipe: (block) => recipeBlock(block),
  cards: cardsBlock,
  links: linksBlock,
  findings: findingsBlock,
  fold: foldBlock,
  choice: choiceBlock,
  code: (block, context) => loadAsync(context, () => codeBlock(block, context)),
  drawing: (block, context) => loadAsync(context, () => drawingBlock(block, context)),
  patch: (block, context) => loadAsync(context, () => patchBlock(block, context)),
  timeline: (block, context) => loadAsync(context, () => timelineBlock(block, context)),
  memoryTimeline: (block, context) => loadAsync(context, () => memoryTimelineBlock(block, context)),
  runs: (block, context) => loadAsync(context, () => runsBlock(block, context)),
};

const drawn = (blocks, context) => blocks.map((block) => DRAWERS[block.type](block, context));

function loadAsync({ selection }, make) {
  const element = h("div");
  load(element, make).then(() => selection.refresh());
  return element;
}

/** Shows one view at a time in `container`. The others are only hidden, and keep their zoom and sorting. */
export function viewer(container, context) {
  const views = new Map();
  return (address) => {
    if (address && !views.has(address)) {
      views.set(
        address,
        loadAsync(context, async () => drawn(await context.host.document(address), context)),
      );
      container.append(views.get(address));
    }
    for (const [each, view] of views) view.hidden = each !== address;
    context.selection.refresh();
  };
}

function cardsBlock({ cards }, { goTo }) {
  const card = ({ title, value, about, tab }) =>
    h(
      "button.wb-card",
      { type: "button", onclick: () => goTo(tab) },
      h("span", {}, title),
      h("b", {}, value),
      h("span.wb-quiet", {}, about),
    );
  return h("div.wb-cards", {}, cards.map(card));
}

function linksBlock({ links }, { open }) {
  return links.map(({ title, about, address }) =>
    h(
      "p",
      {},
      h("button.wb-link", { type: "button", onclick: () => open(address) }, title),
      " ",
      h("span.wb-quiet", {}, about),
    ),
  );
}

function findingsBlock({ rows, clickTargets }, { selection, scope }) {
  return rows.map(({ severity, message, fix, place, cost }, n) => {
    const onclick = () => selection.set({ ...scope, ...clickTargets[n] }, element);
    const link = place && h("button.wb-link", { type: "button", onclick }, place);
    const words = h(
      "p",
      {},
      cost && h("span.wb-tag.wb-finding-cost", {}, cost),
      severity !== "info" && h("b", {}, `${severity === "error" ? "Error" : "Warning"}: `),
      message,
      " ",
      link,
    );
    const element = h(`div.wb-finding.wb-${severity}`, { "data-inspects": true }, words, ...fixOf(fix));
    return element;
  });
}

function foldBlock({ title, blocks }, context) {
  const ontoggle = () => {
    if (element.children.length === 1) element.append(h("div", {}, drawn(blocks, context)));
    context.selection.refresh();
  };
  const element = h("details", { ontoggle }, h("summary", {}, title));
  return element;
}

function choiceBlock({ controls, targets, otherwise }, context) {
  const [body, unavailable] = [h("div"), h("p.wb-quiet", {}, otherwise)];
  const show = viewer(body, context);
  const menus = controls.map(({ label, options, selected }) => menu(label, options, selected, change));
  const element = h("div", {}, h("div.wb-controls", {}, menus), unavailable, body);

  function change() {
    const address = targets[menus.map(({ select }) => select.selectedIndex).join(",")];
    unavailable.hidden = Boolean(address);
    show(address);
  }

  let seen = null;
  context.selection.watch(element, (selected) => {
    if (selected === seen) return;
    seen = selected;
    const isOfBackends = ["Backend", "Variant"].includes(controls[0].label);
    const position = isOfBackends ? controls[0].options.indexOf(selected?.backend) : -1;
    if (position < 0 || position === menus[0].select.selectedIndex) return;
    menus[0].select.selectedIndex = position;
    change();
  });
  change();
  return element;
}
