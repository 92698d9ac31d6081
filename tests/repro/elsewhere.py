"""Runs repro scripts in a new process, in which the workbench can't be imported."""

import os
import subprocess
import sys
from pathlib import Path

_EACH_SCRIPT = """
import runpy, sys
sys.modules["workbench"] = None
for script in sys.argv[1:]:
    try:
        runpy.run_path(script, run_name="__main__")
        ending = "passed"
    except BaseException as error:
        ending = " ".join(str(error).split())
    print("ENDED", ending)
"""


def endings_of(*scripts):
    """For each script, `passed` or the text of its error."""
    done = subprocess.run(
        [sys.executable, "-c", _EACH_SCRIPT, *scripts],
        capture_output=True,
        text=True,
        cwd="/",
        env={**os.environ, "PYTHONPATH": str(Path(__file__).parents[2])},
        check=True,
    )
    return [line.removeprefix("ENDED ") for line in done.stdout.splitlines() if line.startswith("ENDED ")]
