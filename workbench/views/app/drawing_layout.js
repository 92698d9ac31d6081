// Lays out a drawn graph with dagre. Each unfolded group is laid out by itself, and is one box to the group
// around it. So a fold needs only the layouts of the groups around it, and equal blocks share theirs.
import { subtitleOf, titleOf } from "./drawing_tree.js";

const SPACING = { ranksep: 18, nodesep: 24, edgesep: 10 };
const [GROUP_PADDING, GROUP_HEADER, LABEL_HEIGHT] = [14, 26, 12];
const [CHARACTER_PX, SMALL_CHARACTER_PX] = [7.3, 6.1];
const MOST_CHARACTERS = 34;
// A value with more users than this, such as an attention mask, is drawn as one line with branches.
const MOST_SEPARATE_USERS = 3;

export const shortened = (text, most = MOST_CHARACTERS) =>
  text.length > most ? `…${text.slice(1 - most)}` : text;

function boxSize(item) {
  const title = CHARACTER_PX * shortened(titleOf(item)).length;
  if (item.kind === "input" || item.kind === "output") return { width: title + 24, height: 22 };
  if (item.kind === "group") {
    const tag = SMALL_CHARACTER_PX * (item.subgraph?.length ?? 0);
    return { width: Math.max(title + 44, 160 + tag), height: 42 };
  }
  const subtitle = SMALL_CHARACTER_PX * (shortened(subtitleOf(item)).length + 10);
  return { width: Math.max(title, subtitle) + 18, height: 36 };
}

function shapeLabel(values) {
  const texts = [...new Set(values.map(({ shape, dtype }) => shape ?? dtype ?? ""))];
  const first = texts[0].length > 26 ? `${texts[0].slice(0, 25)}…` : texts[0];
  return first.replaceAll(", ", ",") + (texts.length > 1 ? ` +${texts.length - 1}` : "");
}

/**
 * Returns a function that gives the size of a tree's picture and its `parts`, outermost first. A part has its
 * bounds, and is either an `item` or a line with its `points` and the `links` that it stands for.
 */
export function drawingLayout(dagre) {
  const solved = new Map();

  function solve(nodes, edges) {
    const key = JSON.stringify([nodes, edges]);
    if (!solved.has(key)) {
      dagre(nodes, edges, { ...SPACING }, {});
      solved.set(key, { nodes, edges });
    }
    return solved.get(key);
  }

  function arrange(item) {
    if (!item.isOpen) return { item, ...boxSize(item) };
    const children = item.children.map(arrange);
    const { nodes, edges, routes, ports } = layoutProblem(item, children);
    const solution = solve(nodes, edges);
    const inner = { item, children, routes, ports, solution };
    return { ...inner, ...frameOf(inner) };
  }

  return (root) => {
    const [arranged, parts] = [arrange(root), []];
    placeParts(arranged, 0, 0, parts);
    return { width: arranged.width, height: arranged.height, parts };
  };
}

/** dagre's input for one group. Its nodes are the children, and points for the ports. */
function layoutProblem(group, children) {
  const nodes = children.map(({ width, height }, n) => ({ v: `${n}`, width, height }));
  const numbers = new Map(group.children.map((child, n) => [child, n]));
  const [edges, edgeNumbers, routes] = [[], new Map(), []];
  const ports = { in: new Map(), out: new Map() };
  const point = () => nodes.push({ v: `${nodes.length}`, width: 1, height: 1 }) - 1;

  function port(side, source) {
    if (!ports[side].has(source)) ports[side].set(source, point());
    return ports[side].get(source);
  }

  function edgeBetween(from, to) {
    const key = `${from} ${to}`;
    if (!edgeNumbers.has(key)) edgeNumbers.set(key, edges.push({ v: `${from}`, w: `${to}` }) - 1);
    return edgeNumbers.get(key);
  }

  const inner = [...group.links.values()].filter(({ from, to }) => from && to);
  const [leaving, entering] = ["from", "to"].map((end) => Map.groupBy(inner, (link) => link[end]));
  for (const links of Map.groupBy(group.links.values(), (link) => link.source).values()) {
    const from = links[0].from ? numbers.get(links[0].from) : port("in", links[0].source);
    const users = links.flatMap(({ to }) => to ?? []).sort((a, b) => numbers.get(a) - numbers.get(b));
    // Users on a path from the first to the last are already in the rows between them. So they need no edges
    // in the layout, and branch off the line to the last one.
    const hasMany = users.length > MOST_SEPARATE_USERS;
    const after = hasMany && reachable(users[0], leaving, "to");
    const before = hasMany && reachable(users.at(-1), entering, "from");
    const branches = links.filter(({ to }) => hasMany && after.has(to) && before.has(to));
    for (const link of links) {
      const to = link.to ? numbers.get(link.to) : port("out", link.source);
      const isBranch = branches.includes(link);
      routes.push({
        from,
        to,
        isBranch,
        links: link.to === users.at(-1) ? [link, ...branches] : [link],
        edge: edgeBetween(from, isBranch ? numbers.get(users.at(-1)) : to),
        // A value that enters or leaves a group has its label outside it.
        isLabelled: !isBranch && Boolean(link.from && link.to),
      });
    }
  }
  for (const [edge, each] of Map.groupBy(routes, ({ edge }) => edge)) {
    const labelled = each.filter(({ isLabelled }) => isLabelled);
    if (!labelled.length) continue;
    const label = (labelled[0].label = shapeLabel(labelled.flatMap(({ links }) => links[0].values)));
    const size = { width: SMALL_CHARACTER_PX * label.length, height: LABEL_HEIGHT };
    Object.assign(edges[edge], size, { labelpos: "r", labeloffset: 7 });
  }
  // Heavy edges to a common point keep the ports in the first and the last row.
  for (const [side, each] of Object.entries(ports)) {
    const anchor = each.size > 1 && `${point()}`;
    for (const n of anchor ? each.values() : [])
      edges.push({ ...(side === "in" ? { v: anchor, w: `${n}` } : { v: `${n}`, w: anchor }), weight: 64 });
  }
  return { nodes, edges, routes, ports };
}

