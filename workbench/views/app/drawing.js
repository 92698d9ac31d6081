// The drawn graph of views/pages/drawing.py: its controls, folding, selection and keys.
import { button, fill, h, load, menu, searchBox } from "./dom.js";
import { Camera } from "./drawing_camera.js";
import { drawingLayout } from "./drawing_layout.js";
import { clickTargetOfNodes, selectedItems, withFoldedGroups } from "./drawing_selection.js";
import {
  headingShape,
  itemShape,
  kernelNameShape,
  kernelParts,
  kernelShape,
  lineShape,
  svg,
} from "./drawing_shapes.js";
import { partStatus } from "./drawing_status.js";
import { costOf, drawingTree, drawnAs, foldAsAtFirst, groupsAround } from "./drawing_tree.js";
import { counted, duration, size } from "./units.js";

const [ZOOM_STEP, PAN_STEP_PX, READABLE_SCALE, CONTEXT_PX] = [1.3, 80, 0.75, 120];
const DOUBLE_CLICK_MS = 300;
const DRAWING_HINT =
  "Click a box to select it, and its + to unfold it. Drag to pan, and zoom with Ctrl and the wheel. " +
  "Keys: arrows move and fold, Enter selects, W and S zoom, Shift and arrows pan, 0 shows all.";
let drawnShapes = 0;

