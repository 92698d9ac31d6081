"""Compares the time to import the workbench and to list a store with ``import torch``.

Each time is from a fresh process, and the commands take turns.

python benchmarks/startup.py
"""

from __future__ import annotations

import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from workbench.demo import profile_demo

ROUNDS, FEW, MANY = 7, 20, 1000
_LIST = "from time import time; import workbench as wb; start = time(); wb.runs(%r); print(time() - start)"


def seconds(*arguments: str) -> float:
    """Runs Python, and returns the number that it prints, or else the time that the whole process took."""
    start = time.perf_counter()
    printed = subprocess.run([sys.executable, *arguments], check=True, capture_output=True, text=True).stdout
    return float(printed) if printed[:1].isdigit() else time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        run = profile_demo(backends=("eager", "aot_eager"), store=Path(name, "first"))
        for count in (FEW, MANY):
            for n in range(count):
                shutil.copytree(run.path, Path(name, str(count), str(n)))
        commands = {
            "import torch": ("-c", "import torch"),
            "import workbench": ("-c", "import workbench"),
            f"workbench list, {FEW} runs": ("-m", "workbench", "list", "--store", f"{name}/{FEW}"),
            f"a first wb.runs(), {MANY} runs": ("-c", _LIST % f"{name}/{MANY}"),
        }
        rounds = [{title: seconds(*command) for title, command in commands.items()} for _ in range(ROUNDS)]
    for title in commands:
        ratio = statistics.median(times[title] / times["import torch"] for times in rounds)
        print(f"{title}: {statistics.median(times[title] for times in rounds):.2f} s, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
