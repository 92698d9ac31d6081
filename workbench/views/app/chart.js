// A plotly figure that follows the pane's width, the theme and the selection.
import { h } from "./dom.js";
import { isSelected } from "./selection.js";

const PLOT_CONFIG = {
  displayModeBar: false,
  displaylogo: false,
  showSendToCloud: false,
  typesetMath: false,
  showTips: false,
};
const NARROW = 640;

/** `onclick` takes the points of a click, in place of selecting. `shapes` gives more to draw. */
export function chartBlock({ figure, label }, { host, selection, scope }, { onclick, shapes } = {}) {
  const plot = h("div", { style: `min-height: ${figure.layout.height}px` });
  const picks = figure.data.map(
    ({ customdata }) => scope && !onclick && customdata?.map((pick) => ({ ...scope, ...pick })),
  );
  const inOrder = picks
    .flatMap((each, n) => (each || []).map((pick, m) => [figure.data[n].y[m], pick]))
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
    const pick = picks[points[0].curveNumber]?.[points[0].pointIndex];
    element.focus({ preventScroll: true, focusVisible: false });
    cursor = inOrder.findIndex(([, each]) => each === pick);
    if (onclick) onclick(points);
    else if (pick) selection.set(pick, element);
  }

  element.draw = async () => {
    const Plotly = await host.plotly();
    const { color: ink } = getComputedStyle(element);
    const lit = picks.map((each) =>
      (each || []).flatMap((pick, n) => (isSelected(pick, selection.current) ? n : [])),
    );
    const look = {
      width: element.clientWidth,
      ink,
      lit: lit.flat().length > 0 && lit,
      more: shapes?.() ?? [],
    };
    if (!look.width || drawn === JSON.stringify(look)) return;
    const isFirst = drawn === null;
    drawn = JSON.stringify(look);
    const { data, layout } = adapted(figure, look, element.closest("[data-theme]").dataset.theme === "dark");
    await Plotly.react(plot, data, layout, PLOT_CONFIG);
    if (isFirst) plot.on("plotly_click", choose);
    element.classList.toggle("wb-clickable", Boolean(onclick || picks.some(Boolean)));
    element.removeAttribute("aria-busy");
  };
  new ResizeObserver(element.draw).observe(element);
  selection.watch(element, element.draw);
  return element;
}

function adapted(figure, { width, ink, lit, more }, isDark) {
  const { data, layout } = structuredClone(figure);
  layout.font.color = ink;
  layout.hoverlabel = {
    bgcolor: isDark ? "#26292e" : "#fff",
    bordercolor: "#7f858c",
    font: { color: ink },
    namelength: -1,
  };
  layout.shapes = [...(layout.shapes ?? []), ...more];
  Object.assign(layout, { width, uirevision: 1 }); // which keeps the user's zoom
  data.forEach((trace, n) => {
    if (lit) Object.assign(trace, { selectedpoints: lit[n], unselected: { marker: { opacity: 0.4 } } });
  });
  if (width < NARROW && data[0].type === "bar") titlesAboveBars(data, layout);
  else if (width < NARROW) layout.height += 20 * data.length; // for the legend
  return { data, layout };
}

/** Where there is no room beside them. */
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
