// Draws the source with each line's costs beside it: see views/pages/source.py.
import { button, fill, fixOf, h, menu, quiet, reveal } from "./dom.js";
import { coloured } from "./listing.js";
import { locationOf, snippetOf } from "./selection.js";
import { swatch } from "./table.js";

export async function annotatedSourceBlock({ columns, files, hasCalls, withoutLine }, context) {
  const { host, scope, selection, colours } = context;
  const runIndex = await host.document(scope.index);
  const drawnRows = new Map();
  const details = h("div.wb-line-details");
  let [cellsKey, seen, marked] = ["cells", null, null];

  function figures(annotation) {
    return (annotation?.[cellsKey] ?? columns.map(() => ["", 0])).map(([text, share], n) =>
      h(
        `span.wb-figure.wb-of-${columns[n].kind}`,
        {
          style: share && `--share: ${100 * share}%`,
          title: share && `${columns[n].about}: ${(100 * share).toFixed(1)}% of all`,
        },
        text,
      ),
    );
  }

  function lineRow(file, { number, text, spans, gap }) {
    const name = file.functions[number];
    const annotation = file.lines[number];
    const cells = h("span.wb-figures", {}, figures(annotation));
    cells.classList.toggle("wb-blank", !annotation?.cells.some(([each]) => each));
    const marks = annotation?.marks.map(({ label, details: texts }) =>
      h("span.wb-mark", { title: texts.join("\n") }, label),
    );
    const code =
      text === undefined
        ? h("span.wb-quiet", { title: runIndex.noSource }, "(no source)")
        : coloured(text, spans);
    const row = h(
      `div.wb-source-line${annotation ? ".wb-selectable" : ""}`,
      { onclick: () => annotation && getSelection().isCollapsed && choose(file.file, number) },
      cells,
      h("span.wb-gutter", {}, String(number)),
      h("span.wb-text", {}, code, marks),
    );
    drawnRows.set(
      `${number} ${file.file}`,
      Object.assign(row, { cells, annotation, file: file.file, number }),
    );
    return [(name || gap) && h("div.wb-source-gap", {}, name ?? "⋯"), row];
  }

  function section(file) {
    const draw = () => {
      if (fold.children.length > 1) return;
      fold.append(
        h(
          "div",
          {},
          linesOfFile(runIndex, file).map((line) => lineRow(file, line)),
        ),
      );
    };
    const marks = Object.values(file.lines).flatMap((line) => line.marks);
    const about = [file.about, ...new Set(marks.map(({ label }) => label.split(" ×")[0]))].filter(Boolean);
    const title = h(
      "summary",
      { title: file.file },
      h("b", {}, titleOfFile(runIndex, file.file)),
      " ",
      h("span.wb-quiet", {}, about.join(" · ")),
    );
    const fold = h("details", { ontoggle: draw }, title);
    fold.show = () => {
      fold.open = true;
      draw();
    };
    return fold;
  }

  function choose(file, line) {
    const selects = files.find((each) => each.file === file)?.lines[line]?.selects;
    selection.set({ ...scope, ...selects, backend: selection.current?.backend, file, line }, element);
  }

  function onkeydown(event) {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const rows = [...box.querySelectorAll("details[open] .wb-source-line.wb-selectable")];
    const next = step && rows[rows.indexOf(marked) + step];
    if (!next) return;
    event.preventDefault();
    choose(next.file, next.number);
  }

  function calledLine({ file, line, text }) {
    const snippet = snippetOf(runIndex, file, line);
    return h(
      "button.wb-cost",
      { type: "button", onclick: () => choose(file, line) },
      h("b", {}, text),
      h("span.wb-gutter", {}, locationOf(runIndex, { file, line })),
      h("code", {}, snippet?.lines[line - snippet.first].trim()),
    );
  }

  function describeLine({ notes, findings, calls, modules }, selected) {
    const { subgraphInfo } = selected;
    const links = [
      subgraphInfo?.graph && button("Show the code", () => context.goTo("Graphs", ".wb-code")),
      subgraphInfo?.costs.length > 0 && button("Show in the trace", () => context.goTo("Trace")),
    ].filter(Boolean);
    return [
      findings.map(({ severity, message, fix }) =>
        h(`div.wb-finding.wb-${severity}`, {}, h("p", {}, message), ...fixOf(fix)),
      ),
      notes.map((text) => h("p", {}, text)),
      quiet(modules),
      calls.length > 0 && [
        quiet(`The costliest lines that it calls (${calls[0].under})`),
        calls.map(calledLine),
      ],
      links.length > 0 && h("div.wb-controls", {}, links),
    ];
  }

  const sections = files.map(section);
  const heads = columns.map(({ title, about }) =>
    h("span.wb-figure", { title: about }, swatch(colours.get(title)), title),
  );
  const box = h(
    "div.wb-annotated",
    { tabindex: 0, role: "group", "aria-label": "Annotated source", onkeydown },
    columns.length > 0 && h("div.wb-source-head", {}, h("span.wb-figures", {}, heads)),
    withoutLine.some(([text]) => text) &&
      h(
        "div.wb-source-line.wb-without-line",
        {},
        h("span.wb-figures", {}, figures({ cells: withoutLine })),
        h("span.wb-text.wb-quiet", {}, " On no line, such as a backend's own work, or the weights"),
      ),
    sections,
  );
  const counting = menu(
    "Count",
    ["with the functions that a line calls", "only a line's own operations"],
    0,
    (n) => {
      cellsKey = ["cells", "ownCells"][n];
      for (const row of drawnRows.values()) fill(row.cells, figures(row.annotation));
    },
  );
  const element = h("div", {}, hasCalls && h("div.wb-controls", {}, counting), box);
  const firstOfLibrary = files.findIndex((file) => !file.isOwn);
  files.forEach((file, n) => (file.isOwn || n === firstOfLibrary) && sections[n].show());

  selection.watch(element, (selected) => {
    if (selected === seen) return;
    seen = selected;
    const hadFocus = details.contains(document.activeElement);
    marked?.classList.remove("wb-selected");
    details.remove();
    if (hadFocus) box.focus({ preventScroll: true });
    const isOurs = selected?.index === scope.index;
    if (isOurs) sections[files.findIndex(({ file }) => file === selected.file)]?.show();
    marked = isOurs ? drawnRows.get(`${selected.line} ${selected.file}`) : null;
    if (!marked) return;
    marked.classList.add("wb-selected");
    if (marked.annotation && fill(details, describeLine(marked.annotation, selected)).firstChild)
      marked.after(details);
    reveal(box, marked);
    if (details.isConnected && details.getBoundingClientRect().bottom > box.getBoundingClientRect().bottom)
      box.scrollTop +=
        marked.getBoundingClientRect().top - box.getBoundingClientRect().top - box.clientHeight / 4;
  });
  return element;
}

const titleOfFile = (runIndex, file) =>
  runIndex.sources.find((snippet) => snippet.file === file)?.title ?? file.split(/[\\/]/).slice(-2).join("/");

/** The stored functions that have an annotated line, and the annotated lines whose text isn't stored. */
function linesOfFile(runIndex, { file, lines }) {
  const numbers = Object.keys(lines).map(Number);
  const parts = new Set(
    numbers.map(
      (number) => snippetOf(runIndex, file, number) ?? { first: number, lines: [undefined], spans: [] },
    ),
  );
  return [...parts].flatMap(({ first, lines: texts, spans }, position) =>
    texts.map((text, n) => ({ number: first + n, text, spans: spans[n], gap: position > 0 && n === 0 })),
  );
}
