// The one selection that all views share. A pick is what a row, bar or event stands for: see views/picks.py.
import { isShown } from "./dom.js";

const PUBLISHED = ["run", "rank_id", "subgraph", "node", "nodes", "backend", "phase", "op", "file", "line"];

export class Selection {
  /** A pick with all that follows from it, and its run's index as `known`. */
  current = null;
  #watchers = new Map();
  #turn = 0;

  constructor(host) {
    this.host = host;
  }

  /** Calls `update` whenever the selection or the theme may have changed, and `element` is in sight. */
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

  /** `origin` is the block in which it was picked. What came from the host must not go back to it. */
  async set(pick, origin = null, { isFromHost = false } = {}) {
    const turn = ++this.#turn;
    const known = pick && (await this.host.document(pick.index));
    if (turn !== this.#turn) return;
    this.current = pick && { ...completed(pick, known, this.current), known, origin };
    if (!isFromHost)
      this.host.publish?.(Object.fromEntries(PUBLISHED.map((key) => [key, this.current?.[key] ?? null])));
    this.refresh();
  }
}

function completed(given, known, earlier) {
  const pick = Object.fromEntries(Object.entries(given).filter(([, value]) => value != null));
  if (pick.node) pick.nodes ??= [pick.node];
  const isNamed = (node) => pick.nodes?.includes(node.node);
  const isOnLine = (node) => pick.file && node.file === pick.file && node.line === pick.line;
  const isMeant = (node) =>
    pick.nodes ? isNamed(node) : isOnLine(node) && (node.module ?? "").startsWith(pick.module ?? "");
  const holders = known.subgraphs.filter((each) =>
    pick.subgraph ? each.subgraph === pick.subgraph : each.nodes.some(isMeant),
  );
  const piece = holders.find((each) => each.subgraph === earlier?.subgraph) ?? holders[0];
  const nodes = piece?.nodes.filter(isMeant) ?? [];
  const node = nodes.find((each) => each.node === pick.node) ?? nodes.find(isOnLine) ?? nodes[0];
  // A piece, or a whole step, is shown by its costliest line.
  const isWhole = !pick.nodes && !pick.file && !pick.op;
  const costliest = isWhole && (lineCosts(known, pick).lines[0] ?? piece?.nodes.find((each) => each.file));
  const { file, line } = pick.file ? pick : node || costliest || {};
  return {
    ...pick,
    piece,
    isWhole,
    subgraph: piece?.subgraph,
    node: node?.node,
    nodes: node && nodes.map((each) => each.node),
    module: pick.module ?? node?.module,
    file,
    line,
  };
}

/** The traced time of each line, costliest first: under the picked backend if it has lines, else the first's. */
export function lineCosts(known, { subgraph, backend, phase }) {
  const rows = known.subgraphs
    .filter((piece) => !subgraph || piece.subgraph === subgraph)
    .flatMap((piece) => piece.costs)
    .filter((row) => !phase || row.phase === phase);
  const under = rows.some((row) => row.backend === backend) ? backend : rows[0]?.backend;
  const lines = new Map();
  for (const { file, line, time_us } of rows.filter((row) => row.backend === under)) {
    const key = `${line} ${file}`;
    lines.set(key, { file, line, time_us: time_us + (lines.get(key)?.time_us ?? 0) });
  }
  return { backend: under, lines: [...lines.values()].sort((a, b) => b.time_us - a.time_us) };
}

export function isSelected(pick, selected) {
  if (!pick || !selected) return false;
  if (pick.op)
    return Boolean(selected.op) && (isNamedBy(pick.op, selected.op) || isNamedBy(selected.op, pick.op));
  if (pick.phase && selected.phase && pick.phase !== selected.phase) return false;
  // Another run numbers its subgraphs and nodes in its own way.
  if (pick.index !== selected.index) return Boolean(pick.module) && pick.module === selected.module;
  if (!pick.subgraph) return Boolean(pick.file) && pick.file === selected.file && pick.line === selected.line;
  if (pick.subgraph !== (pick.folded ? selected.piece?.measured_as : selected.subgraph)) return false;
  return !pick.nodes || !selected.nodes || pick.nodes.some((name) => selected.nodes.includes(name));
}

/** A diff puts `*` for the generated part of a name. In C++ names, which have brackets, it is a pointer. */
function isNamedBy(name, pattern) {
  if (name === pattern || !/^[^<(]*\*/.test(pattern)) return name === pattern;
  let position = 0;
  return pattern.split("*").every((part) => {
    const found = name.indexOf(part, position);
    position = found + part.length;
    return found >= 0;
  });
}

export function stretchOf(known, file, line) {
  return known.sources.find((s) => s.file === file && line >= s.first && line < s.first + s.lines.length);
}

export function placeOf(known, { file, line }) {
  return file && `${stretchOf(known, file, line)?.title ?? file.split(/[\\/]/).slice(-2).join("/")}:${line}`;
}

export function describe(selected) {
  const { piece, nodes, op, phase, known } = selected;
  const named = nodes && nodes.slice(0, 4).join(", ") + (nodes.length > 4 ? ", …" : "");
  const whole = !piece && selected.isWhole && selected.backend && `the step under ${selected.backend}`;
  return [op, whole, piece && `${piece.subgraph} ${piece.label}`, named, phase, placeOf(known, selected)]
    .filter(Boolean)
    .join(" · ");
}
