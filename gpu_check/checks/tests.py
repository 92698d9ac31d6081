"""Runs the tests that are marked `cuda`, and `workbench doctor`."""

from __future__ import annotations

import ast
import subprocess
import sys
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from xml.etree import ElementTree

import torch

from gpu_check import rows
from gpu_check.rows import Row
from gpu_check.runner import ROOT


def cuda_tests(device: torch.device) -> Iterator[Row]:
    # Only the files that use the mark are collected, because others import a browser driver or IPython.
    marked = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if b"mark.cuda" in path.read_bytes()]
    files = []
    for path in marked:
        if missing := _missing_imports(path):
            yield Row(str(path.relative_to(ROOT)), "", f"It needs {', '.join(missing)}.", "skipped")
        else:
            files.append(path)
    report, scratch = Path("junit.xml").resolve(), Path("pytest").resolve()
    options = ["-v", "-m", "cuda", "-p", "no:cacheprovider", f"--junitxml={report}", f"--basetemp={scratch}"]
    status = subprocess.run([sys.executable, "-m", "pytest", *options, *map(str, files)], cwd=ROOT).returncode
    yield rows.equal("Exit status of pytest -m cuda", 0, status)
    cases = list(ElementTree.parse(report).iter("testcase"))
    failed = [case for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = {case: reason for case in cases if (reason := case.find("skipped")) is not None}
    yield rows.none_of("Tests that fail or can't be collected", (case.attrib["name"] for case in failed))
    if device.type != "cuda":
        yield rows.at_least("Tests that are collected", 1, len(cases), str)
        yield rows.needs_cuda("Tests that pass")
        return
    yield rows.at_least("Tests that pass", 1, len(cases) - len(failed) - len(skipped), str)
    for case, reason in skipped.items():
        yield Row(case.attrib["name"], "", reason.get("message", ""), "skipped")


def _missing_imports(path: Path) -> list[str]:
    """Names the packages, such as transformers, that a file imports at its top and that aren't installed."""
    modules = []
    for statement in ast.parse(path.read_bytes()).body:
        if isinstance(statement, ast.Import):
            modules += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            modules.append(statement.module)
    return sorted(name for name in {module.partition(".")[0] for module in modules} if not find_spec(name))


def doctor(device: torch.device) -> Iterator[Row]:
    backends = ["eager", "inductor"]
    if device.type == "cuda":
        backends += ["inductor-reduce-overhead", "eager+cudagraph"]
    command = [sys.executable, "-m", "workbench", "doctor", "--backends", ",".join(backends)]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    print(done.stdout)
    yield rows.equal(f"Exit status of doctor with {', '.join(backends)}", 0, done.returncode)
    # A false assumption doesn't change the exit status.
    title = "Assumptions about private API"
    counts = done.stdout.partition(f"{title}: ")[2].partition(".")[0]
    yield rows.holds(title, "none fails", counts or "not checked", counts and "failed" not in counts)
