"""A distributed run as format 2 stores it. The fixture is never written again."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import workbench as wb
from tests.models import finding

STORE = Path(__file__).with_name("format_2")


@pytest.fixture
def folder(store):
    return next(Path(shutil.copytree(STORE, store)).iterdir())


def test_it_opens_whole():
    run = wb.load("two ranks", STORE)
    assert (run.meta["status"], run.meta["ranks"]) == ("complete", [0, 1])
    assert run.subgraphs[["rank_id", "shapes"]].values.tolist() == [[0, "float32[4]"], [1, "float32[8]"]]
    assert run.totals.backend.tolist() == ["eager", "aot_eager"] * 2
    assert run.ranks.own_us.notna().all()
    assert "f32[4]" in run.code("g0.s0") and "f32[8]" in run.rank(1).code("g0.s0")
    assert "aten::sin" in set(run.diff(0, 1).ops.name)
    assert len(wb.runs(STORE)) == 1


def test_it_is_shown_reported_and_exported_without_torch(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; import workbench as wb; from workbench import cli\n"
        "run = wb.load('two ranks', sys.argv[1])\n"
        "run.to_html('with.html'), run.to_html('without.html', source=False), run.to_tensorboard('logs')\n"
        "cli.app(['show', 'two ranks', '--rank', '1', '--store', sys.argv[1]])"
    )
    command = [sys.executable, "-c", script, STORE]
    shown = subprocess.run(command, cwd=tmp_path, check=True, capture_output=True, text=True)
    assert "Rank 1 of 2" in shown.stdout
    assert "model.py" in (tmp_path / "with.html").read_text()
    assert "model.py" not in (tmp_path / "without.html").read_text()
    assert len(list(tmp_path.glob("logs/*/rank[01].*"))) == 4


@pytest.mark.parametrize("lost", [0, 1])
def test_without_a_ranks_part_it_is_incomplete(folder, lost, tmp_path):
    shutil.rmtree(folder / "ranks" / str(lost))
    run = wb.load("two ranks")
    assert (run.meta["status"], run.meta["missing_ranks"]) == ("incomplete", [lost])
    assert f"without rank {lost}" in finding(run, "incomplete").message
    assert set(run.totals.rank_id) == {1 - lost}
    assert f"On rank {1 - lost}" in run.meta["headline"]
    assert run.to_html(tmp_path / "report.html").exists()
    with pytest.raises(wb.WorkbenchError, match=f"Rank {lost} of run"):
        run.rank(lost)


def test_a_damaged_part_is_named(folder):
    (folder / "ranks" / "1" / "manifest.json").write_text("{")
    with pytest.raises(wb.WorkbenchError, match=r"ranks/1/manifest\.json"):
        wb.load("two ranks")
