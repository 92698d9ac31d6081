// The trace timeline. It shows tracks on one time axis, and handles zooming, searching and selecting.
import { button, fill, h, quiet, searchBox } from "./dom.js";
import { isSelected, locationOf } from "./selection.js";
import { swatch } from "./table.js";
import { Track, cleared, eventAt } from "./track.js";
import { counted, duration } from "./units.js";

const SHORTEST_WINDOW_NS = 50;
const TIMELINE_HELP =
  "Drag to pan, Ctrl+scroll to zoom, double-click to fit an event. Keys: W and S zoom, A and D pan, arrows go from event to event.";

export async function timelineBlock(block, context) {
  const documents = await Promise.all(block.tracks.map((track) => context.host.document(track.address)));
  const maxHeight = block.tracks.length > 1 ? 256 : 496;
  const tracks = block.tracks.map((track, n) => new Track(track, documents[n], block.colours, maxHeight));
  return new Timeline(block, tracks, context.selection).element;
}

class Timeline {
  current = null;
  highlighted = [];
  query = "";
  #seen = null;
  #frame = 0;

  constructor({ about, colours }, tracks, selection) {
    Object.assign(this, { tracks, selection, from: 0 });
    this.to = this.end = Math.max(...tracks.map((track) => track.end), SHORTEST_WINDOW_NS);
    const search = searchBox("Search events", () => this.search(search.value));
    search.addEventListener(
      "keydown",
      (event) => event.key === "Enter" && this.nextMatch(event.shiftKey ? -1 : 1),
    );
    const kinds = new Set(tracks.flatMap((track) => track.labels.map(([, kind]) => kind)));
    this.found = h("span.wb-found", { "aria-live": "polite" });
    this.status = h("p.wb-status", { "aria-live": "polite" });
    this.axis = h("canvas.wb-axis");
    this.stage = h(
      "div.wb-stage",
      {
        tabindex: 0,
        role: "application",
        "aria-label": `Timeline. ${TIMELINE_HELP}`,
        onkeydown: (event) => this.press(event),
      },
      this.axis,
      tracks.map((track) => [track.title && h("p.wb-track-title", {}, track.title), track.box]),
    );
    const controls = [
      button("+", () => this.zoom(0.5), { "aria-label": "Zoom in" }),
      button("−", () => this.zoom(2), { "aria-label": "Zoom out" }),
      button("Fit", () => this.show(0, this.end)),
      search,
      this.found,
      h(
        "span.wb-legend",
        {},
        [...kinds].map((kind) => h("span", {}, swatch(colours[kind]), kind)),
      ),
    ];
    const notes = quiet([about, ...new Set(tracks.map((track) => track.note))].join(" ").trim());
    this.element = h(
      "div.wb-timeline",
      { "data-inspects": true },
      notes,
      h("div.wb-controls", {}, controls),
      this.stage,
      this.status,
    );
    tracks.forEach((track) => this.listen(track));
    this.showStatus(null);
    new ResizeObserver(() => this.redraw()).observe(this.stage);
    selection.watch(this.element, (selected) => this.follow(selected));
  }

  /** All tracks are drawn at the narrowest width, because only some of them have a scroll bar. */
  get width() {
    return Math.min(...this.tracks.map((track) => track.box.clientWidth));
  }

  show(from, to) {
    const length = Math.min(Math.max(to - from, SHORTEST_WINDOW_NS), this.end);
    this.from = Math.min(Math.max((from + to - length) / 2, 0), this.end - length);
    this.to = this.from + length;
    this.redraw();
  }

  zoom(factor, around = (this.from + this.to) / 2) {
    this.show(around - (around - this.from) * factor, around + (this.to - around) * factor);
  }

  pan(share) {
    const shift = share * (this.to - this.from);
    this.show(this.from + shift, this.to + shift);
  }

  fit(from, to, margin = 0.1) {
    this.show(from - margin * (to - from), to + margin * (to - from));
  }

