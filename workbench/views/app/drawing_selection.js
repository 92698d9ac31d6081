// Translates between the items of a drawn graph and the selection that all views share.
import { costOf, groupsAround } from "./drawing_tree.js";

/** What a click on these nodes selects. A selection lies in one subgraph, so the costliest one is taken. */
export function clickTargetOfNodes(nodes, tree, costs) {
  const costliest = (items) =>
    items.reduce((best, item) => ((costOf(item, costs) ?? 0) > (costOf(best, costs) ?? 0) ? item : best));
  const bySubgraph = [...Map.groupBy(nodes, (node) => node.subgraph).values()];
  const chosen = costliest(bySubgraph.map((each) => ({ nodes: each }))).nodes;
  const { subgraph } = chosen[0];
  const isWhole = chosen.length === tree.root.nodes.filter((node) => node.subgraph === subgraph).length;
  if (isWhole && chosen.length > 1) return { subgraph };
  return { subgraph, node: costliest(chosen).name, nodes: chosen.map((node) => node.name) };
}

/** The items that a selection stands for: its nodes, its whole subgraph, or the nodes of a fused kernel. */
export function selectedItems({ subgraph, nodes, op }, tree, kernels) {
  if (!subgraph)
    return kernels.filter(({ name }) => name === op).flatMap((k) => k.nodes.map((n) => tree.boxes[n]));
  if (!nodes) return tree.groups.filter((group) => group.subgraph === subgraph);
  const names = new Set(nodes);
  return tree.root.nodes.filter((node) => node.subgraph === subgraph && names.has(node.name));
}

/** The items, and the folded groups that hide any of them. */
export const withFoldedGroups = (items) =>
  new Set(items.flatMap((item) => [item, ...groupsAround(item).filter((group) => !group.isOpen)]));
