// Draws one backend's events on one rank on a canvas. Times are in nanoseconds.
// The events of a row are in order and don't overlap, so at most one rectangle is drawn for each pixel.
import { h } from "./dom.js";

const ROW_HEIGHT = 16;
const TRACK_FONT = "11px system-ui, sans-serif";

/** The first of `count` positions for which `isPast` holds, given that it holds for all later ones. */
function firstPast(count, isPast) {
  let [low, high] = [0, count];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if (isPast(middle)) high = middle;
    else low = middle + 1;
  }
  return low;
}

/** Resizes and clears a canvas, and returns its context, scaled to the screen's pixel ratio. */
export function cleared(canvas, width, height) {
  Object.assign(canvas, { width: width * devicePixelRatio, height: height * devicePixelRatio });
  Object.assign(canvas.style, { width: `${width}px`, height: `${height}px` });
  const canvasContext = canvas.getContext("2d");
  canvasContext.scale(devicePixelRatio, devicePixelRatio);
  return Object.assign(canvasContext, { font: TRACK_FONT, textBaseline: "middle" });
}

export class Track {
  constructor({ title, scope }, { lanes, labels, owners, note }, colours, maxHeight) {
    Object.assign(this, { title, scope, labels, owners, note, maxHeight });
    this.fills = labels.map(([, kind]) => colours[kind]);
    this.lanes = lanes.map((lane) => ({ ...lane, rows: lane.rows.map((row) => decoded(row, this)) }));
    this.rows = this.lanes.flatMap((lane) => lane.rows);
    this.end = this.rows.reduce((latest, row) => Math.max(latest, row.end.at(-1)), 0);
    this.canvas = h("canvas");
    this.sheet = h("div", {}, this.canvas);
    this.box = h("div.wb-track", { style: `max-height: ${maxHeight}px`, tabindex: -1 }, this.sheet);
    this.layOut();
  }

  /** Fills `strips` with one entry for each ROW_HEIGHT of the track: a lane's title, or one of its rows. */
  layOut() {
    this.strips = this.lanes.flatMap((lane) => [lane, ...(lane.folded ? [] : lane.rows)]);
    this.sheet.style.height = `${this.strips.length * ROW_HEIGHT}px`;
  }

  /**
   * Highlights the events for which `isHighlighted(label, owner)` is true, and returns them as `{row, n}`.
   */
  highlight(isHighlighted) {
    const highlighted = [];
    for (const row of this.rows) {
      row.highlighted = [];
      for (let n = 0; isHighlighted && n < row.start.length; n++) {
        if (isHighlighted(row.label[n], row.owner[n]))
          row.highlighted.push(n) && highlighted.push({ row, n });
      }
    }
    return highlighted;
  }

  stripAt(clientY) {
    return this.strips[Math.floor((clientY - this.sheet.getBoundingClientRect().top) / ROW_HEIGHT)];
  }

  scrollTo(row) {
    const lane = this.lanes.find((each) => each.rows.includes(row));
    if (lane.folded) {
      lane.folded = false;
      this.layOut();
    }
    const top = this.strips.indexOf(row) * ROW_HEIGHT - this.box.scrollTop;
    if (top < 0 || top > this.maxHeight - ROW_HEIGHT) this.box.scrollTop += top - this.maxHeight / 2;
  }

  draw({ from, to, width, textColour, isDimmed, current, ticks }) {
    const height = Math.min(this.strips.length * ROW_HEIGHT, this.maxHeight);
    const canvasContext = cleared(this.canvas, width, height);
    const view = { from, to, width, scale: width / (to - from) };
    canvasContext.fillStyle = "rgba(127, 133, 140, 0.18)";
    for (const tick of ticks) canvasContext.fillRect(Math.round((tick - from) * view.scale), 0, 1, height);
    const { scrollTop } = this.box;
    this.strips.forEach((strip, position) => {
      const y = position * ROW_HEIGHT - scrollTop;
      if (y < -ROW_HEIGHT || y > height) return;
      if (strip.rows) {
        canvasContext.fillStyle = textColour;
        return canvasContext.fillText(
          `${strip.folded ? "▸" : "▾"} ${strip.title}`,
          3,
          y + ROW_HEIGHT / 2 + 1,
        );
      }
      canvasContext.globalAlpha = isDimmed ? 0.28 : 1;
      this.#drawRow(canvasContext, strip, null, y, view, isDimmed ? textColour : "#111");
      canvasContext.globalAlpha = 1;
      if (isDimmed) this.#drawRow(canvasContext, strip, strip.highlighted, y, view, "#111");
      if (strip !== current?.row) return;
      const [left, right] = spanOf(strip, current.n, view);
      Object.assign(canvasContext, { strokeStyle: textColour, lineWidth: 2 }).strokeRect(
        left,
        y,
        right - left,
        ROW_HEIGHT - 1,
      );
    });
    this.box.classList.toggle("wb-more", scrollTop + height < this.strips.length * ROW_HEIGHT - 1);
  }

  /** `among` lists the events to draw. If it is null, all events are drawn. */
  #drawRow(canvasContext, row, among, y, view, textColour) {
    const count = (among ?? row.start).length;
    const at = (position) => (among ? among[position] : position);
    let position = firstPast(count, (p) => row.end[at(p)] >= view.from);
    while (position < count && row.start[at(position)] <= view.to) {
      let n = at(position);
      const [left, right] = spanOf(row, n, view);
      // If several events end within these pixels, the longest one sets the colour.
      const drawnUntil = view.from + right / view.scale;
      for (position++; position < count && row.end[at(position)] <= drawnUntil; position++) {
        if (row.end[at(position)] - row.start[at(position)] > row.end[n] - row.start[n]) n = at(position);
      }
      canvasContext.fillStyle = this.fills[row.label[n]];
      canvasContext.fillRect(left, y, right - left - (right - left > 3), ROW_HEIGHT - 1);
      const [textLeft, letters] = [Math.max(left, 0) + 3, Math.floor((right - Math.max(left, 0) - 6) / 6)];
      if (letters > 3) {
        const [name] = this.labels[row.label[n]];
        canvasContext.fillStyle = textColour;
        canvasContext.fillText(
          name.length > letters ? `${name.slice(0, letters - 1)}…` : name,
          textLeft,
          y + ROW_HEIGHT / 2,
          right - textLeft - 3,
        );
      }
    }
  }
}

/**
 * An event's left and right edges in pixels. It is at least one pixel wide, and is clipped just outside the
 * canvas.
 */
function spanOf(row, n, { from, width, scale }) {
  const left = Math.max(Math.round((row.start[n] - from) * scale), -4);
  return [left, Math.max(Math.min(Math.round((row.end[n] - from) * scale), width + 4), left + 1)];
}

function decoded({ start: steps, duration: lengths, label, owner }, track) {
  const [start, end] = [new Float64Array(steps.length), new Float64Array(steps.length)];
  for (let n = 0, time = 0; n < steps.length; n++) {
    start[n] = time += steps[n];
    end[n] = time + lengths[n];
  }
  return { start, end, label, owner, track, highlighted: [] };
}

/** The event of `row` at `time`, or else the nearest within `reach`. */
export function eventAt(row, time, reach = Infinity) {
  const after = firstPast(row.start.length, (n) => row.end[n] >= time);
  const distance = (n) => Math.max(row.start[n] - time, time - row.end[n], 0);
  const [n] = [after, after - 1]
    .filter((each) => distance(each) <= reach)
    .sort((a, b) => distance(a) - distance(b));
  return n === undefined ? null : { row, n };
}
