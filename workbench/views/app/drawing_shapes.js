// The SVG elements of a drawn graph: boxes, groups, lines and the outlines of fused kernels.
import { shortened } from "./drawing_layout.js";
import { costOf, subtitleOf, titleOf } from "./drawing_tree.js";
import { counted } from "./units.js";

const KERNEL_COLOURS = 4;
const [NAME_CHARACTER_PX, NAME_GAP_PX] = [6.1, 12];

/** Like `h` of dom.js, for SVG. */
export function svg(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes))
    if (value != null && value !== false) element.setAttribute(name, value);
  element.append(...children.flat().filter(Boolean));
  return element;
}

const drawnText = (kind, x, y, content) => svg(`text.wb-drawn-${kind}`, { x, y }, content);

function costText(item, { costs, format }) {
  const cost = costOf(item, costs);
  return costs && item.nodes.length > 0 && (cost === null ? "unknown" : format(cost));
}

/** The heading of an unfolded group. It is a shape of its own, so that it lies over the lines. */
export function headingShape({ heading, left, top, right }, look) {
  const details = [heading.subgraph, costText(heading, look)].filter(Boolean).join(" · ");
  return svg(
    `g.wb-drawn-group.wb-drawn-heading.wb-drawn-depth-${heading.depth % 2}`,
    { "aria-hidden": true },
    drawnText("title", left + 24, top + 17, shortened(titleOf(heading))),
    drawnText("cost", right - 8, top + 17, details),
  );
}

function boxTexts(item, width, height, look) {
  const [title, isGroup, cost] = [shortened(titleOf(item)), item.kind === "group", costText(item, look)];
  if (!isGroup && item.kind !== "node") return [drawnText("title", 12, 15, title)];
  const size = isGroup && [item.subgraph, counted(item.nodes.length, "node")].filter(Boolean).join(" · ");
  return [
    isGroup ? drawnText("title", 24, 17, title) : drawnText("title", 9, 15, title),
    drawnText("subtitle", 9, height - 8, size || shortened(subtitleOf(item))),
    cost && drawnText("cost", width - 8, height - 8, cost),
  ];
}

/** `look` has the `costs` of the nodes, their `format`, and the `highest` cost of a drawn box. */
export function itemShape({ item, left, top, right, bottom }, look) {
  const [width, height, cost] = [right - left, bottom - top, costOf(item, look.costs)];
  const isGroup = item.kind === "group";
  const share = !item.isOpen && cost && look.highest ? cost / look.highest : 0;
  const attributes = {
    transform: `translate(${left} ${top})`,
    role: "treeitem",
    "aria-level": item.depth,
    "aria-expanded": isGroup && `${item.isOpen}`,
    "aria-label": isGroup ? titleOf(item) : item.name,
    "data-subgraph": isGroup && item.subgraph,
    style: `--share: ${(100 * share).toFixed(1)}%`,
  };
  const isStack = item.repeats && !item.isOpen;
  return svg(
    `g.wb-drawn-item.wb-drawn-${item.kind}.wb-drawn-depth-${item.depth % 2}`,
    attributes,
    isStack && svg("rect.wb-drawn-box", { x: 4, y: -4, width, height, rx: 6 }),
    svg("rect.wb-drawn-box", { width, height, rx: item.nodes.length ? 6 : height / 2 }),
    isGroup && svg("rect.wb-drawn-toggle", { width: 24, height: 24 }),
    isGroup && drawnText("sign", 8, 17, item.isOpen ? "−" : "+"),
    !item.isOpen && boxTexts(item, width, height, look),
  );
}

/** A curve from the top down, which is vertical at each point. */
function curveThrough(points) {
  // Of several points at one height, the first is enough.
  const kept = points.filter((point, n) => {
    const [before, after] = [points[n - 1], points[n + 1]];
    return !before || point.y - before.y > 0.01 || (!after && point.x !== before.x);
  });
  const bends = kept.slice(1).map(({ x, y }, n) => {
    const middle = (kept[n].y + y) / 2;
    return `C${kept[n].x} ${middle} ${x} ${middle} ${x} ${y}`;
  });
  return `M${kept[0].x} ${kept[0].y}${bends.join("")}`;
}

