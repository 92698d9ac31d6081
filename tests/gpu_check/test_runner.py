import itertools
import json
import os
import select
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpu_check import catalog, machine, runner
from gpu_check.__main__ import main
from gpu_check.catalog import Part

# The fake checks need nothing of torch, and a process starts far sooner without it.
FAKE_TORCH = """
from types import SimpleNamespace as Fields
__version__, version, cuda = {version!r}, Fields(cuda={cuda!r}), Fields(is_available=lambda: False)
manual_seed, device = lambda seed: None, lambda type: Fields(type=type)
"""


@pytest.fixture(autouse=True)
def use_torch(tmp_path, monkeypatch):
    def use(version="2.11.0+cpu", cuda=None):
        (tmp_path / "torch.py").write_text(FAKE_TORCH.format(version=version, cuda=cuda))

    use()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    return use


def part(name, **fields):
    return Part(name, f"tests.gpu_check.fake_checks:{name}", **fields)


def run(parts, *arguments):
    status = main(["--device", "cpu", *arguments], parts)
    return status, json.loads(Path("gpu-check-results/results.json").read_text())


def log_of(name):
    return next(Path("gpu-check-results").glob(f"{name}*.log")).read_text()


def test_rows_that_are_skipped_or_not_judged_are_printed_and_stored_and_fail_nothing(capsys):
    status, results = run([part("passes")])
    assert (status, results["passed"], results["device"], results["torch"]) == (0, True, "cpu", "2.11.0+cpu")
    assert results["rows"][0] == {
        "check": "passes",
        "subject": "the device",
        "expected": "cpu",
        "measured": "cpu",
        "verdict": "pass",
    }
    assert [row["verdict"] for row in results["rows"]] == ["pass", "skipped", "not judged"]
    (line,) = (line for line in capsys.readouterr().out.splitlines() if "a kernel" in line)
    assert "skipped" in line


@pytest.mark.parametrize("runs_alone", [False, True])
@pytest.mark.parametrize(
    ("name", "verdicts", "cause", "logged"),
    [
        ("fails", ["fail"], "2", ""),
        ("raises", ["pass", "fail"], "ValueError: no good", "and a second line"),
        ("is_killed", ["pass", "fail"], "killed by signal 9", "last words"),
        ("exits_quietly", ["pass", "fail"], "before the check had ended", ""),
        ("gives_nothing", ["fail"], "no rows", ""),
        ("is_absent", ["fail"], "AttributeError", "Traceback"),
    ],
)
def test_a_failure_has_its_cause_and_its_log_and_stops_no_other_check(
    name, verdicts, cause, logged, runs_alone
):
    status, results = run([part(name, runs_alone=runs_alone), part("passes", runs_alone=runs_alone)])
    own = [row for row in results["rows"] if row["check"] == name]
    assert (status, results["passed"], results["complete"]) == (1, False, True)
    assert [row["verdict"] for row in own] == verdicts
    assert cause in own[-1]["measured"]
    assert logged in log_of(name)
    assert results["rows"][len(own)]["verdict"] == "pass"


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_check_that_hangs_is_killed_with_its_children(tmp_path, monkeypatch, is_interrupted):
    os.mkfifo(tmp_path / "pipe")
    pipe = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    seconds = itertools.count(0, 10)

    def monotonic():
        """The clock stands still until the check hangs."""
        if not select.select([pipe], [], [], 0)[0]:
            return 0
        if is_interrupted:
            raise KeyboardInterrupt
        return next(seconds)

    monkeypatch.setattr(runner, "time", SimpleNamespace(monotonic=monotonic, sleep=time.sleep))
    status, results = run([part("hangs", limit_s=2, environment={"PIPE": str(tmp_path / "pipe")})])

    assert (status, results["passed"], results["complete"]) == (1, False, not is_interrupted)
    assert os.read(pipe, 100) == b"started"
    assert select.select([pipe], [], [], 60)[0] and os.read(pipe, 100) == b""
    os.close(pipe)
    if not is_interrupted:
        assert [row["verdict"] for row in results["rows"]] == ["pass", "fail"]
        assert "time limit of 10 s" in results["rows"][1]["measured"]


def test_checks_are_picked_by_name_and_each_has_a_temporary_store():
    parts = [Part(name, "tests.gpu_check.fake_checks:shows_its_store") for name in "abc"]
    _, results = run(parts, "c", "a")
    assert [row["check"] for row in results["rows"]] == ["a", "c"]
    stores = {Path(row["measured"]) for row in results["rows"]}
    assert len(stores) == 2 and not any(store.parent.exists() for store in stores)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--device", "tpu"], "'tpu'"), (["gtp"], "no check named gtp"), (["--time-factor", "0"], "positive")],
)
def test_bad_arguments_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("version", "cuda", "message"),
    [
        ("2.13.0+cpu", None, "no CUDA build"),
        ("2.11.0", "13.0", "sees no GPU"),
        ("2.9.1", "12.8", "2.11 or newer"),
    ],
)
def test_cuda_without_a_suitable_torch_is_an_error_and_leaves_no_earlier_result(
    use_torch, version, cuda, message, capsys
):
    run([part("passes")])
    use_torch(version, cuda)
    assert main(["--device", "cuda"], [part("passes")]) == 2
    assert message in capsys.readouterr().err
    assert not Path("gpu-check-results/results.json").exists()


def test_missing_packages_are_named_with_the_command_that_installs_them(monkeypatch, capsys):
    monkeypatch.setattr(machine, "find_spec", lambda name: None if name in ("msgspec", "rich") else name)
    assert main(["--device", "cpu"]) == 2
    assert f"{sys.executable} -m pip install msgspec rich" in capsys.readouterr().err


def test_the_time_limits_of_the_nine_checks_add_up_to_under_ten_minutes():
    together = max(part.limit_s for part in catalog.PARTS if not part.runs_alone)
    alone = sum(part.limit_s for part in catalog.PARTS if part.runs_alone)
    ending = len(catalog.PARTS) * (runner.KILL_LIMIT_S + 0.5)
    assert len({part.check for part in catalog.PARTS}) == 9
    assert catalog.START_LIMIT_S + together + alone + ending < 600


@pytest.mark.parametrize(
    ("variables", "python", "installs"),
    [
        ([], "python3", False),
        (["PYTHON=/my/python"], "/my/python", False),
        (["PYTHON=/my/python", "DEVICE=cpu"], "/my/python", False),
        (["DEVICE=cpu"], "no-venv/bin/python", True),
    ],
)
def test_make_installs_only_for_the_cpu_and_only_if_no_python_is_named(variables, python, installs):
    command = ["make", "--dry-run", "gpu-check", "VENV=no-venv", *variables]
    environment = {"PATH": os.environ["PATH"]}
    lines = subprocess.check_output(command, cwd=runner.ROOT, env=environment, text=True).splitlines()
    assert lines[-1].startswith(f"{python} -m gpu_check")
    assert any("pip install" in line for line in lines) == installs
