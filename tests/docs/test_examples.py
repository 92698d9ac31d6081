"""Runs every example of README.md and docs/, a page at a time, in an IPython shell and an empty folder.

- A `python` block is a cell. One that starts with a comment such as ``# train.py`` is also saved as that.
- Each line of an `sh` block is a command. Only those that start with a key of `NOT_RUN` are left out.
- A page that links to the guide's setup starts with it.

To be quick, `dynamo-eager` replaces Inductor and the demo's model is tiny, unless the variable
WORKBENCH_TEST_INDUCTOR is set. For a `torchrun` line, the ranks are forked on loopback, with the variables
that torchrun would set.
"""

import contextlib
import os
import pickle
import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from IPython.utils.capture import capture_output

import workbench as wb
from tests.docs.pages import PAGES, blocks, links
from tests.docs.shortcuts import make_cheap
from tests.importers.memory_snapshot.test_importer import SNAPSHOT
from tests.processes import Python, on_one_worker, run_python
from tests.ranks import ENVIRONMENT, loopback_store
from workbench import cli

NOT_RUN = {
    "pip ": "It would change the environment.",
    "nsys ": "It needs Nsight Systems and a GPU.",
    "torchrun --nproc-per-node 2 -m workbench run ": "It is slow, and tests/distributed runs this command.",
}
# Only CUDA can record these, so the test writes a made-up snapshot under each name.
READERS_SNAPSHOTS = "oom.pickle", "before.pickle", "after.pickle"
WRONG_BACKENDS = {"sloppy", "steep", "buggy"}
WITH_NAN = "roots", "distance"
CHEAPLY = "from tests.docs.shortcuts import make_cheap; make_cheap(setattr); import runpy, sys;"


def workbench(*arguments):
    status = cli.app(list(arguments), standalone_mode=False)
    # `check` may exit with 1 because of a measured time, and no test may depend on a time.
    assert status in ((0, 1) if arguments[0] == "check" else (0, None))


def run_pytest(*arguments):
    pytest.importorskip("pytest_benchmark")
    code = f"{CHEAPLY} import pytest; sys.exit(pytest.main())"
    done = run_python(code, "-p", "no:logging", *arguments, env=ENVIRONMENT)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "benchmark" in done.stdout and "skipped" not in done.stdout


def torchrun(option, count, script):
    assert option == "--nproc-per-node"
    code = f"{CHEAPLY} runpy.run_path({script!r}, run_name='__main__')"
    store = loopback_store()
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "WORLD_SIZE": count}
    job |= {"TORCHELASTIC_USE_AGENT_STORE": "True", **ENVIRONMENT}
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(Python(code, env={**job, "RANK": str(rank)})) for rank in range(int(count))
        ]
        for done in [rank.wait() for rank in ranks]:
            assert done.returncode == 0, done.stderr
    assert wb.load(wb.runs().id[0]).meta["ranks"] == list(range(int(count)))


PROGRAMS = {"workbench": workbench, "pytest": run_pytest, "torchrun": torchrun}


def run_command(line):
    words = shlex.split(line, comments=True)
    if words and not line.startswith(tuple(NOT_RUN)):
        assert words[0] in PROGRAMS, f"Add {words[0]} to PROGRAMS, or to NOT_RUN with the reason."
        PROGRAMS[words[0]](*words[1:])


def run_block(shell, block):
    assert block.info in ("python", "sh")
    if block.info == "sh":
        for line in block.content.splitlines():
            run_command(line)
        return
    if name := re.match(r"# (\w+\.py)\n", block.content):
        Path(name[1]).write_text(block.content)
    with capture_output() as output:
        shell.run_cell(block.content, store_history=True).raise_error()
    assert "Traceback" not in output.stdout  # IPython only prints the error of a value that can't be shown.


@pytest.fixture
def shell(tmp_path, monkeypatch):
    make_cheap(monkeypatch.setattr)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setattr(sys, "path", list(sys.path))
    # pytest-benchmark switches itself off in what it takes for a worker of xdist.
    for name in [name for name in os.environ if name.startswith("PYTEST_XDIST")]:
        monkeypatch.delenv(name)
    for name in READERS_SNAPSHOTS:
        Path(name).write_bytes(pickle.dumps(SNAPSHOT))
    shell = InteractiveShell.instance(colors="nocolor")
    shell.system = run_command
    yield shell
    shell.restore_sys_module_state()
    InteractiveShell.clear_instance()
    torch.compiler.reset()


def what_the_guide_says(names):
    assert names["run"].totals.verdict.notna().all()
    assert names["broken"].breaks.cause.tolist() == ["branch"]
    assert names["diff"].nodes.ops_a.str.contains("sigmoid").any()
    assert names["recording"].run.recompiles[["cause", "argument", "old", "new"]].values.tolist() == [
        ["shape", "x", "[8, 64]", "[16, 64]"],
        ["shape", "x", "[16, 64]", "[24, 64]"],
    ]
    assert "def optimize(fn):" in names["tuned"].recipe
    assert set(names["rewrite"].sweep.status) == {"ok"}
    assert names["plan"].recomputed_us > 0
    assert "layer_norm" in "".join(names["change"].code.text)
    assert "from sqrt" in names["nan"].findings.message[0]
    assert set(names["wrong"].timings.query("backend == 'sloppy'").status) == {"mismatch"}
    measured = names["quick"].timings.query("status == 'ok'").merge(names["quick"].subgraphs)
    assert set(measured.label) == {"blocks.1"}


def case(page):
    forks = any(re.search(r"^!?(torchrun|pytest) ", block.content, re.M) for block in blocks(page))
    return pytest.param(page, marks=[on_one_worker] * forks)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if blocks(page)])
def test_the_examples_run_and_every_backend_in_them_works(page, shell):
    setup = blocks("docs/guide.md")[:1] if "guide.md#setup" in links(page) else []
    Path("train.py").write_text(blocks("docs/guide.md")[0].content)  # The README runs the reader's own.
    for block in (*setup, *blocks(page)):
        if "thunder" in block.content and block.info == "python" and not find_spec("thunder"):
            pytest.skip("Thunder is missing")
        print(f"The block at line {block.map[0] + 1}")
        run_block(shell, block)

    # A backend's failure raises no exception, so look for it in the stored runs.
    for run in map(wb.load, wb.runs().id):
        assert run.meta["status"] == "complete"
        if "imported" not in run.meta and WRONG_BACKENDS.isdisjoint(run.meta["backends"]):
            assert set(run.totals.status) <= {"ok", "skipped"}, run.totals.error.tolist()
            errors = run.findings.query("severity == 'error'")
            assert errors.code.tolist() == ["non-finite"] * (run.name in WITH_NAN), errors.message.tolist()
    if page == "docs/guide.md":
        what_the_guide_says(shell.user_ns)
