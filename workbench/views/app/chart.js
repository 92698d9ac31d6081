// Draws a plotly figure, and redraws it when the pane's width, the theme or the selection changes.
import { h } from "./dom.js";
import { isSelected } from "./selection.js";

const PLOT_CONFIG = {
  displayModeBar: false,
  displaylogo: false,
  showSendToCloud: false,
  typesetMath: false,
  showTips: false,
};
const NARROW_PX = 640;

/**
 * If `onclick` is given, it gets the clicked points and nothing is selected. `shapes` returns extra shapes to
 * draw.
 */
export function chartBlock({ figure, label }, { host, selection, scope }, { onclick, shapes } = {}) {
  const plot = h("div", { style: `min-height: ${figure.layout.height}px` });
  const clickTargets = figure.data.map(
    ({ customdata }) => scope && !onclick && customdata?.map((clickTarget) => ({ ...scope, ...clickTarget })),
  );
  const inOrder = clickTargets
    .flatMap((each, n) => (each || []).map((clickTarget, m) => [figure.data[n].y[m], clickTarget]))
    .sort(([a], [b]) => a - b);
  const attributes = { role: "figure", "aria-label": label, "aria-busy": "true", "data-inspects": true };
  const element = h("div.wb-chart", { ...attributes, tabindex: inOrder.length ? 0 : -1, onkeydown }, plot);
  let [drawn, cursor] = [null, -1];

  function onkeydown(event) {
    const next = cursor + { ArrowDown: 1, ArrowRight: 1, ArrowUp: -1, ArrowLeft: -1 }[event.key];
    if (!inOrder[next]) return;
    event.preventDefault();
    selection.set(inOrder[(cursor = next)][1], element);
  }

  function choose({ points }) {
    const clickTarget = clickTargets[points[0].curveNumber]?.[points[0].pointIndex];
    element.focus({ preventScroll: true, focusVisible: false });
    cursor = inOrder.findIndex(([, each]) => each === clickTarget);
    if (onclick) onclick(points);
    else if (clickTarget) selection.set(clickTarget, element);
  }

  element.draw = async () => {
    const Plotly = await host.plotly();
    const { color: textColour } = getComputedStyle(element);
    const highlighted = clickTargets.map((each) =>
      (each || []).flatMap((clickTarget, n) => (isSelected(clickTarget, selection.current) ? n : [])),
    );
    const look = {
      width: element.clientWidth,
      textColour,
      highlighted: highlighted.flat().length > 0 && highlighted,
      more: shapes?.() ?? [],
    };
    if (!look.width || drawn === JSON.stringify(look)) return;
    const isFirst = drawn === null;
    drawn = JSON.stringify(look);
    const { data, layout } = adapted(figure, look, element.closest("[data-theme]").dataset.theme === "dark");
    await Plotly.react(plot, data, layout, PLOT_CONFIG);
    if (isFirst) plot.on("plotly_click", choose);
    element.classList.toggle("wb-clickable", Boolean(onclick || clickTargets.some(Boolean)));
    element.removeAttribute("aria-busy");
  };
  new ResizeObserver(element.draw).observe(element);
  selection.watch(element, element.draw);
  return element;
}

function adapted(figure, { width, textColour, highlighted, more }, isDark) {
  const { data, layout } = structuredClone(figure);
  layout.font.color = textColour;
  layout.hoverlabel = {
    bgcolor: isDark ? "#26292e" : "#fff",
    bordercolor: "#7f858c",
    font: { color: textColour },
    namelength: -1,
  };
  layout.shapes = [...(layout.shapes ?? []), ...more];
  Object.assign(layout, { width, uirevision: 1 }); // A constant uirevision keeps the user's zoom.
  data.forEach((trace, n) => {
    if (highlighted)
      Object.assign(trace, { selectedpoints: highlighted[n], unselected: { marker: { opacity: 0.4 } } });
  });
  if (width < NARROW_PX && data[0].orientation === "h") titlesAboveBars(data, layout);
  else if (width < NARROW_PX) layout.height += 20 * data.length; // The legend needs room.
  return { data, layout };
}

/** Moves the row titles above the bars, for a pane that is too narrow to have them beside the bars. */
function titlesAboveBars(data, layout) {
  const { tickvals, ticktext } = layout.yaxis;
  const squeezed = (y) => Math.round(y) + 0.2 + 0.58 * (y - Math.round(y));
  for (const trace of data)
    Object.assign(trace, { y: trace.y.map(squeezed), width: 0.58 * (trace.width ?? 0.8) });
  const notes = (layout.annotations ?? []).filter((note) => note.yref !== "paper");
  for (const note of notes) note.y = squeezed(note.y);
  const title = (text, n) => ({
    text,
    x: 0,
    xref: "paper",
    xanchor: "left",
    y: tickvals[n] - 0.26,
    showarrow: false,
    font: { size: 11 },
  });
  layout.annotations = [...notes, ...ticktext.map(title)];
  layout.height = 1.6 * layout.height - 40;
  layout.yaxis.showticklabels = false;
  layout.xaxis.range[1] += 0.15 * (layout.xaxis.range[1] - layout.xaxis.range[0]);
  layout.xaxis.title.font = { size: 11 };
}