  redraw() {
    if (this.#frame) return;
    this.#frame = requestAnimationFrame(() => {
      this.#frame = 0;
      const { from, to, width, current } = this;
      if (!width) return;
      const { color: textColour } = getComputedStyle(this.element);
      const ticks = drawAxis(this.axis, from, to, width, textColour);
      for (const track of this.tracks)
        track.draw({ from, to, width, textColour, current, ticks, isDimmed: this.highlighted.length > 0 });
      this.stage.dataset.window = `${from} ${to}`;
    });
  }

  listen(track) {
    const { canvas, box } = track;
    const timeOf = (event) => this.from + (event.offsetX / this.width) * (this.to - this.from);
    const under = (event) => {
      const strip = track.stripAt(event.clientY);
      return strip?.start ? eventAt(strip, timeOf(event), (2 * (this.to - this.from)) / this.width) : null;
    };
    let [lastX, dragged] = [null, 0];
    box.onscroll = () => this.redraw();
    canvas.onwheel = (event) => {
      if (event.ctrlKey || event.metaKey)
        this.zoom(Math.exp(Math.max(Math.min(event.deltaY, 60), -60) / 100), timeOf(event));
      else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) this.pan(event.deltaX / this.width);
      else return;
      event.preventDefault();
    };
    canvas.onpointerdown = (event) => {
      [lastX, dragged] = [event.button ? null : event.clientX, 0];
      canvas.setPointerCapture(event.pointerId);
    };
    canvas.onlostpointercapture = () => (lastX = null);
    canvas.onpointermove = (event) => {
      if (lastX === null) return this.showStatus(under(event) ?? this.current);
      this.pan((lastX - event.clientX) / this.width);
      [lastX, dragged] = [event.clientX, dragged + Math.abs(lastX - event.clientX)];
    };
    canvas.onpointerleave = () => this.showStatus(this.current);
    canvas.onclick = (event) => {
      const strip = track.stripAt(event.clientY);
      if (dragged > 3) return;
      if (!strip?.rows) return this.choose(under(event));
      strip.folded = !strip.folded;
      track.layOut();
      this.redraw();
    };
    canvas.ondblclick = () =>
      this.current && this.fit(this.current.row.start[this.current.n], this.current.row.end[this.current.n]);
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const act = {
      w: () => this.zoom(0.7),
      s: () => this.zoom(1 / 0.7),
      a: () => this.pan(-0.2),
      d: () => this.pan(0.2),
      0: () => this.show(0, this.end),
      ArrowLeft: () => this.step(-1, 0),
      ArrowRight: () => this.step(1, 0),
      ArrowUp: () => this.step(0, -1),
      ArrowDown: () => this.step(0, 1),
    }[event.key];
    if (!act) return;
    event.preventDefault();
    act();
  }

  step(along, down) {
    const rows = this.tracks.flatMap((track) => track.rows);
    if (!this.current) return this.goTo(eventAt(rows[0], this.from));
    const { row, n } = this.current;
    const other = rows[rows.indexOf(row) + down];
    if (down && other) this.goTo(eventAt(other, Math.max(row.start[n], this.from) + 1));
    else if (row.start[n + along] !== undefined) this.goTo({ row, n: n + along });
  }

  goTo(event, { closely = false } = {}) {
    const [start, end] = [event.row.start[event.n], event.row.end[event.n]];
    const length = this.to - this.from;
    if (closely) this.fit(start, end, 2);
    else if (end < this.from || start > this.to) this.show(start - length / 2, start + length / 2);
    event.row.track.scrollTo(event.row);
    this.choose(event);
  }

  choose(event) {
    this.current = event;
    this.showStatus(event);
    const { track, label, owner } = event?.row ?? {};
    const clickTarget = event && {
      ...track.scope,
      ...track.owners[owner[event.n]].clickTarget,
      op: track.labels[label[event.n]][0],
    };
    this.selection.set(clickTarget && { ...clickTarget, about: describeEvent(event) }, this.element);
  }

  showStatus(event) {
    const name = event?.row.track.labels[event.row.label[event.n]][0];
    fill(
      this.status,
      event ? [h("b", {}, name), h("span", {}, describeEvent(event))] : h("span.wb-quiet", {}, TIMELINE_HELP),
    );
  }

  search(text) {
    this.query = text.trim().toLowerCase();
    this.updateHighlights();
  }

  nextMatch(direction) {
    const position = this.highlighted.findIndex(
      ({ row, n }) => row === this.current?.row && n === this.current.n,
    );
    const next = position < 0 ? Math.min(direction, 0) : (position + direction) % this.highlighted.length;
    if (this.highlighted.length) this.goTo(this.highlighted.at(next), { closely: true });
  }

  /** Highlights the events that match the search, or the selected events if there is no search. */
  updateHighlights() {
    const selected = this.selection.current;
    const test = (track) => {
      if (!this.query && !selected) return null;
      if (!this.query && (selected.subgraph || !selected.op)) {
        const isNarrow = (clickTarget) => clickTarget.nodes || !selected.nodes;
        const owners = track.owners.map(
          ({ clickTarget }) =>
            isNarrow(clickTarget) && isSelected({ ...track.scope, ...clickTarget }, selected),
        );
        return (_, owner) => owners[owner];
      }
      const labels = track.labels.map(([op]) =>
        this.query ? op.toLowerCase().includes(this.query) : isSelected({ op }, selected),
      );
      return (label) => labels[label];
    };
    this.highlighted = this.tracks
      .flatMap((track) => track.highlight(test(track)))
      .sort((a, b) => a.row.start[a.n] - b.row.start[b.n]);
    const message = this.highlighted.length
      ? `${counted(this.highlighted.length, "event")}; Enter goes to the next`
      : "No event has that in its name";
    fill(
      this.found,
      this.query
        ? message
        : this.highlighted.length > 0 && `${counted(this.highlighted.length, "event")} selected`,
    );
    this.redraw();
  }

  follow(selected) {
    if (selected === this.#seen) return this.redraw();
    this.#seen = selected;
    if (this.query && selected?.origin === this.element) return this.redraw();
    this.updateHighlights();
    if (selected?.origin === this.element) return;
    this.showStatus((this.current = null));
    if (this.query || !this.highlighted.length) return;
    this.fit(
      this.highlighted[0].row.start[this.highlighted[0].n],
      this.highlighted.reduce((latest, { row, n }) => Math.max(latest, row.end[n]), 0),
    );
    for (const track of this.tracks) {
      const first = this.highlighted.find(({ row }) => row.track === track);
      if (first) track.scrollTo(first.row);
    }
  }
}

