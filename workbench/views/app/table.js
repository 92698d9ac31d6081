// A table whose rows can be sorted, filtered and selected. Rows are drawn as the user scrolls to them.
import { fill, h, quiet, reveal, searchBox } from "./dom.js";
import { isSelected } from "./selection.js";

const ROWS_AT_A_TIME = 60;
const FEWEST_TO_FILTER = 16;

export function swatch(colour) {
  return colour && h("span.wb-swatch", { style: `background: ${colour}` });
}

/** Lets a long name wrap after a dot, underscore or slash. */
const breakable = (text) => text.split(/(?<=[a-z][._/])(?=[a-z])/).map((part) => [part, h("wbr")]);

export function tableBlock({ columns, rows, values, clickTargets, links }, context) {
  const { selection, scope, colours } = context;
  const scoped = clickTargets.map((clickTarget) => clickTarget && scope && { ...scope, ...clickTarget });
  let [order, sorting, words, seen] = [[], null, [], null];
  const body = h("tbody", {
    onclick: ({ target }) => getSelection().isCollapsed && choose(target.closest("tr")),
    onkeydown,
  });
  const heads = columns.map(({ title, numeric, sorts }, n) => {
    const label = [swatch(colours.get(title)), title];
    const sorter =
      sorts && rows.length > 2 && h("button", { type: "button", onclick: () => sortBy(n) }, label);
    return h(numeric ? "th.wb-number" : "th", { scope: "col" }, sorter || label);
  });
  if (links) heads.push(h("th", { scope: "col" }, "Details"));
  const onscroll = () =>
    box.scrollTop + 2 * box.clientHeight > box.scrollHeight && drawUpTo(body.rows.length + ROWS_AT_A_TIME);
  const box = h("div.wb-rows", { onscroll }, h("table", {}, h("thead", {}, h("tr", {}, heads)), body));
  const filter = searchBox(`Filter ${rows.length.toLocaleString("en-US")} rows`, ({ target }) => {
    words = target.value.toLowerCase().split(/\s+/);
    arrange();
  });
  const nothing = quiet("No row matches.");
  const element = h(
    "div.wb-table",
    { "data-inspects": true },
    rows.length >= FEWEST_TO_FILTER && filter,
    box,
    nothing,
  );

  function cell(text, n) {
    const { title, numeric } = columns[n];
    const isShort = text.split("\n").every((line) => line.length < 24);
    const kind = numeric ? ".wb-number" : isShort ? ".wb-short" : text.length > 45 ? ".wb-long" : "";
    const verdict = title === "Verdict" && /^[a-z]+$/.test(text) ? `.wb-${text}` : "";
    return h(
      `td${kind}${verdict}`,
      {},
      ["Backend", "Variant", "Candidate"].includes(title) && swatch(colours.get(text)),
      isShort ? text : breakable(text),
    );
  }

  function linkCell({ text, label, address }) {
    const attributes = { type: "button", "aria-label": label, onclick: () => context.open(address) };
    return h("td.wb-short", {}, address ? h("button.wb-link", attributes, text) : h("span.wb-quiet", {}, text));
  }

  function drawUpTo(count) {
    for (const n of order.slice(body.rows.length, count)) {
      const row = h(scoped[n] ? "tr.wb-selectable" : "tr", { tabindex: scoped[n] && -1 }, rows[n].map(cell));
      if (links) row.append(linkCell(links[n]));
      row.classList.toggle("wb-selected", isSelected(scoped[n], selection.current));
      body.append(row);
    }
  }

  function arrange() {
    const holds = (n, word) =>
      [...rows[n], clickTargets[n]?.op ?? ""].some((text) => text.toLowerCase().includes(word));
    order = [...rows.keys()].filter((n) => words.every((word) => holds(n, word)));
    if (sorting) order.sort(comparing(sorting));
    fill(body);
    box.scrollTop = 0;
    drawUpTo(ROWS_AT_A_TIME);
    body.querySelector(".wb-selectable")?.setAttribute("tabindex", 0);
    nothing.hidden = order.length > 0;
  }

  /** Missing values come last in both sort directions. */
  function comparing({ column, sign }) {
    if (!columns[column].numeric)
      return (a, b) => sign * rows[a][column].localeCompare(rows[b][column], "en", { numeric: true });
    const key = (n) => (values[n][column] === null ? Number.MAX_VALUE : sign * values[n][column]);
    return (a, b) => key(a) - key(b);
  }

  function sortBy(column) {
    sorting = { column, sign: sorting?.column === column ? -sorting.sign : columns[column].numeric ? -1 : 1 };
    heads.forEach((head) => head.removeAttribute("aria-sort"));
    heads[column].setAttribute("aria-sort", sorting.sign > 0 ? "ascending" : "descending");
    arrange();
  }

  function choose(row) {
    const clickTarget = scoped[order[row?.sectionRowIndex]];
    if (clickTarget) selection.set(clickTarget, element);
  }

  function onkeydown(event) {
    const selectable = [...body.querySelectorAll(".wb-selectable")];
    const next = selectable[selectable.indexOf(event.target) + { ArrowDown: 1, ArrowUp: -1 }[event.key]];
    if (next) next.focus();
    else if (event.key === "Enter" || event.key === " ") choose(event.target);
    else return;
    event.preventDefault();
  }

  selection.watch(element, (selected) => {
    if (selected === seen) return;
    seen = selected;
    const marks = order.map((n) => isSelected(scoped[n], selected));
    const first = marks.indexOf(true);
    drawUpTo(first + ROWS_AT_A_TIME);
    [...body.rows].forEach((row, n) => row.classList.toggle("wb-selected", marks[n]));
    if (first >= 0 && selected.origin !== element) reveal(box, body.rows[first]);
  });
  arrange();
  return element;
}
