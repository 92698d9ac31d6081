// The frame around the views: title, tabs, theme and export.
//
// A host (widget.js or report.js) provides `document(address)` and `plotly()`, which return promises. The
// notebook's host also has `request` and `publish`, and the report's has `switchTheme`. The report's `urlHash`
// and the notebook's `openTab` read and write the name of the open tab.
import { viewer } from "./blocks.js";
import { button, fill, h, load, menu } from "./dom.js";
import { inspector } from "./inspector.js";
import { Selection, describe } from "./selection.js";

export async function mount(parent, host, firstPage) {
  // The attribute turns off JupyterLab's shortcuts here. Otherwise, pressing D twice would delete the cell.
  const root = h("div.wb-app.tex2jax_ignore.mathjax_ignore", { "data-lm-suppress-shortcuts": "true" });
  const selection = new Selection(host);
  const pages = [];

  async function open(address, { replacing = false, tab = null } = {}) {
    const under = pages.at(-1);
    const outline = await host.document(address);
    if (under !== pages.at(-1)) return; // A double click calls this twice.
    if (replacing) close(false);
    const page = pageOf(outline, address, {
      host,
      selection,
      open,
      back: pages.length > 0 && (() => close(true)),
    });
    if (pages.length) pages.at(-1).hidden = true;
    pages.push(page);
    root.append(page);
    page.goTo(tab);
    if (replacing || pages.length > 1) page.querySelector(replacing ? "select" : "button").focus();
  }

  function close(uncovers) {
    selection.forget(pages.at(-1));
    pages.pop().remove();
    if (uncovers) Object.assign(pages.at(-1), { hidden: false }).focus({ preventScroll: true });
    selection.set(null);
  }

  parent.append(root);
  const stopFollowing = followTheme(root, () => selection.refresh());
  root.addEventListener(
    "keydown",
    ({ key, target }) => key === "Escape" && !target.matches("input") && selection.set(null),
  );
  await open(firstPage, { tab: (host.urlHash ?? host.openTab)?.read() });
  if (host.urlHash) addEventListener("hashchange", () => pages[0].goTo(host.urlHash.read()));
  return {
    /** Applies a selection that was made in Python, or in another view of the same widget. */
    select(clickTarget) {
      const { scope } = pages.at(-1);
      const isEmpty = Object.values(clickTarget).every((value) => value === null);
      const isOurs =
        scope &&
        ["run", "rank_id"].every(
          (key) => (clickTarget[key] ?? scope[key]) === (scope[key] ?? clickTarget[key]),
        );
      selection.set(
        isOurs && !isEmpty ? { ...clickTarget, run: scope.run, index: scope.index } : null,
        null,
        {
          isFromHost: true,
        },
      );
    },
    stop: stopFollowing,
  };
}

function pageOf(outline, address, { host, selection, open, back }) {
  const [titles, addresses] = [outline.tabs.map(([title]) => title), new Map(outline.tabs)];
  const context = {
    host,
    selection,
    open,
    goTo,
    scope: outline.scope,
    tabs: titles,
    colours: new Map(outline.colours),
  };
  const [body, chip, notice] = [h("div.wb-body", { role: "tabpanel" }), h("span.wb-chip"), h("div")];
  const [show, inspect] = [viewer(body, context), inspector(context)];
  const tabs = titles.map((title) =>
    h("button", { type: "button", role: "tab", onclick: () => goTo(title) }, title),
  );
  let active;

  function goTo(title, target = null) {
    active = titles.find((each) => each.toLowerCase() === title?.toLowerCase()) ?? titles[0];
    tabs.forEach((tab, n) => {
      tab.setAttribute("aria-selected", titles[n] === active);
      tab.tabIndex = titles[n] === active ? 0 : -1;
    });
    if (body.contains(document.activeElement)) tabs[titles.indexOf(active)].focus();
    body.setAttribute("aria-label", active);
    if (!back && title) (host.urlHash ?? host.openTab)?.write(active);
    show(addresses.get(active));
    if (target)
      whenDrawn(body, `${target} .wb-listing`, () =>
        body.querySelector(target).scrollIntoView({ block: "nearest" }),
      );
  }

  function onkeydown({ key }) {
    const position = titles.indexOf(active);
    const next = { ArrowRight: (position + 1) % tabs.length, ArrowLeft: position - 1, Home: 0, End: -1 }[key];
    if (next === undefined) return;
    goTo(titles.at(next));
    tabs.at(next).focus();
  }

  const ranks = outline.ranks ?? [];
  const switchRank = (n) => open(ranks[n][1], { replacing: true, tab: active });
  const element = h(
    "div.wb-page",
    { tabindex: -1 },
    h(
      "header",
      {},
      h(
        "span",
        {},
        back && button("← Back", back),
        h("h2", {}, outline.title),
        h("span.wb-quiet", {}, outline.about),
      ),
      h(
        "span.wb-controls",
        {},
        ranks.length > 0 &&
          menu(
            "Details of",
            ranks.map(([title]) => title),
            ranks.findIndex(([, each]) => each === address),
            switchRank,
          ),
        host.request && outline.exports !== false && exporter(host, address, notice),
        host.switchTheme && button("Light / dark", host.switchTheme),
      ),
    ),
    notice,
    h("nav", {}, tabs.length > 1 && h("div", { role: "tablist", onkeydown }, tabs), chip),
    body,
  );
  selection.watch(element, (selected) => {
    const clear = button("✕", () => selection.set(null), { "aria-label": "Clear the selection" });
    const hadFocus = element.contains(document.activeElement);
    fill(chip, selected && [h("span", { title: describe(selected) }, describe(selected)), clear]);
    inspect(selected);
    if (hadFocus && !element.contains(document.activeElement)) element.focus({ preventScroll: true });
  });
  return Object.assign(element, { goTo, scope: outline.scope });
}

function whenDrawn(container, selector, act, tries = 50) {
  if (container.querySelector(selector)) act();
  else if (tries) setTimeout(() => whenDrawn(container, selector, act, tries - 1), 100);
}

/** Exports the report as a download, because the kernel may be on another machine. */
function exporter(host, address, notice) {
  const source = h("input", { type: "checkbox", checked: true });
  const save = () =>
    load(notice, async () => {
      const { name, html } = await host.request("export", address, source.checked);
      const href = URL.createObjectURL(new Blob([html], { type: "text/html" }));
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    });
  return [h("label.wb-menu", {}, source, h("span", {}, "with source")), button("Export report", save)];
}

/** The theme is dark if the surrounding text is light. This test works in any front end. */
function followTheme(root, changed) {
  const update = () => {
    if (!root.isConnected) return;
    const [red, green, blue] = getComputedStyle(root.parentElement)
      .color.match(/[\d.]+/g)
      .map(Number);
    const theme = red + green + blue > 384 ? "dark" : "light";
    if (root.dataset.theme === theme) return;
    root.dataset.theme = theme;
    changed();
  };
  const [attributes, attached, system] = [
    new MutationObserver(update),
    new ResizeObserver(() => update() ?? changed()),
    matchMedia("(prefers-color-scheme: dark)"),
  ];
  for (const element of [document.documentElement, document.body])
    attributes.observe(element, { attributes: true });
  attached.observe(root);
  system.addEventListener("change", update);
  root.dataset.theme = "light";
  update();
  return () => {
    attributes.disconnect();
    attached.disconnect();
    system.removeEventListener("change", update);
  };
}
