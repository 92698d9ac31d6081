// The host for a report, which reads documents from the HTML file itself.
// `mount` is defined above this script.

async function embedded(script) {
  if (script.type === "application/json") return script.textContent;
  const bytes =
    Uint8Array.fromBase64?.(script.textContent) ??
    Uint8Array.from(atob(script.textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const scripts = new Map(
  [...document.querySelectorAll("script[data-address]")].map((each) => [each.dataset.address, each]),
);
const plotly = embedded(document.getElementById("plotly")).then(async (text) => {
  await new Promise((resolve) => setTimeout(resolve)); // The summary is painted before plotly.js loads.
  const module = { exports: {} };
  new Function("module", text)(module);
  return module.exports;
});
const main = document.querySelector("main");
const host = {
  document: (address) => (scripts.get(address).parsed ??= embedded(scripts.get(address)).then(JSON.parse)),
  plotly: () => plotly,
  switchTheme() {
    document.documentElement.style.colorScheme = main.firstChild.dataset.theme === "dark" ? "light" : "dark";
  },
  urlHash: {
    read: () => location.hash.slice(1).replaceAll("-", " ") || null,
    write: (title) => (location.hash = title.toLowerCase().replaceAll(" ", "-")),
  },
};
await mount(main, host, main.dataset.firstPage);
document.getElementById("static-summary").remove();
