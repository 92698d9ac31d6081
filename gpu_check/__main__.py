"""The command line. It needs only the standard library until it has found the other packages."""

from __future__ import annotations

import argparse
import contextlib
import math
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from gpu_check import catalog, machine
from gpu_check.catalog import Part
from gpu_check.runner import Result, run_parts


def main(arguments: Sequence[str] | None = None, parts: Sequence[Part] = catalog.PARTS) -> int:
    """Returns 0 if nothing failed, 1 if something did, and 2 if the checks can't run here."""
    names = list(dict.fromkeys(part.check for part in parts))
    options = _parse(arguments, names)
    time_factor = options.time_factor * (catalog.CPU_TIME_FACTOR if options.device == "cpu" else 1)
    path = options.output / "results.json"
    try:
        options.output.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # An earlier result must not be taken for this run's.
        about = {
            "device": options.device,
            **machine.describe(options.device, catalog.START_LIMIT_S * time_factor),
        }
    except (machine.UnsuitableError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    print(
        f"Checking on {about['gpu'] or 'the CPU'} with torch {about['torch']} of {sys.executable}", flush=True
    )
    chosen = [part for part in parts if part.check in (options.checks or names)]
    return 0 if _run_and_report(chosen, options.device, time_factor, about, path) else 1


def _run_and_report(
    parts: list[Part], device_type: str, time_factor: float, about: Mapping[str, object], path: Path
) -> bool:
    from gpu_check import report

    start_s = time.monotonic()
    results: list[Result] = []
    try:
        with contextlib.closing(run_parts(parts, device_type, path.parent, time_factor)) as finished:
            for result in finished:
                results = sorted([*results, result], key=lambda each: parts.index(each.part))
                report.write_json(path, about, results, is_complete=len(results) == len(parts))
                outcome = "failed" if result.has_failed else "ended"
                print(f"{result.part.name} {outcome} after {result.duration_s:.0f} s", flush=True)
    except KeyboardInterrupt:
        print(f"Interrupted after {len(results)} of {len(parts)} processes.")
        report.write_json(path, about, results, is_complete=False)
    report.print_table(results)
    print(f"It took {time.monotonic() - start_s:.0f} s. The table is also in {path}")
    return len(results) == len(parts) and not any(result.has_failed for result in results)


def _parse(arguments: Sequence[str] | None, names: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m gpu_check", description="Compare the workbench's figures with plain torch's."
    )
    parser.add_argument("checks", nargs="*", metavar="CHECK", help=f"any of {', '.join(names)}; default: all")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument(
        "--output", type=Path, default=Path("gpu-check-results"), help="for the JSON and logs"
    )
    parser.add_argument("--time-factor", type=float, default=1.0, help="multiplies every time limit")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.checks if name not in names]:
        parser.error(f"there is no check named {', '.join(unknown)}. Choose from {', '.join(names)}.")
    if not 0 < options.time_factor < math.inf:
        parser.error(f"the time factor must be a positive number, not {options.time_factor}.")
    return options


if __name__ == "__main__":
    # These signals don't reach the checks, which have their own process groups. The runner must kill them.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    sys.exit(main())
