"""Writes a standalone script for one subgraph and backend, to send to the backend's developers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from workbench.errors import WorkbenchError
from workbench.record.run import StoredRun, find_subgraph, require_backend
from workbench.record.schema import fault_key, records


@dataclass(frozen=True)
class Subject:
    """What a script runs: a subgraph, or the nodes of a fault in it."""

    key: str
    """The name under which the run keeps its blueprint and its inputs."""
    subgraph: dict[str, Any]
    backend: str
    fault: dict[str, Any] | None = None


def of_subgraph(run: StoredRun, subgraph: str, backend: str) -> Subject:
    row = find_subgraph(run, subgraph)
    require_backend(run, backend)
    return Subject(row["subgraph"], row, backend)


def of_fault(run: StoredRun, subgraph: str, backend: str) -> Subject:
    """A fault may also be in an unsplit graph, or of the backend that the user's code compiles with."""
    faults = [row for row in records(run.faults) if row["node"] is not None]
    if not any(row["subgraph"] == subgraph for row in faults) and subgraph in set(run.subgraphs["label"]):
        subgraph = find_subgraph(run, subgraph)["subgraph"]
    for row in faults:
        if (row["subgraph"], row["backend"]) == (subgraph, backend):
            key = fault_key(subgraph, backend, row["status"])
            return Subject(key, {"subgraph": subgraph, "measured_as": subgraph}, backend, row)
    known = ", ".join(dict.fromkeys(f"{row['subgraph']!r} under {row['backend']!r}" for row in faults))
    raise WorkbenchError(
        f"The run has found no nodes of {subgraph!r} at which {backend!r} goes wrong. "
        + (f"It has found some in {known}." if known else "Leave out minimal=True, for the whole subgraph.")
    )


def write_repro(
    run: StoredRun,
    subject: Subject,
    blueprint: dict[str, Any],
    path: Path,
    save_inputs: Callable[[str, str, Path], None] | None,
) -> Path:
    subgraph, backend = subject.subgraph, subject.backend
    if subject.fault is None:
        blueprint = {**blueprint, "script": run.meta["backend_scripts"][backend], "settings": []}
    if "obstacle" in blueprint:
        raise WorkbenchError(f"Can't write a script for {subgraph['subgraph']}: {blueprint['obstacle']}.")
    if blueprint["script"] is None:
        advice = ", or write the script for another backend and change its call of torch.compile"
        advice = " and profile again" if subject.fault else advice
        raise WorkbenchError(f"A script can't import the backend {backend!r}. Define it in a module{advice}.")
    path = path.expanduser()
    inputs_file = path.with_suffix(".inputs.pt")
    timings = run.timings
    rows = records(timings[(timings["subgraph"] == subgraph["subgraph"]) & (timings["backend"] == backend)])
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("workbench.repro"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    # The user's text is inserted through repr, so that it can't escape from its comment or string.
    environment.filters["literal"] = repr
    text = environment.get_template("script.py.jinja").render(
        run=run,
        subgraph=subgraph,
        backend=backend,
        fault=subject.fault,
        rows=rows,
        **blueprint,
        inputs_file=save_inputs and inputs_file.name,
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if save_inputs is not None:
            save_inputs(subject.key, subgraph["measured_as"], inputs_file)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise WorkbenchError(f"Can't write {error.filename or path}: {error.strerror}") from error
    return path
