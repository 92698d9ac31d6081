"""`workbench run` is compared with `python`, each in a process of its own."""

import subprocess
import sys

import pytest

import workbench as wb

MODEL = """
import sys, torch
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
def step():
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
THREADS = """
import atexit, pickle, threading
class Settings: ...
def save(who):
    print(who, len(pickle.dumps(Settings())), flush=True)
def after_the_main_thread():
    threading.main_thread().join()
    step()
    save("thread")
print(__name__, __file__, __package__, sys.argv, sys.path[0])
atexit.register(save, "atexit")
threading.Thread(target=after_the_main_thread).start()
step()
"""


def start(folder, *words):
    return subprocess.run(
        [sys.executable, *words], cwd=folder, capture_output=True, text=True, timeout=240, check=False
    )


def watch(folder, *words):
    return start(folder, "-c", "from workbench.cli import main; main()", "run", "--backends", "", *words)


@pytest.mark.parametrize("target", [["jobs/__main__.py"], ["-m", "jobs"]], ids=["script", "package"])
def test_threads_atexit_and_main_are_as_under_python(tmp_path, target):
    (tmp_path / "jobs").mkdir()
    (tmp_path / "jobs" / "__main__.py").write_text(MODEL + THREADS)
    expected = start(tmp_path, *target, "--steps", "a b").stdout.splitlines()
    watched = watch(tmp_path, *target, "--", "--steps", "a b")
    lines = watched.stdout.splitlines()
    assert (watched.returncode, len(expected)) == (0, 3), watched.stderr
    assert [*lines[:2], lines[-1]] == expected
    assert wb.load(wb.runs().id[0]).observed.step.tolist() == [0, 1]


def test_a_window_stops_an_endless_job_that_catches_exceptions(tmp_path):
    (tmp_path / "train.py").write_text(
        MODEL
        + """
import itertools, threading
threading.Thread(target=threading.Event().wait).start()
try:
    for number in itertools.count():
        try:
            step()
        except Exception:
            pass
finally:
    print("stopped in step", number, {"pandas", "pyarrow"} & set(sys.modules))
"""
    )
    watched = watch(tmp_path, "train.py", "--steps", "10:13")
    run = wb.load("train")
    assert (watched.returncode, run.meta["status"]) == (0, "complete")
    assert watched.stdout.startswith("stopped in step 12 set()\n") and "A real step takes" in watched.stdout
    assert run.observed.step.tolist() == [10, 11, 12]


def test_an_exception_has_pythons_traceback_and_status(tmp_path):
    (tmp_path / "train.py").write_text(MODEL + "step(); step(); step()\nraise KeyError('mine')")
    plain, watched = start(tmp_path, "train.py"), watch(tmp_path, "train.py")
    assert watched.returncode == plain.returncode == 1
    assert watched.stderr.endswith(plain.stderr[plain.stderr.index("Traceback") :])
    run = wb.load("train")
    assert (run.meta["status"], len(run.observed)) == ("incomplete", 3)
