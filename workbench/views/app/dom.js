// DOM helpers. They build elements and never parse HTML, so the user's text can't become markup.

/**
 * Builds an element, as in `h("td.wb-number", {title}, "1.2 ms")`. Absent children and attributes are left
 * out.
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value != null && value !== false) element.setAttribute(name, value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  const content = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) if (child) content.append(child);
  element.replaceChildren(content);
  return element;
}

export const button = (text, onclick, attributes = {}) =>
  h("button.wb-button", { type: "button", onclick, ...attributes }, text);

export const quiet = (text) => text && h("p.wb-quiet", {}, text);

/** A finding's fix. Its lines after the first are an edit of the user's source, as a diff. */
export function fixOf(fix) {
  const [words, ...diff] = (fix ?? "").split("\n");
  return [quiet(words), diff.length > 0 && h("pre.wb-edit", {}, diff.join("\n"))];
}

export const isShown = (element) => element.offsetParent !== null;

/** A labelled menu. `onchange` gets the position of the option. */
export function menu(label, options, selected, onchange) {
  const select = h(
    "select",
    { "aria-label": label, onchange: () => onchange(select.selectedIndex) },
    options.map((text) => h("option", {}, text)),
  );
  select.selectedIndex = selected;
  return Object.assign(h("label.wb-menu", {}, h("span", {}, label), select), { select });
}

export const searchBox = (label, oninput) =>
  h("input.wb-search", { type: "search", placeholder: label, "aria-label": label, oninput });

/** Fills `element` with what `make` resolves to, or with its error. Only the latest call takes effect. */
export async function load(element, make) {
  const latestCall = (element.latestCall = {});
  element.setAttribute("aria-busy", "true");
  const content = await Promise.resolve()
    .then(make)
    .catch((error) => (error.isExpected ? quiet(error.message) : h("p.wb-failure", { role: "alert" }, error.message)));
  if (element.latestCall !== latestCall) return;
  fill(element, content).removeAttribute("aria-busy");
}

/** Scrolls `box`, but not the page around it, until `child` is visible. */
export function reveal(box, child) {
  const top = child.getBoundingClientRect().top - box.getBoundingClientRect().top;
  if (top < 28 || top > box.clientHeight - 28) box.scrollTop += top - box.clientHeight / 3;
}
