// Draws lines of code, coloured by the spans from views/pages/listings.py.
import { h, reveal } from "./dom.js";

export function coloured(text, spans = []) {
  const parts = [];
  let done = 0;
  for (let n = 0; n < spans.length; n += 3) {
    parts.push(
      text.slice(done, spans[n]),
      h(`span.wb-${spans[n + 2]}`, {}, text.slice(spans[n], spans[n + 1])),
    );
    done = spans[n + 1];
  }
  return [...parts, text.slice(done)];
}

/**
 * A row has `text`. It may also have `spans`, a `number`, a `note`, a `kind`, and a `clickTarget`, which is
 * passed to `onselect`.
 */
export function listing(rows, label, onselect = null) {
  const hasNotes = rows.some((row) => row.note);
  const lines = rows.map((row) =>
    h(
      `div.wb-line${row.kind ? `.wb-${row.kind}` : ""}${row.clickTarget ? ".wb-selectable" : ""}`,
      {},
      h("span.wb-gutter", {}, String(row.number ?? "")),
      hasNotes && h("span.wb-gutter.wb-note", {}, row.note),
      h("span.wb-text", {}, coloured(row.text, row.spans)),
    ),
  );
  let [cursor, isNew] = [-1, true];
  const choose = (position) => {
    cursor = position;
    onselect(rows[position].clickTarget);
  };
  const onclick = ({ target }) => {
    const position = lines.indexOf(target.closest(".wb-line"));
    if (rows[position]?.clickTarget && getSelection().isCollapsed) choose(position);
  };
  const onkeydown = (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    let next = cursor + step;
    while (rows[next] && !rows[next].clickTarget) next += step;
    if (!rows[next]) return;
    event.preventDefault();
    choose(next);
  };
  const attributes = {
    tabindex: 0,
    role: "group",
    "aria-label": label,
    ...(onselect && { onclick, onkeydown }),
  };
  const element = h("div.wb-listing", attributes, h("div", {}, lines));
  element.mark = (isMarked) => {
    const marked = lines.map((line, n) => line.classList.toggle("wb-selected", Boolean(isMarked(rows[n]))));
    if (!marked[cursor]) cursor = marked.indexOf(true);
    // A new listing scrolls past the imports, to its first selectable line.
    const first = cursor < 0 && isNew ? rows.findIndex((row) => row.clickTarget) : cursor;
    if (first >= 0) reveal(element, lines[first]);
    isNew = false;
  };
  return element;
}

/** The rows of a unified diff from rows `a` to rows `b`, with three equal lines around each change. */
export function lineDiff(a, b) {
  const rows = [];
  let [i, j] = [0, 0];
  for (const [nextI, nextJ] of [...commonLines(a, b), [a.length, b.length]]) {
    for (; i < nextI; i++) rows.push({ ...a[i], kind: "removed", note: "−" });
    for (; j < nextJ; j++) rows.push({ ...b[j], kind: "added", note: "+" });
    if (j < b.length) rows.push({ ...b[j], kind: null, note: "" });
    [i, j] = [i + 1, j + 1];
  }
  const isNear = rows.map((_, n) => rows.slice(Math.max(n - 3, 0), n + 4).some((row) => row.kind));
  return rows.flatMap((row, n) =>
    isNear[n] ? row : n && !isNear[n - 1] ? [] : { text: "⋯", kind: "title" },
  );
}

/** A longest common subsequence, as pairs of positions. Indentation doesn't count. */
function commonLines(a, b) {
  const places = new Map();
  b.forEach(({ text }, j) =>
    (places.get(text.trim()) ?? places.set(text.trim(), []).get(text.trim())).unshift(j),
  );
  // In Hunt and Szymanski's algorithm, ends[k] is the chain of k + 1 common lines that ends earliest in b.
  const ends = [];
  a.forEach(({ text }, i) => {
    for (const j of places.get(text.trim()) ?? []) {
      let [low, high] = [0, ends.length];
      while (low < high) {
        const middle = (low + high) >> 1;
        if (ends[middle].j < j) low = middle + 1;
        else high = middle;
      }
      if (ends[low]?.j !== j) ends[low] = { i, j, before: ends[low - 1] };
    }
  });
  const pairs = [];
  for (let link = ends.at(-1); link; link = link.before) pairs.push([link.i, link.j]);
  return pairs.reverse();
}

export async function patchBlock({ address }, { host }) {
  const { lines } = await host.document(address);
  const kinds = { "+": "added", "-": "removed", "@": "title" };
  return listing(
    lines.map((text, n) => ({ text, kind: n < 2 ? "title" : kinds[text[0]] })),
    "Changes in the code",
  );
}