export function lineShape({ points, hasArrow, label }) {
  const [d, { x, y }] = [curveThrough(points), points.at(-1)];
  return svg(
    "g.wb-drawn-line",
    {},
    svg("path.wb-drawn-reach", { d }),
    svg("path.wb-drawn-stroke", { d }),
    hasArrow && svg("path.wb-drawn-arrow", { d: `M${x} ${y}l-3.5 -6h7z` }),
    label && svg("text", { x: label.x - label.width / 2, y: label.y + 4 }, label.text),
  );
}

/**
 * The parts for the fused kernels that have a drawn node. An outline follows the kernel's boxes and the lines
 * between them, and isn't a rectangle, because kernels cross modules and may share nodes.
 */
export function kernelParts(kernels, parts) {
  const boxes = new Map(parts.filter(({ item }) => item?.kind === "node").map((p) => [p.item.position, p]));
  const linesFrom = new Map();
  for (const line of parts.filter(({ links }) => links))
    for (const { source } of line.links)
      linesFrom.set(source, (linesFrom.get(source) ?? new Set()).add(line));
  const [outlinesAround, taken] = [new Map(), parts.filter(({ item }) => item && !item.isOpen)];
  const found = kernels.flatMap((kernel, n) => {
    const members = kernel.nodes.flatMap((position) => boxes.get(position) ?? []);
    if (!members.length) return [];
    const items = new Set(members.map(({ item }) => item));
    const isInside = ({ source, targets }) =>
      items.has(boxes.get(source)?.item) && targets.some((box) => items.has(box));
    const lines = members
      .flatMap(({ item }) => [...(linesFrom.get(item.position) ?? [])])
      .filter(({ links }) => links.some(isInside));
    const earlier = members.map(({ item }) => outlinesAround.get(item) ?? 0);
    members.forEach(({ item }, at) => outlinesAround.set(item, earlier[at] + 1));
    const bounds = {
      left: Math.min(...members.map(({ left }) => left)) - 200,
      top: Math.min(...members.map(({ top }) => top)) - 30,
      right: Math.max(...members.map(({ right }) => right)) + 200,
      bottom: Math.max(...members.map(({ bottom }) => bottom)),
    };
    const reached = new Set(lines.flatMap(({ links }) => links.filter(isInside).flatMap((l) => l.targets)));
    const name =
      kernel.name.length > 30 ? `${kernel.name.slice(0, 20)}…${kernel.name.slice(-9)}` : kernel.name;
    const names = members.flatMap((member, at) =>
      reached.has(member.item) ? [] : roomFor(name, member, 10 + 12 * earlier[at], taken),
    );
    return { kernel, members, lines, earlier, names, colour: n % KERNEL_COLOURS, ...bounds };
  });
  return found.reverse(); // A later outline around the same node is wider, and so goes underneath.
}

/** A place for `text` to the right or left of `box` that is clear of everything `taken`, if there is one. */
function roomFor(text, box, down, taken) {
  const [width, bottom] = [NAME_CHARACTER_PX * text.length, box.top + down];
  const inRow = taken.filter((each) => each.top < bottom && each.bottom > bottom - 10);
  const left = [box.right + NAME_GAP_PX, box.left - NAME_GAP_PX - width].find((x) =>
    inRow.every((each) => each.right < x || each.left > x + width),
  );
  if (left === undefined) return [];
  taken.push({ text, left, right: left + width, top: bottom - 10, bottom });
  return taken.at(-1);
}

export function kernelShape({ kernel, members, lines, earlier, colour }) {
  const layer = (name, extra) =>
    svg(
      `g.wb-drawn-${name}`,
      {},
      members.map(({ left, top, right, bottom }, n) => {
        const margin = 4 + 3 * Math.min(earlier[n], 2) + extra;
        const [width, height] = [right - left + 2 * margin, bottom - top + 2 * margin];
        return svg("rect", { x: left - margin, y: top - margin, width, height, rx: 6 + margin });
      }),
      lines.map(({ points }) => svg("path", { d: curveThrough(points), "stroke-width": 8 + 2 * extra })),
    );
  return svg(
    `g.wb-drawn-kernel.wb-drawn-colour-${colour}`,
    { "aria-label": kernel.name },
    layer("rim", 1.5),
    layer("inside", 0),
  );
}

/** A kernel's name, beside each box at which a piece of its outline starts. It lies over the lines too. */
export function kernelNameShape({ names, colour }) {
  const texts = names.map(({ text, left, bottom }) => drawnText("kernel-name", left, bottom, text));
  return svg(`g.wb-drawn-colour-${colour}`, { "aria-hidden": true }, texts);
}
