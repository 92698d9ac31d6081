// Draws a memory timeline, and a table of the blocks that are alive at the chosen moment.
import { chartBlock } from "./chart.js";
import { button, fill, h } from "./dom.js";
import { tableBlock } from "./table.js";
import { counted, size } from "./units.js";

export async function memoryTimelineBlock(block, context) {
  const history = await context.host.document(block.address);
  const [{ x, customdata: positions }] = block.figure.data;
  const atPeak = Math.max(positions.indexOf(history.peak), 0);
  let moment = atPeak;
  const line = { color: "#d55e00", width: 1.5 };
  const chart = chartBlock(block, context, {
    onclick: (points) => show((points.find((point) => point.curveNumber === 0) ?? points[0]).pointIndex),
    shapes: () => [{ type: "line", x0: x[moment], x1: x[moment], yref: "paper", y0: 0, y1: 1, line }],
  });
  const oninput = () => show(slider.valueAsNumber);
  const slider = h("input", {
    type: "range",
    min: 0,
    max: positions.length - 1,
    "aria-label": "Moment",
    oninput,
  });
  const [title, owners] = [h("h3", { "aria-live": "polite" }), h("div")];

  function show(chosen) {
    slider.value = moment = chosen;
    const alive = aliveAt(history, positions[moment]);
    const [bytes, blocks] = ["bytes", "blocks"].map((key) => alive.reduce((sum, row) => sum + row[key], 0));
    fill(
      title,
      `Alive at ${moment === atPeak ? "the peak" : "this moment"}: ${size(bytes)} in ${counted(blocks, "block")}`,
    );
    context.selection.forget(owners);
    fill(owners, alive.length > 0 && tableBlock(aliveTable(alive, history.owners), context));
    chart.draw();
  }

  show(atPeak);
  const hint = h("span.wb-quiet", {}, "Click a moment in the chart, or slide to it.");
  return h(
    "div.wb-memory-timeline",
    {},
    chart,
    title,
    h(
      "div.wb-controls",
      {},
      slider,
      button("Peak", () => show(atPeak)),
      hint,
    ),
    owners,
  );
}

/** Mirrors analysis.memory.alive: a block is alive if its latest event so far is an allocation. */
function aliveAt({ allocation, size: sizes, owner }, position) {
  const last = new Map();
  for (let n = 0; n <= position; n++) last.set(allocation[n], n);
  const sums = new Map();
  for (const n of last.values()) {
    if (sizes[n] <= 0) continue;
    const { bytes, blocks } = sums.get(owner[n]) ?? { bytes: 0, blocks: 0 };
    sums.set(owner[n], { owner: owner[n], bytes: bytes + sizes[n], blocks: blocks + 1 });
  }
  return [...sums.values()].sort((a, b) => b.bytes - a.bytes);
}

function aliveTable(alive, owners) {
  return {
    columns: [
      ...["Size", "Blocks"].map((title) => ({ title, numeric: true, sorts: true })),
      ...owners.columns,
    ],
    rows: alive.map((row) => [
      size(row.bytes),
      row.blocks.toLocaleString("en-US"),
      ...owners.rows[row.owner],
    ]),
    values: alive.map((row) => [row.bytes, row.blocks]),
    clickTargets: alive.map((row) => owners.clickTargets[row.owner]),
  };
}
