// Pans and zooms a picture, and keeps only its visible parts in the document, so that its size doesn't matter.

const [LEAST_SCALE, MOST_SCALE, LEAST_SCALE_WITH_TEXT] = [0.05, 3, 0.3];
const [EDGE_PX, DRAG_PX] = [16, 4];
// Parts within this distance of the stage are drawn too, so most frames of a pan only move what is there.
const AHEAD_PX = 256;

export class Camera {
  #picture = { width: 0, height: 0, parts: [] };
  #drawnArea = null;
  #frame = 0;
  /** The picture's point (x, y) is at (left + scale * x, top + scale * y) on the stage. */
  left = 0;
  top = 0;
  scale = 1;
  /** Whether the pointer has moved since it went down, in which case its click isn't one. */
  wasDragged = false;

  /** `shapeOf` gives a part's element, and `layer` is the SVG group that holds them. */
  constructor(stage, layer, shapeOf) {
    Object.assign(this, { stage, layer, shapeOf });
    stage.addEventListener("wheel", (event) => this.#wheel(event), { passive: false });
    stage.addEventListener("pointerdown", (event) => this.#drag(event));
    let width = 0;
    new ResizeObserver(() => {
      if (!stage.clientWidth) return;
      this.pan(width ? (stage.clientWidth - width) / 2 : 0, 0);
      width = stage.clientWidth;
    }).observe(stage);
  }

  show(picture) {
    this.#picture = picture;
    this.#drawnArea = null;
  }

  pan(right, down) {
    this.left += right;
    this.top += down;
    this.#frame ||= requestAnimationFrame(() => this.draw());
  }

  zoom(factor, x = this.stage.clientWidth / 2, y = this.stage.clientHeight / 2) {
    const change = Math.min(Math.max(this.scale * factor, LEAST_SCALE), MOST_SCALE) / this.scale;
    this.scale *= change;
    this.pan((x - this.left) * (1 - change), (y - this.top) * (1 - change));
  }

  /** Shows the whole picture. If that would make it smaller than `least`, it shows the top. */
  fit(least = LEAST_SCALE) {
    const [{ width, height }, { clientWidth, clientHeight }] = [this.#picture, this.stage];
    const fitting = Math.min((clientWidth - 2 * EDGE_PX) / width, (clientHeight - 2 * EDGE_PX) / height);
    this.scale = Math.max(Math.min(fitting, 1), least);
    this.left = (clientWidth - this.scale * width) / 2;
    this.top = Math.max((clientHeight - this.scale * height) / 2, EDGE_PX);
    this.draw();
  }

  /** Pans as little as it takes to show these bounds, or their top left corner if they don't fit. */
  reveal({ left, top, right, bottom }, marginPx = EDGE_PX) {
    const shift = (low, high, room) => {
      const margin = Math.max(Math.min(marginPx, (room - high + low) / 2), EDGE_PX);
      return Math.max(Math.min(0, room - margin - high), margin - low);
    };
    const [x, y] = [(at) => this.left + this.scale * at, (at) => this.top + this.scale * at];
    this.left += shift(x(left), x(right), this.stage.clientWidth);
    this.top += shift(y(top), y(bottom), this.stage.clientHeight);
    this.draw();
  }

  draw() {
    cancelAnimationFrame(this.#frame);
    this.#frame = 0;
    const [{ width, height, parts }, { clientWidth, clientHeight }] = [this.#picture, this.stage];
    if (!clientWidth) return;
    // Some of the picture always stays on the stage.
    const kept = (at, length, room) => Math.min(Math.max(at, 4 * EDGE_PX - length), room - 4 * EDGE_PX);
    this.left = kept(this.left, this.scale * width, clientWidth);
    this.top = kept(this.top, this.scale * height, clientHeight);
    this.layer.setAttribute("transform", `translate(${this.left} ${this.top}) scale(${this.scale})`);
    this.layer.classList.toggle("wb-drawn-far", this.scale < LEAST_SCALE_WITH_TEXT);
    const area = (margin) => ({
      left: (-margin - this.left) / this.scale,
      top: (-margin - this.top) / this.scale,
      right: (clientWidth + margin - this.left) / this.scale,
      bottom: (clientHeight + margin - this.top) / this.scale,
      scale: this.scale,
    });
    const [seen, old] = [area(0), this.#drawnArea];
    const isCovered = old && seen.left >= old.left && seen.right <= old.right && seen.top >= old.top;
    if (isCovered && seen.bottom <= old.bottom && this.scale < 2 * old.scale) return;
    const { left, top, right, bottom } = (this.#drawnArea = area(AHEAD_PX));
    const near = parts.filter((p) => p.right > left && p.left < right && p.bottom > top && p.top < bottom);
    this.#keepOnly(near.map(this.shapeOf));
  }

  /** Elements that stay aren't touched, so the browser doesn't style and lay them out again. */
  #keepOnly(shapes) {
    const wanted = new Set(shapes);
    for (const shape of [...this.layer.children]) if (!wanted.has(shape)) shape.remove();
    let next = this.layer.firstChild;
    for (const shape of shapes) {
      if (shape === next) next = next.nextSibling;
      else this.layer.insertBefore(shape, next);
    }
  }

  /** Until the stage has the focus, the wheel alone scrolls the page. */
  #wheel(event) {
    const [unit, box] = [event.deltaMode ? 30 : 1, this.stage.getBoundingClientRect()];
    if (event.ctrlKey || event.metaKey) {
      const factor = Math.exp(-Math.min(Math.max(unit * event.deltaY, -50), 50) / 200);
      this.zoom(factor, event.clientX - box.left, event.clientY - box.top);
    } else if (this.stage.matches(":focus")) this.pan(-unit * event.deltaX, -unit * event.deltaY);
    else return;
    event.preventDefault();
  }

  #drag(down) {
    if (down.button !== 0 || !down.isPrimary) return;
    this.wasDragged = false;
    const [ended, { stage }] = [new AbortController(), this];
    let last = down;
    const move = (event) => {
      const [right, below] = [event.clientX - last.clientX, event.clientY - last.clientY];
      if (event.pointerId !== down.pointerId || (!this.wasDragged && Math.hypot(right, below) < DRAG_PX))
        return;
      if (!this.wasDragged) stage.setPointerCapture(down.pointerId);
      [this.wasDragged, last] = [true, event];
      this.pan(right, below);
    };
    addEventListener("pointermove", move, { signal: ended.signal });
    for (const type of ["pointerup", "pointercancel"])
      addEventListener(type, () => ended.abort(), { signal: ended.signal });
  }
}