function describeEvent({ row, n }) {
  const [[, kind], { about, clickTarget }] = [row.track.labels[row.label[n]], row.track.owners[row.owner[n]]];
  const times = `${kind} of ${duration((row.end[n] - row.start[n]) / 1000)}, at ${duration(row.start[n] / 1000)}`;
  return [times, row.track.title, about, clickTarget.file && locationOf({ sources: [] }, clickTarget)]
    .filter(Boolean)
    .join(" · ");
}

/** Draws the time axis, and returns the times of its ticks. */
function drawAxis(canvas, from, to, width, textColour) {
  const canvasContext = Object.assign(cleared(canvas, width, 20), { fillStyle: textColour });
  const least = ((to - from) * 110) / width;
  const step = [1, 2, 5, 10]
    .map((factor) => factor * 10 ** Math.floor(Math.log10(least)))
    .find((each) => each >= least);
  const [unit, length] = [
    ["s", 1e9],
    ["ms", 1e6],
    ["µs", 1e3],
  ].find(([, ns]) => to >= 2 * ns) ?? ["µs", 1e3];
  const digits = Math.max(Math.ceil(Math.log10(length / step) - 1e-9), 0);
  const ticks = [];
  for (let tick = Math.ceil(from / step) * step; tick <= to; tick += step) {
    const [x, label] = [((tick - from) / (to - from)) * width, `${(tick / length).toFixed(digits)} ${unit}`];
    canvasContext.fillRect(Math.round(x), 4, 1, 16);
    if (x + 4 + canvasContext.measureText(label).width < width) canvasContext.fillText(label, x + 4, 11);
    ticks.push(tick);
  }
  return ticks;
}
