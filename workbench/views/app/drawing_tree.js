// The tree of a drawn graph. Its items are boxes and the groups that fold them: see views/drawing/groups.py.

const [BOXES_AT_FIRST, LEAST_SHARE_UNFOLDED] = [16, 0.1];

/**
 * Links up a graph's document. Each group gets the `links` that are drawn directly inside it. An edge that
 * leaves or enters a group has a link in that group too, whose `from` or `to` is null for the group's border.
 */
export function drawingTree(graph) {
  const [boxes, groups] = [[], []];

  function item(given, parent) {
    const place = { parent, depth: parent ? parent.depth + 1 : 0 };
    if (typeof given === "number") {
      const box = { ...graph.boxes[given], ...place, position: given };
      box.nodes = box.kind === "node" ? [box] : [];
      return (boxes[given] = box);
    }
    const group = { ...given, ...place, kind: "group", isOpen: false, links: new Map() };
    groups.push(group);
    group.children = given.children.map((child) => item(child, group));
    group.nodes = group.children.flatMap((child) => child.nodes);
    return group;
  }

  const root = item(graph.root, null);
  const numbers = new Map([...boxes, ...groups].map((each, n) => [each, n]));

  function link({ links }, from, to, [source, target, value]) {
    const key = `${source} ${numbers.get(from)} ${numbers.get(to)}`;
    if (!links.has(key)) links.set(key, { source, from, to, values: [], targets: [] });
    links.get(key).values.push(graph.values[value]);
    links.get(key).targets.push(boxes[target]);
  }

  for (const edge of graph.edges) {
    let [from, to] = [boxes[edge[0]], boxes[edge[1]]];
    while (from.parent !== to.parent) {
      if (from.depth >= to.depth) {
        link(from.parent, from, null, edge);
        from = from.parent;
      } else {
        link(to.parent, null, to, edge);
        to = to.parent;
      }
    }
    link(from.parent, from, to, edge);
  }
  const tree = { ...graph, root, boxes, groups };
  foldAsAtFirst(tree);
  return tree;
}

/** Unfolds the large groups, from the outside in, while the picture stays small. Equal blocks stay folded. */
export function foldAsAtFirst({ root, groups }) {
  for (const group of groups) group.isOpen = group === root;
  let shown = root.children.length;
  const bySize = (a, b) => a.depth - b.depth || b.nodes.length - a.nodes.length;
  for (const group of groups.slice(1).sort(bySize)) {
    const isLarge = group.nodes.length >= LEAST_SHARE_UNFOLDED * root.nodes.length;
    const isWanted = isLarge && group.parent.isOpen && !group.repeats && !group.has_equals;
    const isAlone = group.parent.children.every((child) => child === group || !child.nodes.length);
    if (!isWanted || (!isAlone && shown + group.children.length - 1 > BOXES_AT_FIRST)) continue;
    group.isOpen = true;
    shown += group.children.length - 1;
  }
}

/** The groups around an item, innermost first. */
export const groupsAround = (item) => (item.parent ? [item.parent, ...groupsAround(item.parent)] : []);

/** The item itself if it is drawn, and otherwise the folded group that hides it. */
export const drawnAs = (item) => groupsAround(item).findLast((group) => !group.isOpen) ?? item;

/** The sum of the nodes' costs, or null if one of them is unknown. */
export function costOf(item, costs) {
  if (!costs || !item.nodes.length) return null;
  let sum = 0;
  for (const { position } of item.nodes) {
    if (costs[position] === null) return null;
    sum += costs[position];
  }
  return sum;
}

export function titleOf(item) {
  if (item.kind === "group") return item.repeats ? `${item.title} ×${item.repeats}` : item.title;
  return item.target ?? item.name;
}

/** A node's module, without the part that the groups around it show, or else the node's name. */
export function subtitleOf(box) {
  const outer = groupsAround(box).find((group) => group.module)?.module;
  if (!box.module || box.module === outer) return box.name;
  return outer && box.module.startsWith(`${outer}.`) ? box.module.slice(outer.length + 1) : box.module;
}

export const valueText = ({ dtype, shape }) => `${dtype ?? ""}${shape ?? ""}`;
