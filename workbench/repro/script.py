"""Writes a standalone script for one subgraph and backend, to send to the backend's developers."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jinja2

from workbench.errors import WorkbenchError
from workbench.record.run import StoredRun
from workbench.record.schema import records


def write_repro(
    run: StoredRun,
    subgraph: dict[str, Any],
    backend: str,
    blueprint: dict[str, Any],
    path: Path,
    save_inputs: Callable[[str, str, Path], None] | None,
) -> Path:
    script = run.meta["backend_scripts"][backend]
    if "obstacle" in blueprint:
        raise WorkbenchError(f"Can't write a script for {subgraph['subgraph']}: {blueprint['obstacle']}.")
    if script is None:
        raise WorkbenchError(
            f"A script can't import the backend {backend!r}. Define it in a module, or write the script for "
            "another backend and change its call of torch.compile."
        )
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
        script=script,
        rows=rows,
        **blueprint,
        inputs_file=save_inputs and inputs_file.name,
    )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if save_inputs is not None:
            save_inputs(subgraph["subgraph"], subgraph["measured_as"], inputs_file)
        path.write_text(text, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise WorkbenchError(f"Can't write {error.filename or path}: {error.strerror}") from error
    return path
