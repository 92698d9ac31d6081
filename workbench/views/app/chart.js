// A plotly figure that follows the pane's width, the theme and the selection.
import { h } from "./dom.js";
import { isSelected } from "./selection.js";

const PLOT_CONFIG = { displayModeBar: false, displaylogo: false, showSendToCloud: false, typesetMath: false, showTips: false };
const NARROW = 640;

/** `onclick` takes the points of a click, in place of selecting. `shapes` gives more to draw. */
export function chartBlock({ figure, label }, { host, selection, scope }, { onclick, shapes } = {}) {
  const plot = h("div", { style: `min-height: ${figure.layout.height}px` });
  const element = h("div.wb-chart", { role: "img", "aria-label": label, "aria-busy": "true", "data-inspects": true }, plot);
  const picks = figure.data.map(({ customdata }) => scope && !onclick && customdata?.map((pick) => ({ ...scope, ...pick })));
  let drawn = null;

  function choose({ points }) {
    const pick = picks[points[0].curveNumber]?.[points[0].pointIndex];
    if (onclick) onclick(points);
    else if (pick) selection.set(pick, element);
  }

  element.draw = async () => {
    const Plotly = await host.plotly();
    const { color: ink } = getComputedStyle(element);
    const lit = picks.map((each) => (each || []).flatMap((pick, n) => (isSelected(pick, selection.current) ? n : [])));
    const look = { width: element.clientWidth, ink, lit: lit.flat().length > 0 && lit, more: shapes?.() ?? [] };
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
  layout.hoverlabel = { bgcolor: isDark ? "#26292e" : "#fff", bordercolor: "#7f858c", font: { color: ink }, namelength: -1 };
  layout.shapes = [...(layout.shapes ?? []), ...more];
  Object.assign(layout, { width, uirevision: 1 }); // which keeps the user's zoom
  data.forEach((trace, n) => {
    if (lit) Object.assign(trace, { selectedpoints: lit[n], unselected: { marker: { opacity: 0.4 } } });
  });
  if (width < NARROW && layout.yaxis?.ticktext) titlesAboveBars(data, layout);
  return { data, layout };
}

/** Where there is no room beside them. */
function titlesAboveBars(data, layout) {
  const { tickvals, ticktext, range } = layout.yaxis;
  const squeezed = (y) => Math.round(y) + 0.2 + 0.58 * (y - Math.round(y));
  for (const trace of data) Object.assign(trace, { y: trace.y.map(squeezed), width: 0.58 * (trace.width ?? 0.8) });
  for (const note of layout.annotations ?? []) if (note.yref !== "paper") note.y = squeezed(note.y);
  const title = (text, n) => ({ text, x: 0, xref: "paper", xanchor: "left", y: tickvals[n] - 0.26, showarrow: false, font: { size: 11 } });
  layout.annotations = [...(layout.annotations ?? []), ...ticktext.map(title)];
  layout.height += 18 * (range[0] - range[1]);
  layout.yaxis.showticklabels = false;
  layout.xaxis.range[1] += 0.15 * (layout.xaxis.range[1] - layout.xaxis.range[0]);
  layout.xaxis.title.font = { size: 11 };
}
