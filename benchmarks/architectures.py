"""Profiles tiny Hugging Face architectures, in training and in `generate`, and judges the diagnoses.

A case fails on a crash, on any status but `ok` (so on a mismatch, as the backend is taken to be right), or on
a finding that is an error. It also fails if a cure that was tried has another effect under plain
torch.compile, in a fresh process. The sweep fails if fewer than 90% of the breaks, or of the recompiles, have
a specific cause. Each case runs in a fresh process, and its result is appended to a JSON-lines file.

python -m benchmarks.architectures [NAME ...] [--backend aot_eager] [--results FILE] [--store FOLDER]
"""

from __future__ import annotations

import argparse
import importlib
import json
import multiprocessing
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import workbench as wb
from benchmarks import plain_compile
from benchmarks.tiny_architectures import ARCHITECTURES, CASES, Case, build

LEAST_SPECIFIC_SHARE = 0.9
MOST_CASE_S = 900
_FAILURES = ("dynamo-error", "replay-failed")


def profiled(case: Case, **options: Any) -> wb.Run:
    if case.mode == "train":
        return wb.profile(case.model, (), case.inputs, **options)
    with wb.capture(shapes=1, **options) as recording:
        case.step()
    return recording.run


def faults(run: wb.Run) -> Iterator[str]:
    if not len(run.graphs):
        yield "There is no graph."
    for table in (run.totals, run.timings):
        failed = table[~table.status.isin(["ok", "skipped"])]
        yield from dict.fromkeys(f"{row.backend}: {row.status}: {row.error}" for row in failed.itertuples())
    findings = run.findings
    yield from findings[(findings.severity == "error") | findings.code.isin(_FAILURES)].message


def result_of(name: str, backend: str, store: str) -> dict[str, Any]:
    options = {"trace": False, "memory": False, "compile_ahead": False}
    run = profiled(build(name), backends=("eager", backend), name=name, store=store, **options)
    tables = {
        table: json.loads(getattr(run, table).to_json(orient="records"))
        for table in ("breaks", "recompiles", "findings", "cures")
    }
    checked = int((run.timings.backend.eq(backend) & run.timings.status.eq("ok")).sum())
    return {"faults": list(faults(run)), "graphs": len(run.graphs), "checked": checked, **tables}


def _append(results: Path, name: str, result: dict[str, Any]) -> None:
    with results.open("a") as file:
        print(json.dumps({"case": name, "breaks": [], "recompiles": [], "cures": [], **result}), file=file)


def _run_case(name: str, backend: str, store: str, results: Path) -> None:
    start_s = time.process_time()
    try:
        result = result_of(name, backend, store)
    except Exception:
        result = {"faults": [traceback.format_exc()]}
    _append(results, name, {**result, "processor_s": time.process_time() - start_s})


def latest(results: Path) -> dict[str, dict[str, Any]]:
    return {result["case"]: result for result in map(json.loads, results.read_text().splitlines())}


def cure_faults(name: str, cured: Sequence[dict[str, Any]]) -> Iterator[str]:
    """Applies each cure that a finding calls tried, in a process that has compiled nothing."""
    effects = {}
    for setting in dict.fromkeys(["", *(cure["setting"] for cure in cured)]):
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
            try:
                effects[setting] = fresh.submit(plain_compile.effects, name, setting).result()
            except Exception as error:
                yield f"With {setting or 'no setting'}, plain torch.compile raises {error!r}."
                return
    for cure in cured:
        if why := plain_compile.disagreement(cure, effects[""], effects[cure["setting"]]):
            yield f"With {cure['setting']}, {why}."


def sweep(names: Sequence[str], backend: str, store: str, results: Path) -> None:
    """Forks each case from a process that has only imported the libraries."""
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    for module in ("workbench.api.profiling", "transformers.modeling_utils", "torch._inductor.compile_fx"):
        importlib.import_module(module)
    for name in names:
        process = multiprocessing.get_context("fork").Process(
            target=_run_case, args=(name, backend, store, results)
        )
        process.start()
        process.join(MOST_CASE_S)
        if process.exitcode != 0:
            how = "took too long" if process.exitcode is None else f"ended with status {process.exitcode}"
            process.kill()
            _append(results, name, {"faults": [f"The process {how}."]})
        result = latest(results)[name]
        if cured := [cure for cure in result["cures"] if cure["outcome"] == "cured"]:
            result["faults"] += cure_faults(name, cured)
            _append(results, name, result)
        print(f"{name}: {len(result['breaks'])} breaks, {len(result['recompiles'])} recompiles")
        print("".join(f"  FAULT: {fault}\n" for fault in result["faults"]), end="", flush=True)


def summarise(results: Sequence[dict[str, Any]]) -> bool:
    """Prints the figures, and says whether they meet the targets."""
    failed = [result["case"] for result in results if result["faults"]]
    architectures = {result["case"].partition(":")[0] for result in results}
    print(
        f"{len(results)} cases of {len(architectures)} architectures. Failed: {', '.join(failed) or 'none'}."
    )
    is_met = not failed
    for table in ("breaks", "recompiles"):
        causes = Counter(row["cause"] for result in results for row in result[table])
        specific = causes.total() - causes["other"]
        counts = ", ".join(f"{cause} {count}" for cause, count in causes.most_common())
        print(f"{specific} of {causes.total()} {table} have a specific cause: {counts}")
        is_met &= specific >= LEAST_SPECIFIC_SHARE * causes.total()
    outcomes = Counter(cure["outcome"] for result in results for cure in result["cures"])
    print(f"Settings: {', '.join(f'{outcome} {count}' for outcome, count in outcomes.most_common())}")
    return is_met


def cases_named(name: str) -> list[str]:
    return [
        case
        for case in CASES
        if name in (case, *case.split(":"), ARCHITECTURES[case.partition(":")[0]].family)
    ]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="such as llama, vision, generate or t5:train; by default, all",
    )
    parser.add_argument("--backend", default="aot_eager", help="the backend that is checked against eager")
    parser.add_argument("--results", type=Path, help="a JSON-lines file to append the results to")
    parser.add_argument("--store", help="a folder in which to keep the runs")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if not cases_named(name)]:
        parser.error(f"there is no case {unknown[0]}")
    names = list(dict.fromkeys(case for name in arguments.names for case in cases_named(name))) or CASES
    with tempfile.TemporaryDirectory() as scratch:
        results = arguments.results or Path(scratch, "results.jsonl")
        sweep(names, arguments.backend, arguments.store or scratch, results)
        sys.exit(not summarise([latest(results)[name] for name in names]))


if __name__ == "__main__":
    main()
