"""Compares the time of importing a TORCH_TRACE log with that of tlparse, which must be on the PATH.

    pip install tlparse
    python benchmarks/compile_log_import.py [LOG] [--rounds N]

LOG, or else the log of a small GPT's training under Inductor that is recorded here, is repeated to 100 MB and
to ten times that. Each copy has its own frames, file names and code, as the functions of a large job do, so
nothing is stored only once. Each tool runs in a fresh process, and writes its whole output.
"""

from __future__ import annotations

import argparse
import hashlib
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SIZE_BYTES = 100e6
IMPORT = "import sys, workbench as wb; sys.exit(wb.import_compile_log(*sys.argv[1:]).graphs.empty)"
_FRAME = re.compile(
    rb'("frame_id": |"compile_id": "|^"?)(\d+)(?=, "frame_compile_id"|/\d+[":])', re.MULTILINE
)
_FILE = re.compile(rb"(/demo|/compile_log_import)\.py")
_BLANK = re.compile(rb"\0(\d*);")
_DIGEST = re.compile(rb'"has_payload": "\w+')
_CODE = re.compile(rb'\] \{"(?:inductor_output_code|dynamo_output_graph|aot_\w+_graph)"')


def train() -> None:
    import torch

    from workbench.demo import SmallGPT

    model = SmallGPT(layers=2)

    @torch.compile
    def step(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = model(tokens, targets)
        return loss / 2 if loss > 0 else loss

    for length in (16, 24):
        step(*torch.randint(512, (2, 2, length))).backward()


def repeat(seed: bytes, target: Path, size_bytes: float) -> None:
    """In a template, a NUL is followed by a frame's number, or by the place for the copy's."""
    frames = 1 + max(int(number) for number in re.findall(rb'"frame_id": (\d+)', seed))
    templates = []
    for record in filter(None, re.split(rb"\n(?!\t)", seed.replace(b"\r\n", b"\n"))):
        head, _, lines = record.partition(b"\n\t")
        payload = lines.replace(b"\n\t", b"\n") + (b"\ncopy = \0;" if _CODE.search(head) else b"")
        templates.append(
            [_FILE.sub(b"\\1_\0;.py", _FRAME.sub(b"\\1\0\\2;", text)) for text in (head, payload)]
        )

    def filled(template: bytes, copy: int) -> bytes:
        return _BLANK.sub(
            lambda found: b"%d" % (int(found[1]) + copy * frames if found[1] else copy), template
        )

    with target.open("wb") as file:
        copy = 0
        while file.tell() < size_bytes:
            for template in templates:
                head, payload = (filled(text, copy) for text in template)
                if b'"has_payload"' in head:
                    head = _DIGEST.sub(b'"has_payload": "' + hashlib.md5(payload).hexdigest().encode(), head)
                    head += b"\n\t" + payload.replace(b"\n", b"\n\t")
                file.write(head + b"\n")
            copy += 1


def measure(tool: str, log: Path) -> tuple[float, float, float]:
    """Gives the seconds of wall time and of processor time, and the peak of resident memory."""
    output = log.with_name("output")
    command = [sys.executable, "-c", IMPORT, log, "log", output]
    if tool != "workbench":
        command = [*tool.split(), log, "-o", output, "--no-browser"]
    start_s = time.perf_counter()
    child = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    time_s = time.perf_counter() - start_s
    if status:
        sys.exit(f"This failed: {command}")
    shutil.rmtree(output)
    return time_s, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("log", nargs="?", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", action="store_true", help=argparse.SUPPRESS)
    if (arguments := parser.parse_args()).train:
        train()
        return
    with tempfile.TemporaryDirectory() as name:
        if arguments.log is None:
            settings = {"TORCH_TRACE": f"{name}/seed", "TORCHINDUCTOR_CACHE_DIR": f"{name}/cache"}
            subprocess.run([sys.executable, __file__, "--train"], env=os.environ | settings, check=True)
        seed = arguments.log or next(Path(name, "seed").iterdir())
        small, large = Path(name, "small.log"), Path(name, "large.log")
        repeat(seed.read_bytes(), small, SIZE_BYTES)
        repeat(seed.read_bytes(), large, 10 * small.stat().st_size)
        cases = [
            ("workbench", small),
            ("tlparse", small),
            ("tlparse --plain-text", small),
            ("workbench", large),
        ]
        rounds = [[measure(*case) for case in cases] for _ in range(arguments.rounds)]
        medians = [
            list(map(statistics.median, zip(*each, strict=True))) for each in zip(*rounds, strict=True)
        ]
        for (tool, log), (time_s, processor_s, peak_bytes) in zip(cases, medians, strict=True):
            print(
                f"{tool:<20} {log.stat().st_size / 1e6:5.0f} MB: {time_s:6.1f} s "
                f"({time_s / medians[0][0]:5.2f}×), processor {processor_s:5.1f} s "
                f"({processor_s / medians[0][1]:5.2f}×), peak {peak_bytes / 1e6:5.0f} MB"
            )


if __name__ == "__main__":
    main()
