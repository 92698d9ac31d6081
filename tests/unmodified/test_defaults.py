"""What users run: real, vectorised Inductor, all threads, all rounds, and none of `tests/economies.py`."""

import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import workbench as wb
from tests.models import assert_all_ok, statuses

pytestmark = pytest.mark.xdist_group("unmodified")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_VEC_ISA_OK"}
    ended = subprocess.run(
        [sys.executable, "-m", "tests.unmodified.job"],
        cwd=Path(__file__).parents[2],
        env={**environment, "WORKBENCH_STORE": str(store)},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    facts = json.loads(ended.stdout.splitlines()[-1])
    return SimpleNamespace(run=wb.load("training", store), wrong=wb.load("wrong", store), **facts)


def test_the_process_has_none_of_the_suites_economies(job):
    assert job.frozen_objects == 0
    assert job.threads == [job.run.meta["threads"]] * 2
    assert job.has_vector_instructions or platform.machine() != "x86_64"


def test_vectorised_kernels_pass_the_check_and_get_a_verdict(job):
    assert_all_ok(job.run)
    assert ("at::vec::" in job.run.code("g0.s0", "inductor")) == job.has_vector_instructions
    inductor = job.run.totals.set_index("backend").loc["inductor"]
    assert inductor.ratio_low <= inductor.ratio <= inductor.ratio_high
    assert inductor.rounds >= 6 and inductor.check == "elementwise"


def test_an_error_of_one_percent_is_a_mismatch(job):
    assert statuses(job.wrong, "wrong") == {"mismatch"}


def test_kernels_lead_back_to_their_nodes_in_both_phases(job):
    events = job.run.events
    kernels = events[(events.backend == "inductor") & (events.kind == "kernel")]
    assert set(kernels.phase) == {"forward", "backward"}
    assert kernels.nodes.notna().all()


def test_the_eager_peak_is_that_of_torchs_own_allocation_events(job):
    assert job.run.totals.peak_bytes[0] == pytest.approx(job.peak_bytes, rel=0.01)


def test_the_users_gradients_are_left_as_they_were(job):
    assert job.gradients_kept
