"""Compares the peak memory that a folder of 64 ranks needs with what its largest rank needs alone.

    python -m benchmarks.many_ranks [TRACE]

Each rank repeats the steps of TRACE, or else of a small GPT's training recorded here, to 20 MB or a little
more. Each command runs in a fresh process.
"""

from __future__ import annotations

import contextlib
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.trace_import import measure, peak_bytes, repeat

RANKS = 64
SIZE_BYTES = 20e6


def write_ranks(seed: Path, folder: Path) -> None:
    content = seed.read_bytes()
    trace = json.loads(gzip.decompress(content) if content[:2] == b"\x1f\x8b" else content)
    trace.pop("distributedInfo", None)
    repeat(json.dumps(trace), one := folder.with_name("one") / "trace.json", SIZE_BYTES)
    text = one.read_text()
    folder.mkdir()
    for rank in range(RANKS):
        info = json.dumps({"rank": rank, "world_size": RANKS})
        (folder / f"rank{rank}.json").write_text(f'{{"distributedInfo": {info}, {text[1:]}')


def run(*arguments: object) -> tuple[float, float]:
    start_s = time.perf_counter()
    command = [sys.executable, "-m", __spec__.name, "--child", *map(str, arguments)]
    child = subprocess.run(command, capture_output=True, text=True)
    if child.returncode:
        sys.exit(f"{arguments} failed:\n{child.stderr}")
    return time.perf_counter() - start_s, float(child.stdout.split()[-1])


def compare(seed: Path, folder: Path) -> None:
    write_ranks(seed, job := folder / "job")
    largest = max(job.iterdir(), key=lambda file: file.stat().st_size)
    print(f"{RANKS} ranks of {largest.stat().st_size / 1e6:.0f} MB each")
    store = ("--store", folder / "store")
    commands = {
        "import": lambda name, path: ("import", path, "--name", name),
        "show": lambda name, path: ("show", name),
        "report": lambda name, path: ("report", name, "-o", folder / f"{name}.html"),
    }
    for title, command in commands.items():
        (one_s, one), (all_s, every) = (run(*command(*c), *store) for c in (("one", largest), ("all", job)))
        print(
            f"{title:<7} alone: {one / 1e6:4.0f} MB in {one_s:5.1f} s; "
            f"all: {every / 1e6:4.0f} MB ({every / one:.2f}×) in {all_s:5.1f} s"
        )
    print(f"The report of all ranks has {(folder / 'all.html').stat().st_size / 1e6:.1f} MB.")


def main() -> None:
    if sys.argv[1:2] == ["--child"]:
        from workbench import cli

        del sys.argv[1]
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: print(peak_bytes()))  # The command ends by raising SystemExit.
            cli.main()
        return
    with tempfile.TemporaryDirectory() as name:
        seed = Path(sys.argv[1]) if sys.argv[1:] else Path(name, "seed.json")
        if not sys.argv[1:]:
            measure("record", seed)
        compare(seed, Path(name))


if __name__ == "__main__":
    main()
