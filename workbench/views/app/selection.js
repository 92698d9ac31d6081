// The selection, which all views share. A click target is what a click on a row, bar or event selects: see
// views/click_targets.py.
import { isShown } from "./dom.js";

const PUBLISHED = ["run", "rank_id", "subgraph", "node", "nodes", "backend", "phase", "op", "file", "line"];

export class Selection {
  /** The selected click target with its other fields filled in, and its run's index as `runIndex`. */
  current = null;
  #watchers = new Map();
  #latestCall = 0;

  constructor(host) {
    this.host = host;
  }

  /** Calls `update` whenever the selection or the theme may have changed, if `element` is visible. */
  watch(element, update) {
    this.#watchers.set(element, update);
  }

  forget(container) {
    for (const element of this.#watchers.keys())
      if (container.contains(element)) this.#watchers.delete(element);
  }

  refresh() {
    for (const [element, update] of [...this.#watchers]) if (isShown(element)) update(this.current);
  }

  /** `origin` is the block that was clicked. A selection that came from the host isn't sent back to it. */
  async set(target, origin = null, { isFromHost = false } = {}) {
    const call = ++this.#latestCall;
    const runIndex = target && (await this.host.document(target.index));
    if (call !== this.#latestCall) return;
    this.current = target && { ...completed(target, runIndex, this.current), runIndex, origin };
    if (!isFromHost)
      this.host.publish?.(Object.fromEntries(PUBLISHED.map((key) => [key, this.current?.[key] ?? null])));
    this.refresh();
  }
}

function completed(given, runIndex, earlier) {
  const target = Object.fromEntries(Object.entries(given).filter(([, value]) => value != null));
  if (target.node) target.nodes ??= [target.node];
  const isNamed = (node) => target.nodes?.includes(node.node);
  const isOnLine = (node) => target.file && node.file === target.file && node.line === target.line;
  const isMeant = (node) =>
    target.nodes ? isNamed(node) : isOnLine(node) && (node.module ?? "").startsWith(target.module ?? "");
  const candidates = runIndex.subgraphs.filter((each) =>
    target.subgraph ? each.subgraph === target.subgraph : each.nodes.some(isMeant),
  );
  const subgraphInfo = candidates.find((each) => each.subgraph === earlier?.subgraph) ?? candidates[0];
  const nodes = subgraphInfo?.nodes.filter(isMeant) ?? [];
  const node = nodes.find((each) => each.node === target.node) ?? nodes.find(isOnLine) ?? nodes[0];
  // For a whole subgraph or step, the source line to show is its costliest one.
  const isWhole = !target.nodes && !target.file && !target.op;
  const costliest =
    isWhole && (lineCosts(runIndex, target).lines[0] ?? subgraphInfo?.nodes.find((each) => each.file));
  const { file, line } = target.file ? target : node || costliest || {};
  return {
    ...target,
    subgraphInfo,
    isWhole,
    subgraph: subgraphInfo?.subgraph,
    node: node?.node,
    nodes: node && nodes.map((each) => each.node),
    module: target.module ?? node?.module,
    file,
    line,
  };
}

/**
 * The traced time of each line, costliest first. It uses the selected backend if that has any lines, and
 * otherwise the first backend that does.
 */
export function lineCosts(runIndex, { subgraph, backend, phase }) {
  const rows = runIndex.subgraphs
    .filter((subgraphInfo) => !subgraph || subgraphInfo.subgraph === subgraph)
    .flatMap((subgraphInfo) => subgraphInfo.costs)
    .filter((row) => !phase || row.phase === phase);
  const under = rows.some((row) => row.backend === backend) ? backend : rows[0]?.backend;
  const lines = new Map();
  for (const { file, line, time_us } of rows.filter((row) => row.backend === under)) {
    const key = `${line} ${file}`;
    lines.set(key, { file, line, time_us: time_us + (lines.get(key)?.time_us ?? 0) });
  }
  return { backend: under, lines: [...lines.values()].sort((a, b) => b.time_us - a.time_us) };
}

export function isSelected(target, selected) {
  if (!target || !selected) return false;
  if (target.op)
    return (
      Boolean(selected.op) && (matchesName(target.op, selected.op) || matchesName(selected.op, target.op))
    );
  if (target.phase && selected.phase && target.phase !== selected.phase) return false;
  // Another run numbers its subgraphs and nodes differently, so only modules can be matched.
  if (target.index !== selected.index) return Boolean(target.module) && target.module === selected.module;
  if (!target.subgraph)
    return Boolean(target.file) && target.file === selected.file && target.line === selected.line;
  if (target.subgraph !== (target.folded ? selected.subgraphInfo?.measured_as : selected.subgraph))
    return false;
  return !target.nodes || !selected.nodes || target.nodes.some((name) => selected.nodes.includes(name));
}

/**
 * A diff writes `*` for the generated part of a name. In a C++ name, recognised by its brackets, `*` is a
 * pointer and not a wildcard.
 */
function matchesName(name, pattern) {
  if (name === pattern || !/^[^<(]*\*/.test(pattern)) return name === pattern;
  let position = 0;
  return pattern.split("*").every((part) => {
    const found = name.indexOf(part, position);
    position = found + part.length;
    return found >= 0;
  });
}

export function snippetOf(runIndex, file, line) {
  return runIndex.sources.find((s) => s.file === file && line >= s.first && line < s.first + s.lines.length);
}

export function locationOf(runIndex, { file, line }) {
  if (!file) return file;
  const snippet = runIndex.sources.find((each) => each.file === file);
  return `${snippet?.beforeLine ?? `${file.split(/[\\/]/).slice(-2).join("/")}:`}${line}`;
}

export function describe(selected) {
  const { subgraphInfo, nodes, op, phase, runIndex } = selected;
  const named = nodes && nodes.slice(0, 4).join(", ") + (nodes.length > 4 ? ", …" : "");
  const whole = !subgraphInfo && selected.isWhole && selected.backend && `the step under ${selected.backend}`;
  return [
    op,
    whole,
    subgraphInfo && `${subgraphInfo.subgraph} ${subgraphInfo.label}`,
    named,
    phase,
    locationOf(runIndex, selected),
  ]
    .filter(Boolean)
    .join(" · ");
}
