"""Reports with ``source=False``: nothing private gets out, and every row and figure stays."""

import importlib
import json
import pickle
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import workbench as wb
from tests.made_up_variants import FAST_TRACE, SLOW_TRACE, crossing, row, swept, tuned
from tests.models import profile, raising
from tests.reports import Report
from tests.traces import kernel, launch, span, step
from workbench.record import schema

pytestmark = pytest.mark.xdist_group("views")

MARKER = "zqmarker"
SHAPES = [f"{MARKER}/patients", rf"C:\Secret {MARKER}\x", f"{MARKER}.csv", MARKER]
PATHS = SHAPES[:2]
# The manual says that these stay. Ids and words of the workbench's own can't hold the user's text, and
# names stay unless they may be paths. A marker goes into every other column of the schema, also a new one.
OWN = {
    *(
        "graph",
        "subgraph",
        "phase",
        "status",
        "verdict",
        "check",
        "basis",
        "kind",
        "cause",
        "scope",
        "severity",
    ),
    *("fingerprint", "measured_as", "category", "program", "shape", "dtype", "source_subgraph"),
    *("memory.source", "breaks.summary", "recompiles.summary", "findings.code"),
    *("breakdown.part", "breakdown.detail"),
}
JOINED_NAMES = {"backend", "against", "node", "nodes", "device", "edges.source", "edges.target"}
NAMES = {
    *(
        "function",
        "label",
        "shapes",
        "ambient",
        "target",
        "module",
        "uncounted",
        "skipped",
        "library",
        "name",
    ),
    *("op", "thread", "stream", "pool", "optimizer", "edges.argument"),
}
OWN_KEYS = {"status", "created", "imported", "backends", "backend_names", "job", "limits", "device"}
# Their text is joined with the tables', so `with_variants` puts the marker into both.
OWN_KEYS |= {"benchmark", "tune"}
NAMED_KEYS = {"step", "headline", "device_name", "platform", "versions", "output_summary"}
NAMED_KEYS |= {"eager_flops"}

MODEL = f"""\
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = torch.nn.ModuleDict({{"{MARKER}/a": torch.nn.Linear(4, 4)}})

    def forward(self, x, options):
        with torch.profiler.record_function("load {MARKER}.csv"):
            y = self.heads["{MARKER}/a"](x)  # {MARKER}
        print("{MARKER}", end="")
        return y.sin() * len(options["{MARKER}`s"])
"""


def snapshot(folder, name, lines):
    sizes = {line: 512 * line for line in lines}
    frames = {n: [{"filename": f"{MARKER}/model.py", "line": n % 4, "name": f"f{n}"}] for n in lines}
    trace = [{"action": "alloc", "addr": 2**20 * n, "size": sizes[n], "frames": frames[n]} for n in lines]
    blocks = [{"size": size, "requested_size": size, "state": "active_allocated"} for size in sizes.values()]
    segment = {"device": 0, "address": 0, "total_size": sum(sizes.values()), "segment_type": "small"}
    content = {"segments": [{**segment, "blocks": blocks}], "device_traces": [trace]}
    (folder / f"{name}.pickle").write_bytes(pickle.dumps(content))
    return wb.import_snapshot(folder / f"{name}.pickle")


def trace(folder, line):
    frames = [
        span(f"{MARKER}/a.py({line + n}): f{n}", 5 + n, 60 - 2 * n, "python_function") for n in range(3)
    ]
    ranges = [span(text, 70 + 5 * n, 4, "user_annotation") for n, text in enumerate(SHAPES)]
    work = [span("aten::mm", 10, line), launch(11, 1), kernel(f"k<(lambda at {PATHS[0]}.cu)>", 20, 9, 1)]
    events = [step(1, 0, 100), *frames, *ranges, *work, kernel("unlinked", 40, 5, 99)]
    (folder / f"{MARKER}.json").write_text(json.dumps({"traceEvents": events}))
    return wb.import_trace(folder / f"{MARKER}.json", name=f"line {line}")


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    folder = tmp_path_factory.mktemp(MARKER)
    (folder / f"{MARKER}_net.py").write_text(MODEL)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        model = torch.compile(importlib.import_module(f"{MARKER}_net").Net(), backend="eager")
    backends = {"eager": None, PATHS[0]: "aot_eager", "bad": raising(OSError(f"no {SHAPES[2]}"))}
    with wb.capture(name=f"load('{SHAPES[2]}')", backends=backends, store=folder) as recording:
        for text in (MARKER, f"{MARKER}2", MARKER, MARKER):
            model(torch.ones(2, 4), {f"{MARKER}`s": text}).sum().backward()
    return recording.run


