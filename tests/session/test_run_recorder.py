"""Results are stored as they come, at a cost that doesn't grow with the run."""

import shutil
from collections import Counter

import pytest
import torch
from torch import nn

import workbench as wb
from tests.models import distorting, finding, profile
from workbench.record import files


def chain(length):
    """Each layer is a subgraph with a fingerprint of its own."""
    return nn.Sequential(*(nn.Linear(width, width + 1) for width in range(2, 2 + length))).eval()


@pytest.fixture
def killed(store, tmp_path):
    """The run as a kill would leave it while the backend compiles its last subgraph, and the whole run."""
    compiled = []

    def rewriting(gm, example_inputs):
        if len(compiled) == 4:
            shutil.copytree(store, tmp_path / "killed")
        compiled.append(gm)
        return (
            distorting(torch.neg)(gm, example_inputs) if len(compiled) == 2 else aot_eager(gm, example_inputs)
        )

    aot_eager = torch._dynamo.lookup_backend("aot_eager")
    with torch.no_grad():
        backends = {"eager": None, "mine": rewriting}
        whole = profile(chain(5), torch.ones(3, 2), split="module", backends=backends, end_to_end=False)
    return tmp_path / "killed" / whole.id, whole


def test_a_killed_run_has_every_comparison_that_had_ended(killed):
    run, whole = wb.load(killed[0]), killed[1]
    is_measured = run.timings.status != "skipped"
    assert is_measured.sum() == 8
    assert run.timings[is_measured].equals(whole.timings[is_measured])
    last = run.timings[~is_measured].subgraph.iloc[0]
    expected = whole.compiles[whole.compiles.subgraph != last]
    assert sorted(run.compiles.to_csv(index=False).split()) == sorted(expected.to_csv(index=False).split())
    for subgraph in run.timings[is_measured].subgraph:
        assert run.code(subgraph, "mine") == whole.code(subgraph, "mine")
    assert finding(whole, "backend-mismatch").message.startswith(finding(run, "backend-mismatch").message)
    assert f"checking {last} " in finding(run, "incomplete").message
    assert run.totals.parts_us.isna().all()
    assert not (whole.path / "updates.jsonl").exists()


def test_an_update_that_was_cut_short_is_ignored_and_a_damaged_one_is_named(killed):
    before, path = wb.load(killed[0]).timings, killed[0] / "updates.jsonl"
    files.append(path, b'{"result": "x", "rows": {"tim')
    assert wb.load(killed[0]).timings.equals(before)
    files.append(path, b"\n")
    with pytest.raises(wb.WorkbenchError, match=r"updates\.jsonl"):
        wb.load(killed[0])


def test_more_subgraphs_cause_no_more_rewrites_of_tables_or_the_manifest(monkeypatch):
    written, write = Counter(), files.write
    monkeypatch.setattr(
        files, "write", lambda path, content: written.update([path.name]) or write(path, content)
    )
    counts = []
    for length in (3, 12):
        written.clear()
        with torch.no_grad():
            profile(chain(length), torch.ones(3, 2), split="module", backends=("eager",))
        counts.append((written["manifest.json"], written["timings.parquet"]))
    assert counts[0] == counts[1]
