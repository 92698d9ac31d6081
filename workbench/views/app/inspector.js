// The panel that describes the selection and shows its source. It opens under the block that was clicked.
import { button, fill, h, quiet } from "./dom.js";
import { coloured, listing } from "./listing.js";
import { describe, lineCosts, locationOf, snippetOf } from "./selection.js";
import { duration } from "./units.js";

const LINES_AROUND = 3;
const COSTLIEST_LINES = 5;

export function inspector(context) {
  const element = h("section.wb-inspector", { "aria-label": "Selection" });
  let shown = null;
  return (selected) => {
    if (selected === shown) return;
    shown = selected;
    if (!selected) return element.remove();
    const hadFocus = element.contains(document.activeElement);
    fill(element, contents(selected, context));
    if (hadFocus) element.querySelector("[aria-current]")?.focus();
    if (!selected.origin?.dataset.inspects || selected.origin.nextSibling === element) return;
    selected.origin.after(element);
    element.scrollIntoView({ block: "nearest" });
  };
}

function contents(selected, { selection, scope, tabs, goTo }) {
  const { runIndex, subgraphInfo, file, line } = selected;
  const isOwn = selected.index === scope?.index;
  const links = [
    isOwn &&
      subgraphInfo?.graph &&
      tabs.includes("Graphs") &&
      button("Show the code", () => goTo("Graphs", ".wb-code")),
    isOwn &&
      (subgraphInfo?.costs.length > 0 || selected.op) &&
      tabs.includes("Trace") &&
      button("Show in the trace", () => goTo("Trace")),
    isOwn && file && tabs.includes("Source") && button("Show the source", () => goTo("Source")),
    button("✕", () => selection.set(null), { "aria-label": "Clear the selection" }),
  ];
  const costs = (subgraphInfo || selected.isWhole) && costliest(selected, selection);
  return [
    h("header", {}, h("strong", {}, describe(selected)), h("span.wb-controls", {}, links)),
    quiet(selected.about),
    subgraphInfo && quiet(timesOf(subgraphInfo, selected.phase)),
    h("div.wb-panes", {}, file && h("div", {}, excerpt(runIndex, file, line)), costs),
  ];
}

function timesOf({ times, reason }, phase) {
  const phases = [...new Set(times.map((row) => row.phase))].filter((each) => !phase || each === phase);
  const format = (row) => `${row.backend} ${row.text}${row.error ? ` (${row.error})` : ""}`;
  const sentences = phases.map(
    (each) =>
      `One ${each} call: ${times
        .filter((row) => row.phase === each)
        .map(format)
        .join(", ")}.`,
  );
  return sentences.join(" ") || reason;
}

function excerpt(runIndex, file, line) {
  const snippet = snippetOf(runIndex, file, line);
  if (!snippet) return quiet(runIndex.noSource);
  const rows = snippet.lines
    .map((text, n) => ({ text, spans: snippet.spans[n], number: snippet.first + n }))
    .filter((row) => Math.abs(row.number - line) <= LINES_AROUND);
  const element = listing(rows, "Source");
  element.mark((row) => row.number === line);
  return [h("p.wb-quiet", { title: file }, locationOf(runIndex, { file, line })), element];
}

function costliest(selected, selection) {
  const { runIndex, run, rank_id, index, subgraph, phase } = selected;
  const { backend, lines } = lineCosts(runIndex, selected);
  const rows = lines.slice(0, COSTLIEST_LINES).map(({ file, line, time_us }) => {
    const snippet = snippetOf(runIndex, file, line);
    const code =
      snippet && coloured(snippet.lines[line - snippet.first], snippet.spans[line - snippet.first]);
    const onclick = () =>
      selection.set({ run, rank_id, index, subgraph, phase, backend: selected.backend, file, line });
    const place = locationOf(runIndex, { file, line });
    const attributes = {
      type: "button",
      onclick,
      title: place,
      "aria-current": file === selected.file && line === selected.line,
    };
    return h(
      "button.wb-cost",
      attributes,
      h("b", {}, duration(time_us)),
      h("span.wb-gutter", {}, String(line)),
      h("code", {}, code ?? place),
    );
  });
  if (!rows.length)
    return (
      selected.isWhole && quiet("The trace has no time for these lines, so the costliest one is unknown.")
    );
  return h("div", {}, quiet(`Costliest lines, traced under ${backend}`), rows);
}