export async function drawingBlock(block, { host, selection, scope }) {
  const layOut = drawingLayout(new Function(await host.document(block.library))());
  const trees = new Map();
  const treeAt = async (n) =>
    trees.get(n) ?? trees.set(n, drawingTree(await host.document(block.graphs[n].address))).get(n);
  let tree = await treeAt(block.firstGraph);
  let [look, picture, cursor, seen] = [null, null, null, null];
  let [pendingClick, wasToggle] = [0, false];
  // `chosen` are the selected items, and `unfolded` the groups that were opened only to show them.
  let [chosen, marked, unfolded] = [[], new Set(), []];

  const hasTimes = block.backends.length > 0;
  const menus = {
    graph: menu(
      "Graph",
      block.graphs.map(({ title }) => title),
      block.firstGraph,
      (n) => whileBusy(() => showGraph(n)),
    ),
    colour: menu("Colour by", hasTimes ? ["time", "memory"] : ["memory"], 0, repaint),
    backend: menu("Traced under", block.backends, block.firstBackend, repaint),
    phase: menu("Pass", ["forward", "backward"], 0, repaint),
  };
  menus.graph.hidden = block.graphs.length === 1;
  menus.colour.hidden = menus.backend.hidden = !hasTimes;
  const [search, found] = [searchBox("Find a node or module", () => find(0)), h("span.wb-quiet")];
  search.addEventListener("keydown", ({ key, shiftKey }) => key === "Enter" && find(shiftKey ? -1 : 1));
  const [layer, legend, progress] = [svg("g"), h("div.wb-drawing-legend"), h("div.wb-drawing-progress")];
  const status = h("p.wb-drawing-status.wb-quiet", { "aria-live": "polite" }, DRAWING_HINT);
  const stage = h(
    "div.wb-drawing-stage",
    {
      role: "tree",
      "aria-label": "Nodes and edges",
      tabindex: 0,
      onkeydown,
      onclick,
      onpointerover: ({ target }) => tell(partAt(target)),
      onpointerleave: () => tell(null),
    },
    svg("svg", { role: "none" }, layer),
  );
  const camera = new Camera(stage, layer, shapeOf);
  const element = h(
    "div.wb-drawing",
    { "data-inspects": true },
    h("div.wb-controls", {}, Object.values(menus), search, found),
    h(
      "div.wb-controls",
      {},
      button("Unfold all", () => refold(() => tree.groups.forEach((group) => (group.isOpen = true)))),
      button("Reset folds", () => refold(() => foldAsAtFirst(tree))),
      button("−", () => camera.zoom(1 / ZOOM_STEP), { "aria-label": "Zoom out of the graph" }),
      button("+", () => camera.zoom(ZOOM_STEP), { "aria-label": "Zoom into the graph" }),
      button("Fit", () => camera.fit()),
      legend,
    ),
    progress,
    stage,
    status,
  );

  const whileBusy = (act) => load(progress, () => act().then(() => null));
  const partOf = (item) => picture.parts.find((part) => part.item === item);
  const partAt = (target) => target.closest("svg > g > *")?.drawnPart;
  const tell = (part) => {
    part ??= cursor && partOf(cursor);
    fill(status, part ? partStatus(part, tree, look) : DRAWING_HINT);
  };

  async function showGraph(n) {
    menus.graph.select.selectedIndex = n;
    const loaded = await treeAt(n);
    if (loaded === tree || n !== menus.graph.select.selectedIndex) return;
    [tree, cursor, chosen, unfolded] = [loaded, null, [], []];
    arrange();
    if (selection.current?.index === scope.index)
      chosen = selectedItems(selection.current, tree, look.kernels);
    camera.fit(READABLE_SCALE);
    mark();
  }

  /** Lays the graph out and paints it. The caller then moves the camera, which draws it. */
  function arrange() {
    clearTimeout(pendingClick);
    picture = layOut(tree.root);
    cursor &&= drawnAs(cursor);
    paint();
  }

  function paint() {
    menus.phase.hidden = tree.phases.length === 1;
    const phase = tree.phases[menus.phase.select.selectedIndex] ?? tree.phases[0];
    const backendAt = menus.backend.select.selectedIndex;
    const { times_us = null, kernels = [] } = tree.traced[backendAt]?.[phase] ?? {};
    const [isTime, allocated] = [menus.colour.select.value === "time", tree.allocated[phase]];
    const given = isTime ? times_us : allocated;
    const costs = given.some((cost) => cost !== null) ? given : null;
    const boxes = picture.parts.filter(({ item }) => item && !item.isOpen);
    const highest = boxes.reduce((most, { item }) => Math.max(most, costOf(item, costs) ?? 0), 0);
    const backend = block.backends[backendAt];
    look = { phase, backend, times_us, allocated, kernels, costs, highest, format: isTime ? duration : size };
    const outlines = kernelParts(kernels, picture.parts);
    const groups = picture.parts.filter(({ item }) => item?.isOpen);
    const fromBackToFront = [
      [itemShape, groups],
      [kernelShape, outlines],
      [lineShape, picture.parts.filter(({ links }) => links)],
      [
        headingShape,
        groups.map(({ item, ...bounds }) => ({ ...bounds, heading: item, bottom: bounds.top + 24 })),
      ],
      [itemShape, boxes],
      [kernelNameShape, outlines],
    ];
    const parts = fromBackToFront.flatMap(([make, each]) => each.map((part) => ({ ...part, make })));
    camera.show({ ...picture, parts });
    stage.dataset.measure = isTime ? "time" : "memory";
    fill(legend, drawingLegend(look, isTime, tree, outlines.length));
    mark();
  }

  function repaint() {
    paint();
    camera.draw();
  }

  function shapeOf(part) {
    part.shape ??= Object.assign(part.make(part, look), { drawnPart: part, id: `wb-drawn-${drawnShapes++}` });
    return markShape(part.shape);
  }

  function markShape(shape) {
    const { item, links } = shape.drawnPart;
    const touches = ({ source, targets }) =>
      marked.has(tree.boxes[source]) || targets.some((t) => marked.has(t));
    if (links) shape.classList.toggle("wb-drawn-used", links.some(touches));
    if (!item) return shape;
    if (shape.ariaSelected !== `${marked.has(item)}`) shape.setAttribute("aria-selected", marked.has(item));
    shape.classList.toggle("wb-drawn-cursor", item === cursor);
    if (item === cursor) stage.setAttribute("aria-activedescendant", shape.id);
    return shape;
  }

  function mark() {
    marked = withFoldedGroups(chosen);
    [...layer.children].forEach(markShape);
    tell(null);
  }

  function refold(change) {
    change();
    unfolded = [];
    arrange();
    camera.fit(READABLE_SCALE);
    if (cursor) camera.reveal(partOf(cursor), CONTEXT_PX);
  }

  /** The top of the group stays where it is on the stage. */
  function toggle(group) {
    const before = partOf(group);
    [group.isOpen, cursor, unfolded] = [!group.isOpen, group, []];
    arrange();
    const after = partOf(group);
    camera.left += (camera.scale * (before.left + before.right - after.left - after.right)) / 2;
    camera.top += camera.scale * (before.top - after.top);
    camera.reveal({ ...after, bottom: Math.min(after.bottom, after.top + CONTEXT_PX) });
  }

  /** Unfolds what hides the items, and folds again what was unfolded for earlier ones. */
  function bringIntoView(items) {
    for (const group of unfolded) group.isOpen = false;
    unfolded = [...new Set(items.flatMap(groupsAround))].filter((group) => !group.isOpen);
    for (const group of unfolded) group.isOpen = true;
    cursor = items[0];
    arrange();
    camera.scale = Math.max(camera.scale, READABLE_SCALE);
    // The group around it is shown from side to side, if there is room.
    const { left, right } = partOf(cursor.parent) ?? partOf(cursor);
    camera.reveal({ ...partOf(cursor), left, right }, CONTEXT_PX);
    camera.reveal(partOf(cursor), CONTEXT_PX);
  }

  function select({ item, kernel }) {
    const nodes = kernel?.nodes.map((n) => tree.boxes[n]) ?? item.nodes;
    if (item) cursor = item;
    if (!nodes.length) return mark();
    chosen = item ? [item] : nodes;
    mark();
    const target = {
      ...clickTargetOfNodes(nodes, tree, look.costs),
      backend: look.backend,
      phase: look.phase,
    };
    selection.set({ ...scope, ...target, op: kernel?.name }, element);
  }

  function onclick({ target, detail }) {
    clearTimeout(pendingClick);
    const part = partAt(target);
    if (camera.wasDragged || !part || part.links) return;
    const isToggle = target.matches(".wb-drawn-toggle");
    if (detail > 1) {
      if (part.item?.children && !wasToggle) toggle(part.item);
    } else if (isToggle) toggle(part.item);
    else if (!part.item?.children) select(part);
    // A selection may scroll the page, so a group waits for the second click that would fold it instead.
    else pendingClick = setTimeout(() => select(part), DOUBLE_CLICK_MS);
    wasToggle = isToggle;
  }

  function onkeydown(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const items = picture.parts.flatMap(({ item }) => item ?? []);
    const moveTo = (item) => {
      cursor = item?.parent ? item : (cursor ?? items[0]);
      camera.reveal(partOf(cursor), CONTEXT_PX / 2);
      mark();
    };
    const step = (by) => moveTo(items[items.indexOf(cursor) + by]);
    const pan = (right, down) => () => camera.pan(PAN_STEP_PX * right, PAN_STEP_PX * down);
    const pans = { arrowleft: pan(1, 0), arrowright: pan(-1, 0), arrowup: pan(0, 1), arrowdown: pan(0, -1) };
    const actions = {
      arrowdown: () => step(1),
      arrowup: () => step(-1),
      arrowright: () => (cursor?.children && !cursor.isOpen ? toggle(cursor) : step(1)),
      arrowleft: () => (cursor?.isOpen ? toggle(cursor) : moveTo(cursor?.parent)),
      home: () => moveTo(items[0]),
      end: () => moveTo(items.at(-1)),
      enter: () => cursor && select({ item: cursor }),
      " ": () => cursor?.children && toggle(cursor),
      "+": () => camera.zoom(ZOOM_STEP),
      "-": () => camera.zoom(1 / ZOOM_STEP),
      w: () => camera.zoom(ZOOM_STEP),
      s: () => camera.zoom(1 / ZOOM_STEP),
      a: pans.arrowleft,
      d: pans.arrowright,
      0: () => camera.fit(),
      ...(event.shiftKey && pans),
    };
    const act = actions[event.key.toLowerCase()];
    if (!act) return;
    event.preventDefault();
    act();
  }

  /** Goes to the first match, or `by` matches further. */
  function find(by) {
    const text = search.value.trim().toLowerCase();
    const has = (...names) => text && names.some((name) => name?.toLowerCase().includes(text));
    const within = (item) => {
      if (item.children) return has(item.module) ? [item] : item.children.flatMap(within);
      return has(item.name, item.target, item.module) ? [item] : [];
    };
    const matches = within(tree.root);
    const at = by && (matches.indexOf(cursor) + by + matches.length) % matches.length;
    found.textContent = text && (matches.length ? `${at + 1} of ${matches.length}` : "Nothing matches.");
    if (matches.length) bringIntoView([matches[at]]);
  }

  async function follow(selected) {
    const graphAt = block.graphs.findIndex(({ subgraphs }) => subgraphs.includes(selected.subgraph));
    if (graphAt >= 0) await showGraph(graphAt);
    if (selected !== seen) return;
    const choose = ({ select }, at) => at >= 0 && (select.selectedIndex = at);
    choose(menus.backend, block.backends.indexOf(selected.backend));
    choose(menus.phase, tree.phases.indexOf(selected.phase));
    paint();
    chosen = selectedItems(selected, tree, look.kernels);
    const first = chosen.find(({ name }) => name && name === selected.node) ?? chosen[0];
    if (first) bringIntoView([first, ...chosen]);
    else repaint();
  }

  let hasStarted = false;
  selection.watch(element, (selected) => {
    // The stage has a size only now that it is shown.
    if (!hasStarted) camera.fit(READABLE_SCALE);
    hasStarted = true;
    if (selected === seen) return;
    seen = selected;
    if (selected?.origin === element) return;
    chosen = [];
    if (selected?.index === scope.index) whileBusy(() => follow(selected));
    else mark();
  });
  arrange();
  return element;
}

function drawingLegend({ costs, highest, format, kernels, backend }, isTime, tree, outlines) {
  const key = (kind, text) => h("span", {}, h(`span.wb-drawing-key.wb-drawing-key-${kind}`), text);
  const measure = isTime ? "time" : "memory";
  const missing = isTime
    ? `The trace of ${backend} has no times for these nodes.`
    : "This run has no costs of nodes.";
  const range = `0 to ${format(highest)} ${isTime ? "in one call" : "allocated under eager"}`;
  const hidden = outlines ? "" : ", in folded groups";
  return [
    costs ? key(measure, range) : h("span", {}, missing),
    tree.groups.some(({ subgraph }) => subgraph) && key("subgraph", "subgraph"),
    kernels.length > 0 && key("kernel", counted(kernels.length, "fused kernel") + hidden),
  ];
}