def with_variants(store):
    """A sweep and a tuned run, with the marker wherever the user's text can be."""
    labels = "plain", PATHS[0]
    values = {"batch": [1, 64, 256], f"{MARKER}_kind": [SHAPES[2]]}
    where = f"batch 256, {MARKER}_kind {SHAPES[2]}"
    findings = [
        {"code": "lower-precision", "message": f"{PATHS[0]} was checked in bfloat16 at {where}."},
        {"code": "backend-oom", "message": f"plain ran out of memory at {where}: {MARKER}"},
        {"code": "metric-failed", "message": f"The metric failed for plain: OSError: {MARKER}"},
        {"code": "no-worker", "message": f"No worker could start: PicklingError: {MARKER}"},
    ]
    sweep = swept(
        store,
        values,
        lambda batch, **_: crossing(batch, labels=labels),
        traces=dict(zip(labels, (SLOW_TRACE, FAST_TRACE), strict=True)),
        findings=[{**each, "severity": "warning"} for each in findings],
        variants=dict.fromkeys(labels, f"config of {MARKER}"),
        items=f"batch × {MARKER}_kind",
    )
    rows = {"as it stands": row(dropped=f"it failed: {MARKER}"), PATHS[0]: row(0.5, precision="bfloat16")}
    return sweep, tuned(store, rows, winner=PATHS[0], recipe=f"# {MARKER}")


def report_of(subject, folder, *, source=False):
    return Report(subject.to_html(folder / "report.html", source=source))


def assert_no_marker(subject, folder):
    text = report_of(subject, folder).everything
    assert [text[max(found.start() - 80, 0) : found.end() + 40] for found in re.finditer(MARKER, text)] == []


def test_the_users_paths_code_values_and_errors_are_in_no_document(watched, tmp_path):
    assert {"graph-break", "recompile", "backend-failed"} <= set(watched.findings.code)
    traces = trace(tmp_path, 20), trace(tmp_path, 30)
    snapshots = snapshot(tmp_path, "a", range(1, 8)), snapshot(tmp_path, "b", range(2, 9))
    diffs = [watched.diff(), wb.diff(*traces), wb.diff(*snapshots)]
    for subject in (wb.compare([watched, traces[0], snapshots[0]]), *diffs):
        assert MARKER in report_of(subject, tmp_path, source=True).everything
        assert_no_marker(subject, tmp_path)
    shown = report_of(watched, tmp_path).everything
    assert "forward after a graph break recompiled once" in shown and "Graph break, reached 4 times" in shown


def test_a_sweeps_text_and_a_recipe_are_in_no_document_and_the_sentences_and_figures_stay(store, tmp_path):
    shown = []
    for run in with_variants(store):
        full, redacted = (report_of(run, tmp_path, source=source) for source in (True, False))
        assert MARKER in full.everything and MARKER not in redacted.everything
        assert sorted(map(repr, figures_in(full.documents))) == sorted(
            map(repr, figures_in(redacted.documents))
        )
        shown.append(redacted.text)
    sweep, search = shown
    assert re.search(r"\[hidden \d+\] is faster at batch 64 \(2.00× as fast as plain\)", sweep)
    assert "was checked in bfloat16 at batch 256" in sweep and "The metric failed for plain: OSError" in sweep
    assert "in bfloat16, with a relative error of 2.0e-07" in search and "it failed: [hidden" in search
    assert "The recipe is code. This report leaves out code and paths." in search


def plant(folder):
    """Adds a marker to each text of a stored run, and gives the run a new key and a new kind of finding."""
    for file in folder.rglob("tables/*.parquet"):
        table = schema.conform(file.stem, pd.read_parquet(file))
        for column in table.select_dtypes(["object", "string"]):
            known = {column, f"{file.stem}.{column}"}
            if known & (OWN | JOINED_NAMES) or column not in schema.TABLES[file.stem]:
                continue
            is_name = known & NAMES or (file.stem == "findings" and column != "file")
            table[column] = table[column].fillna("") + " ".join(["", *(PATHS if is_name else SHAPES[2:])])
        if file.stem == "findings":
            new = {"code": "newly-added", "severity": "error", "message": MARKER, "fix": MARKER}
            table = schema.make_table("findings", [*schema.records(table), new])
        table.to_parquet(file)

    def marked(value, marker):
        if isinstance(value, dict):
            return {key: marked(inner, marker) for key, inner in value.items()}
        if isinstance(value, list):
            return [marked(inner, marker) for inner in value]
        return f"{value} {marker}" if isinstance(value, str) else value

    for file in folder.rglob("manifest.json"):
        manifest = json.loads(file.read_text())
        for key in manifest["meta"].keys() - OWN_KEYS:
            manifest["meta"][key] = marked(manifest["meta"][key], PATHS[0] if key in NAMED_KEYS else MARKER)
        manifest["meta"].update(newly_added={MARKER: [MARKER]}, stopped_by=MARKER, activity=MARKER)
        manifest["meta"]["status"] = "incomplete"
        file.write_text(json.dumps(manifest))
    for file in folder.rglob("code/*.txt"):
        file.write_text(f"# {MARKER}\n{file.read_text()}")
    (folder / "labels.json").write_text(json.dumps({"name": PATHS[0], "tags": PATHS}))
    return wb.load(folder)


