"""Runs one part of a check in this process: ``python -m gpu_check.worker FUNCTION DEVICE FILE``.

Each row goes to the file as a line of JSON as soon as it exists, so a crash keeps the earlier rows. The last
line has the key ``error``. It says that the function has ended, and what it raised.
"""

from __future__ import annotations

import dataclasses
import faulthandler
import json
import pkgutil
import signal
import sys
import traceback
from pathlib import Path


def main(function: str, device_type: str, rows_path: str) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1)  # The runner asks for the stacks before it kills a process.
    with Path(rows_path).open("w", buffering=1, encoding="utf-8") as file:
        error = None
        try:
            import torch

            torch.manual_seed(0)
            device = torch.device("cuda", 0) if device_type == "cuda" else torch.device(device_type)
            for row in pkgutil.resolve_name(function)(device):
                print(json.dumps(dataclasses.asdict(row)), file=file)
        except Exception as raised:
            traceback.print_exc()
            error = f"{type(raised).__name__}: {str(raised).strip().partition(chr(10))[0]}"
        print(json.dumps({"error": error}), file=file)


if __name__ == "__main__":
    main(*sys.argv[1:])
