// The host for a notebook, which requests everything from the kernel. The app and plotly.js are requested
// only once for each browser page. While a run is measured the kernel is busy, and sends what it can unasked.

const SHARED_LOAD_TIMEOUT_MS = 20_000;
const shared = (globalThis[Symbol.for("dynamo-workbench")] ??= new Map());

/** Reuses another widget's load of `key`, unless that widget's kernel has stopped answering. */
async function once(key, make) {
  if (shared.has(key)) {
    const waited = new Promise((resolve) => setTimeout(resolve, SHARED_LOAD_TIMEOUT_MS));
    const found = await Promise.race([shared.get(key).catch(() => null), waited]);
    if (found) return found;
  }
  return shared.set(key, make()).get(key);
}

const NOT_YET = "This view opens when the run has ended.";
const gunzip = (buffers) =>
  new Response(new Blob(buffers).stream().pipeThrough(new DecompressionStream("gzip"))).text();

function channel(model) {
  const pending = new Map();
  const receive = (message, buffers) => pending.get(message.id)?.(message, buffers);
  model.on("msg:custom", receive);
  return (kind, ...given) =>
    new Promise((resolve, reject) => {
      const id = Math.random().toString(36).slice(2);
      pending.set(id, ({ error }, buffers) => {
        pending.delete(id);
        if (error) reject(new Error(error));
        else resolve(gunzip(buffers));
      });
      try {
        model.send({ id, kind, arguments: given });
      } catch {
        reject(new Error("The kernel that made this output is gone. Run the cell again."));
      }
    });
}

/** Draws the page that the kernel has now. `ask` sends a request, and `openTab` outlives the page. */
async function start(model, ask, openTab) {
  const pushed = { ...model.get("_scripts"), ...model.get("_pushed") };
  const text = async (...given) => {
    if (given.join(" ") in pushed) return gunzip([pushed[given.join(" ")]]);
    if (!pushed.isMeasuring || given[0] === "plotly") return ask(...given);
    // A kernel that answers in another thread would disturb the times.
    if (given[0] === "export") throw new Error("A report can be saved when the run has ended.");
    throw Object.assign(new Error(NOT_YET), { isExpected: true });
  };
  const request = (...given) => text(...given).then(JSON.parse);
  const { firstPage, version } = await request("hello");
  const { mount, style } = await once(version, async () => {
    const app = await request("app");
    return { mount: new Function(app.script)(), style: app.style };
  });
  const documents = new Map();
  const forgetting = (address) => (error) => Promise.reject(documents.delete(address) && error);
  let [plotly, lastSynced] = [null, null];
  const host = {
    request,
    openTab,
    document: (address) =>
      documents.get(address) ??
      documents.set(address, request("document", address).catch(forgetting(address))).get(address),
    plotly: () =>
      (plotly ??= once("plotly", async () => {
        const module = { exports: {} };
        new Function("module", "define", await text("plotly"))(module);
        return module.exports;
      })),
    publish(selection) {
      lastSynced = JSON.stringify(selection);
      model.set("selection", selection);
      model.save_changes();
    },
  };
  // The static summary above is hidden now that the widget is live. A saved notebook shows it again.
  const summary = `.wb-static-${model.get("_token")}`;
  const textContent = `${style}\n${summary}, .jp-OutputArea-child:has(${summary}) { display: none; }`;
  const element = document.createElement("div");
  element.append(Object.assign(document.createElement("style"), { textContent }));
  if (pushed.plotly) host.plotly(); // Later widgets count on finding it.
  const app = await mount(element, host, firstPage);
  const follow = () => {
    const selection = model.get("selection");
    if (JSON.stringify(selection) !== lastSynced) app.select(selection);
    lastSynced = JSON.stringify(selection);
  };
  model.on("change:selection", follow);
  follow();
  return { element, stop: () => (model.off("change:selection", follow), app.stop()) };
}

export default {
  render({ model, el }) {
    el.textContent = "The interactive views open when the kernel answers.";
    const ask = channel(model);
    let [tab, shown] = [null, Promise.resolve()];
    const openTab = { read: () => tab, write: (title) => (tab = title) };
    const draw = () => {
      shown = shown.then(async (earlier) => {
        try {
          const app = await start(model, ask, openTab);
          el.replaceChildren(app.element);
          return app;
        } catch (error) {
          el.textContent = `The workbench can't open: ${error.message}`;
        } finally {
          earlier?.stop();
        }
      });
    };
    model.on("change:_pushed", draw);
    draw();
    return () => (model.off("change:_pushed", draw), shown.then((app) => app?.stop()));
  },
};