def test_a_marker_in_every_stored_text_gets_into_no_document(run, watched, tmp_path):
    older = sorted((Path(__file__).parents[1] / "record").glob("format_*/*/manifest.json"))
    estimate = wb.estimate(torch.nn.Linear(2, 2), (torch.ones(2),))
    made = [run, watched, estimate, trace(tmp_path, 20), snapshot(tmp_path, "a", range(1, 8))]
    made += with_variants(tmp_path / "variants")
    for n, folder in enumerate([*(each.path for each in made), *(file.parent for file in older)]):
        planted = plant(Path(shutil.copytree(folder, tmp_path / str(n))))
        assert_no_marker(planted, tmp_path)
        assert_no_marker(wb.diff(wb.load(folder), planted), tmp_path)
    assert len(older) >= 2


def figures_in(document):
    """The numbers of each table and chart. Rows with equal numbers may be in another order."""
    if isinstance(document, list):
        return [found for item in document for found in figures_in(item)]
    if not isinstance(document, dict):
        return []
    if document.get("type") == "table":
        numeric = [column["numeric"] for column in document["columns"]]
        return [sorted([cell for cell, n in zip(row, numeric, strict=True) if n] for row in document["rows"])]
    if document.get("type") == "findings":
        return [[row["severity"] for row in document["rows"]]]
    if "figure" in document:
        series = (trace.get(axis) for trace in document["figure"]["data"] for axis in "xy")
        return [
            [[n for n in values if not isinstance(n, str)] for values in series if isinstance(values, list)]
        ]
    if "lanes" in document:
        return [[row["duration"] for lane in document["lanes"] for row in lane["rows"]]]
    return figures_in(list(document.values()))


def test_every_table_chart_and_timeline_has_the_same_rows_and_figures(run, watched, tmp_path):
    traces = trace(tmp_path, 20), trace(tmp_path, 30)
    snapshots = snapshot(tmp_path, "a", range(1, 8)), snapshot(tmp_path, "b", range(2, 9))
    for subject in (run, watched, traces[0], snapshots[0], wb.diff(*traces), wb.diff(*snapshots)):
        full, redacted = (
            sorted(map(repr, figures_in(report_of(subject, tmp_path, source=source).documents)))
            for source in (True, False)
        )
        assert full and redacted == full
    documents = report_of(snapshots[0], tmp_path).documents.values()
    (history,) = (document for document in documents if "peak" in document)
    owners = dict(zip(history["size"], history["owner"], strict=True))
    assert len({owners[512 * n] for n in range(1, 8)}) == 7


def test_a_callers_file_and_a_skipped_steps_error_leave_the_sentences(tmp_path):
    run = profile(torch.sin, torch.ones(2), backends=("eager",))
    place = {"caller_file": f"/a/{MARKER}.py", "caller_line": 3, "reason": f"{MARKER} is odd."}
    place |= {"detail": f"It calls {MARKER}.", "subject": f"{MARKER}.load"}
    message = f"Graph break in lib, called from {MARKER}.py:3, reached once: it breaks ({MARKER} is odd)."
    message += f' It calls (`{MARKER}.load`). Its text is: "{MARKER} is odd. It calls {MARKER}".'
    tables = {
        "breaks": schema.make_table("breaks", [place]),
        "findings": schema.findings_table([schema.Finding("graph-break", "warning", message)]),
        "totals": run.totals.assign(status="skipped", error=MARKER),
    }
    manifest = json.loads((run.path / "manifest.json").read_text())
    manifest["tables"] += tables
    manifest["meta"]["headline"] = f"No verdict for the step, as not all of it was measured: {MARKER}."
    (run.path / "manifest.json").write_text(json.dumps(manifest))
    for name, table in tables.items():
        table.to_parquet(run.path / "tables" / f"{name}.parquet")
    assert_no_marker(run := wb.load(run.id), tmp_path)
    text = report_of(run, tmp_path).text
    assert re.search(r"called from \[file \d\]:3, reached once", text) and "No verdict for the step" in text