/** The items that one or more links lead to from `start`, by their `end`. */
function reachable(start, linksOf, end) {
  const found = new Set([start]);
  for (const item of found) for (const link of linksOf.get(item) ?? []) found.add(link[end]);
  found.delete(start);
  return found;
}

/** The size of an unfolded group, and the shift from dagre's coordinates to its top left corner. */
function frameOf({ item, children, routes, ports, solution }) {
  const boxes = [
    ...solution.nodes.slice(0, children.length),
    ...[...ports.in.values(), ...ports.out.values()].map((n) => solution.nodes[n]),
    ...routes.flatMap(({ edge }) => solution.edges[edge].points),
    ...routes.filter(({ label }) => label).map(({ edge }) => solution.edges[edge]),
  ];
  const { left, top, right, bottom } = boundsOf(boxes);
  const header = CHARACTER_PX * shortened(titleOf(item)).length + (item.subgraph ? 150 : 100);
  const width = Math.max(right - left + 2 * GROUP_PADDING, item.parent ? header : 0);
  const [above, below] = [ports.in.size ? 0 : 8, ports.out.size ? 2 : GROUP_PADDING];
  const shift = { x: (width - left - right) / 2, y: (item.parent ? GROUP_HEADER : 0) + above - top };
  return { width, height: bottom + shift.y + below, shift };
}

/** The bounds of points, or of boxes that are given by their centres. */
export function boundsOf(boxes) {
  const bounds = { left: Infinity, top: Infinity, right: -Infinity, bottom: -Infinity };
  for (const { x, y, width = 0, height = 0 } of boxes) {
    bounds.left = Math.min(bounds.left, x - width / 2);
    bounds.right = Math.max(bounds.right, x + width / 2);
    bounds.top = Math.min(bounds.top, y - height / 2);
    bounds.bottom = Math.max(bounds.bottom, y + height / 2);
  }
  return bounds;
}

function placeParts(arranged, left, top, parts) {
  const { item, width, height, children, routes, solution, shift } = arranged;
  const [right, bottom] = [left + width, top + height];
  if (item.parent) parts.push({ item, left, top, right, bottom });
  if (!children) return;
  const moved = ({ x, y }) => ({ x: x + left + shift.x, y: y + top + shift.y });
  const centres = solution.nodes.map(moved);
  children.forEach((child, n) =>
    placeParts(child, centres[n].x - child.width / 2, centres[n].y - child.height / 2, parts),
  );

  /** The points at which a line leaves or enters one of dagre's nodes, from the top down. */
  function ends(n, side, source, towards) {
    const [child, { x, y }] = [children[n], centres[n]];
    if (!child) return (side === "out" ? [top, y] : [y, bottom]).map((each) => ({ x, y: each }));
    const border = y + ((side === "out" ? 1 : -1) * child.height) / 2;
    if (!child.children) {
      const reach = Math.max(child.width / 2 - 14, 0);
      return [{ x: Math.min(Math.max(towards.x, x - reach), x + reach), y: border }];
    }
    const portX = child.solution.nodes[child.ports[side].get(source)].x;
    return [{ x: x - child.width / 2 + child.shift.x + portX, y: border }];
  }

  // A line runs straight through a row of boxes, so that it doesn't cut the corner of a tall one.
  const rowHeights = new Map();
  children.forEach(({ height }, n) => {
    const row = Math.round(centres[n].y);
    rowHeights.set(row, Math.max(height, rowHeights.get(row) ?? 0));
  });
  const reachAt = (y) => (rowHeights.get(Math.round(y)) ?? 0) / 2;
  const through = ({ x, y }) => [-1, 1].map((sign) => ({ x, y: y + sign * reachAt(y) }));

  const lines = new Map();
  for (const { from, to, links, label, edge, isBranch } of routes) {
    const { source } = links[0];
    const rowTop = centres[to].y - reachAt(centres[to].y);
    const along = solution.edges[edge].points.slice(1, -1).map(moved);
    const fork = isBranch && along.findLast(({ y }) => y < rowTop);
    const [start, end] = [ends(from, "out", source, along[0]), ends(to, "in", source, fork || along.at(-1))];
    const rowBottom = { x: start.at(-1).x, y: centres[from].y + reachAt(centres[from].y) };
    const upper = fork ? [fork] : [...start, rowBottom, ...along.flatMap(through)];
    const points = [...upper, { x: end[0].x, y: rowTop }, ...end];
    // Values that go between the same two boxes are drawn as one line.
    const key = `${edge} ${to} ${points[0].x} ${end[0].x}`;
    if (!lines.has(key)) {
      const labelBox = label ? [{ ...solution.edges[edge], ...moved(solution.edges[edge]) }] : [];
      const hasArrow = Boolean(children[to]) && !children[to].children;
      const line = { points, links: [], hasArrow, label: label && { text: label, ...labelBox[0] } };
      lines.set(key, { ...line, ...boundsOf([...points, ...labelBox]) });
    }
    lines.get(key).links.push(...links);
  }
  parts.push(...lines.values());
}
