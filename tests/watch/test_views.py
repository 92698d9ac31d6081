"""Every view of a watched job starts with its real steps."""

import pytest

import workbench as wb
from tests.watch.job import train
from workbench.views.sheets import real_steps


@pytest.fixture
def run(clock):
    with wb.capture(backends=("eager",)) as recording:
        train(clock, [1, 2, 3, 4, 5, 6])
    return recording.run


def test_the_chart_stacks_each_steps_phases(run):
    bars = {bar.name: list(bar.y) for bar in wb.figures.observed(run).data}
    assert bars == {
        "data": [1, 2, 3, 4, 5, 6],
        "forward": [20] * 6,
        "backward": [40] * 6,
        "optimizer": [5] * 6,
    }


def test_a_long_job_is_shown_in_groups(run):
    assert "mean times" in real_steps.legend(run, 3) and "mean times" not in real_steps.legend(run, 6)
    assert len(real_steps.steps(run, 3).rows) == 3


def test_the_report_gives_the_real_step_before_the_replays(run, tmp_path):
    run.to_html(tmp_path / "report.html")
    text = (tmp_path / "report.html").read_text()
    assert text.index("A real step takes 70.0 ms") < text.lower().index("replay")
