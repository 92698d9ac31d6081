"""Runs whole distributed jobs, including some in which a rank dies."""

import textwrap

import workbench as wb
from tests.models import assert_all_ok, finding
from tests.processes import Python, on_one_worker
from tests.ranks import ENVIRONMENT, loopback_store, torchrun

pytestmark = on_one_worker

START = """
import os, signal, time, torch, torch.distributed as dist
from torch.distributed import destroy_process_group
from torch.distributed._functional_collectives import all_reduce
dist.init_process_group("gloo")
rank = dist.get_rank()
def step(x):
    return all_reduce(x.sin(), "sum", dist.group.WORLD) * 2
"""


def script(folder, text):
    (folder / "train.py").write_text(START + textwrap.dedent(text))
    return folder / "train.py"


def test_workbench_run_under_torchrun_outlives_the_scripts_process_group(tmp_path):
    path = script(tmp_path, "torch.compile(step, backend='eager')(torch.ones(4))\ndestroy_process_group()")
    done = torchrun("-m", "workbench", "run", path, "--backends", "eager", "--html", "r.html", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert len(wb.runs()) == done.stdout.count("2 ranks.") == 1
    assert_all_ok(run := wb.load("train"))
    assert run.timings.rank_id.tolist() == [0, 1]
    assert "In collectives" in (tmp_path / "r.html").read_text()


def test_a_rank_that_a_backend_kills_is_named_by_the_others_and_by_the_run(tmp_path):
    path = script(
        tmp_path,
        """
        import workbench as wb
        def deadly(gm, example_inputs):
            return os.kill(os.getpid(), signal.SIGKILL) if rank == 0 else gm
        wb.profile(step, torch.ones(4), backends={"eager": None, "deadly": deadly})
        """,
    )
    done = torchrun(path, cwd=tmp_path)
    assert done.returncode != 0
    assert "The run can't continue: rank 0 died" in done.stderr
    run = wb.load("step")
    assert (run.meta["status"], run.meta["missing_ranks"]) == ("incomplete", [0])
    message = finding(run, "incomplete").message
    assert "without rank 0" in message and "under deadly" in message
    assert run.ranks.status.tolist() == ["missing", "incomplete"]
    assert run.graphs.rank_id.tolist() == [0, 1]
    assert "without rank 0" in run.to_html(tmp_path / "r.html").read_text()


def test_a_rank_that_hangs_on_a_silent_one_is_ended(tmp_path):
    """There is no launcher to end the rank, and no broken connection to wake it. That happens under NCCL."""
    path = script(
        tmp_path,
        """
        import workbench as wb
        def freezing(x):
            if rank == 1:
                os.kill(os.getpid(), signal.SIGSTOP)
            return step(x)
        wb.profile(lambda x: [time.sleep(1), freezing(x)], torch.ones(4), backends=(), name="frozen")
        """,
    )
    store = loopback_store()
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    settings |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "WORKBENCH_RANK_TIMEOUT_S": "4"}
    code = f"import runpy; runpy.run_path({str(path)!r})"
    waiting, frozen = (Python(code, env={**ENVIRONMENT, **settings, "RANK": str(rank)}) for rank in (0, 1))
    with waiting, frozen:
        done = waiting.wait()
    assert done.returncode == 1
    assert "rank 1 died, or sent no heartbeat" in done.stderr
    assert "without rank 1" in finding(wb.load("frozen"), "incomplete").message


def test_a_rank_that_cannot_finish_a_failed_steps_collectives_tells_the_one_that_waits(tmp_path):
    """Rank 1 stays alive afterwards, as in a notebook, so no broken connection wakes rank 0."""
    path = script(
        tmp_path,
        """
        import itertools
        import workbench as wb
        from workbench.compat.distributed.collectives import Collective
        def out_of_memory(*arguments):
            raise torch.OutOfMemoryError("no room")
        Collective.issue_with_zeros = out_of_memory
        def failing_late(gm, example_inputs):
            calls = itertools.count()
            return lambda *inputs: 1 / 0 if rank == 1 and next(calls) >= 4 else gm(*inputs)
        try:
            wb.profile(step, torch.ones(4), backends={"late": failing_late}, trace=False, memory=False)
        finally:
            time.sleep(1000 * rank)
        """,
    )
    store = loopback_store()
    settings = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": "2"}
    settings |= {"TORCHELASTIC_USE_AGENT_STORE": "True", "WORKBENCH_RANK_TIMEOUT_S": "4"}
    code = f"import runpy; runpy.run_path({str(path)!r})"
    waiting, failing = (Python(code, env={**ENVIRONMENT, **settings, "RANK": str(rank)}) for rank in (0, 1))
    with waiting, failing:
        done = waiting.wait()
    assert done.returncode == 1
    assert "rank 1 failed with ZeroDivisionError" in done.stderr
    assert "OutOfMemoryError: no room" in done.stderr
