// The list of stored runs, with buttons that act on the ticked ones.
import { button, fill, h, isShown, quiet, searchBox } from "./dom.js";
import { counted } from "./units.js";

const MOST_RUNS_LISTED = 200;

const minuteOf = (row) => new Date(row.created).toLocaleString("sv").slice(0, 16);
const appearance = (row) => `${minuteOf(row)} ${row.name}`;

export async function runsBlock(_, { host, open }) {
  let [rows, words] = [[], []];
  const ticked = new Set();
  const [body, form, notes] = [h("tbody"), h("div"), h("div")];
  const keys = () => [...ticked];
  const chosen = () => rows.filter((row) => ticked.has(row.key));
  const matching = () =>
    rows.filter((row) =>
      words.every((word) =>
        word === "complete" ? row.status === word : Object.values(row).join(" ").toLowerCase().includes(word),
      ),
    );

  async function attempt(act) {
    try {
      await act();
    } catch (error) {
      fill(form, h("p.wb-failure", { role: "alert" }, error.message));
    }
  }

  const show = (how, which) =>
    attempt(async () => {
      const address = await host.request("open", how, which);
      if (isShown(body)) await open(address); // A double click sends two requests.
    });

  /**
   * Asks for confirmation before it calls `act`. If `value` is given, it also shows a text field with that
   * value.
   */
  function ask(question, verb, act, value = null) {
    const input = value !== null && h("input", { type: "text", value, "aria-label": question });
    const opener = document.activeElement;
    // Without the focus, the next keys would be the notebook's shortcuts.
    const leave = () => (actions.includes(opener) && !opener.disabled ? opener : filter).focus();
    const onsubmit = (event) => {
      event.preventDefault();
      attempt(() => act(input?.value).finally(refresh)).then(leave);
    };
    const cancel = button("Cancel", () => {
      fill(form);
      leave();
    });
    // JupyterLab cancels what Enter does by default in any text field of a cell, so the key is handled here.
    const onkeydown = (event) => {
      if (event.isComposing) return;
      if (event.key === "Escape") cancel.click();
      if (event.key === "Enter" && event.target === input) onsubmit(event);
    };
    fill(
      form,
      h(
        "form.wb-controls",
        { onsubmit, onkeydown },
        h("span", {}, question),
        input,
        h("button.wb-button", {}, verb),
        cancel,
      ),
    );
    (input || cancel).focus();
  }

  const actions = [
    ["Open", (n) => n === 1, () => show("run", keys())],
    ["Diff", (n) => n === 2, () => show("diff", keys())],
    ["Compare", (n) => n > 1, () => show("compare", keys())],
    [
      "Rename",
      (n) => n === 1,
      () => ask("New name", "Save", (name) => host.request("rename", keys()[0], name), chosen()[0].name),
    ],
    [
      "Tag",
      (n) => n > 0,
      () => {
        const [question, tags] =
          ticked.size > 1
            ? ["Tags to add, separated by commas", []]
            : ["Tags, separated by commas", chosen()[0].tags];
        ask(question, "Save", (text) => host.request("tag", keys(), text.split(",")), tags.join(", "));
      },
    ],
    [
      "Delete",
      (n) => n > 0,
      () => {
        const names =
          chosen()
            .slice(0, 5)
            .map((row) => row.name)
            .join(", ") + (ticked.size > 5 ? ", …" : "");
        ask(`Delete ${counted(ticked.size, "run")} permanently (${names})?`, "Yes, delete", () =>
          host.request("delete", keys()),
        );
      },
    ],
  ].map(([title, applies, act]) => Object.assign(button(title, act), { applies }));

  function tick(some, isOn) {
    for (const { key } of some) ticked[isOn ? "add" : "delete"](key);
    for (const action of actions) action.disabled = !action.applies(ticked.size);
    fill(
      count,
      ticked.size ? `${ticked.size} ticked` : "Tick one run to open it, two to diff, more to compare.",
    );
    fill(form); // Any open question was about the runs that were ticked before.
  }

  function draw() {
    const found = matching();
    // Runs that the filter hides are unticked, so that no action applies to them.
    tick(
      chosen().filter((row) => !found.includes(row)),
      false,
    );
    const times = new Map();
    for (const row of rows) times.set(appearance(row), (times.get(appearance(row)) ?? 0) + 1);
    // Runs of one name from one minute would look the same, so they also show their ids.
    const idOf = (row) => times.get(appearance(row)) > 1 && row.key;
    const line = (row) =>
      h(
        "tr",
        {},
        h(
          "td",
          {},
          h("input", {
            type: "checkbox",
            checked: ticked.has(row.key),
            "aria-label": ["Tick", row.name, idOf(row)].filter(Boolean).join(" "),
            onchange: ({ target }) => tick([row], target.checked),
          }),
        ),
        h(
          "td",
          {},
          h(
            "button.wb-link",
            { type: "button", title: row.id, onclick: () => show("run", [row.key]) },
            row.name,
          ),
          idOf(row) && h("div.wb-quiet.wb-short", {}, idOf(row)),
        ),
        h(
          "td",
          {},
          row.tags.map((tag) => h("span.wb-tag", {}, tag)),
        ),
        h("td.wb-short", {}, minuteOf(row)),
        h("td", {}, row.device),
        h("td", {}, row.backends.replaceAll(",", ", ")),
        h(
          "td.wb-long",
          {},
          row.status !== "complete" && h("span.wb-failed", {}, `${row.status}. `),
          row.headline,
        ),
      );
    fill(body, found.slice(0, MOST_RUNS_LISTED).map(line));
    all.checked = false;
    const none = rows.length
      ? "No run matches."
      : "The store has no runs yet. Make one with %workbench or wb.profile.";
    fill(
      more,
      found.length > MOST_RUNS_LISTED
        ? `The newest ${MOST_RUNS_LISTED} of ${found.length} are listed.`
        : !found.length && none,
    );
  }

  async function refresh() {
    const listed = await host.request("runs");
    rows = listed.rows;
    tick(
      keys()
        .filter((key) => !rows.some((row) => row.key === key))
        .map((key) => ({ key })),
      false,
    );
    fill(
      notes,
      listed.errors.map((error) => h("p.wb-failure", {}, error)),
    );
    draw();
  }

  const [count, more] = [h("span.wb-quiet"), quiet(" ")];
  const all = h("input", {
    type: "checkbox",
    "aria-label": "Tick all",
    onchange: () => {
      tick(matching().slice(0, MOST_RUNS_LISTED), all.checked);
      for (const box of body.querySelectorAll("input")) box.checked = all.checked;
    },
  });
  const filter = searchBox("Filter by name, tag or more", () => {
    words = filter.value.toLowerCase().split(/\s+/);
    draw();
  });
  await refresh();
  const heads = [all, "Name", "Tags", "Created", "Device", "Backends", "Result"].map((title) =>
    h("th", {}, title),
  );
  return h(
    "div.wb-runs",
    {},
    h(
      "div.wb-controls",
      {},
      filter,
      actions,
      button("Refresh", () => attempt(refresh)),
      count,
    ),
    form,
    h("div.wb-rows", {}, h("table", {}, h("thead", {}, h("tr", {}, heads)), body)),
    more,
    notes,
  );
}
