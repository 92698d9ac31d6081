// The text under a drawn graph, which describes what the pointer or the keyboard is on.
import { h } from "./dom.js";
import { costOf, titleOf, valueText } from "./drawing_tree.js";
import { counted, duration, size } from "./units.js";

const MOST_LISTED = 3;

function firstFew(texts) {
  const rest = texts.length > MOST_LISTED ? ` and ${texts.length - MOST_LISTED} more` : "";
  return texts.slice(0, MOST_LISTED).join(", ") + rest;
}

const sizedValue = (value) =>
  valueText(value) + (value.size_bytes === null ? "" : ` (${size(value.size_bytes)})`);
const statusOf = (title, facts) => [h("b", {}, title), facts.filter(Boolean).join(" ")];

/** `look` has the chosen `backend` and `phase`, with their `times_us`, `allocated` bytes and `kernels`. */
export function partStatus({ item, kernel, links }, tree, look) {
  const nameAt = (position) => tree.boxes[position].name;
  if (kernel) {
    const fused = `${counted(kernel.nodes.length, "node")}: ${firstFew(kernel.nodes.map(nameAt))}`;
    return statusOf(kernel.name, [`This kernel takes ${duration(kernel.time_us)}, and fuses ${fused}.`]);
  }
  if (links) {
    const sources = new Set(links.map(({ source }) => nameAt(source)));
    const targets = new Set(links.flatMap((link) => link.targets.map(({ name }) => name)));
    const values = new Set(links.flatMap((link) => link.values.map(sizedValue)));
    return statusOf(`${firstFew([...sources])} → ${firstFew([...targets])}`, [firstFew([...values])]);
  }
  const [time_us, bytes] = [costOf(item, look.times_us), costOf(item, look.allocated)];
  const positions = new Set(item.nodes.map(({ position }) => position));
  const kernels = look.kernels.filter(({ nodes }) => nodes.some((n) => positions.has(n)));
  const costs = [
    time_us !== null && `takes ${duration(time_us)} under ${look.backend}`,
    bytes !== null && `allocates ${size(bytes)} under eager`,
  ].filter(Boolean);
  const cost = costs.length > 0 && `Its ${look.phase} ${costs.join(", and ")}.`;
  if (item.kind === "group")
    return statusOf(
      [item.repeats ? titleOf(item) : (item.module ?? item.title), item.subgraph].filter(Boolean).join(" · "),
      [
        `It has ${counted(item.nodes.length, "node")}${item.repeats ? ` in ${item.repeats} equal blocks` : ""}.`,
        cost,
        kernels.length > 0 && `It has nodes in ${counted(kernels.length, "fused kernel")}.`,
      ],
    );
  const end = item.kind === "output" ? 1 : 0;
  const values = new Set(tree.edges.filter((edge) => edge[end] === item.position).map((edge) => edge[2]));
  const weights = item.weights.map((n) => valueText(tree.values[n]));
  const shared = ({ name, time_us, nodes }) =>
    `${name} (${duration(time_us)}, shared by ${nodes.length} nodes)`;
  return statusOf([item.name, item.module, item.subgraph].filter(Boolean).join(" · "), [
    values.size > 0 && `Its value is ${firstFew([...values].map((n) => sizedValue(tree.values[n])))}.`,
    cost,
    kernels.length > 0 && `It is fused into ${firstFew(kernels.map(shared))}.`,
    weights.length > 0 && `Its weights are ${firstFew(weights)}.`,
  ]);
}
