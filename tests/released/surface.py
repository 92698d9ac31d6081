"""Lists what a user's program can depend on: names, parameters, flags, magics, columns and finding codes.

To pin a new release, run ``python -m tests.released.surface > tests/released/COMMIT.json`` in its checkout.
"""

import contextlib
import inspect
import io
import json
import os
import re
import tempfile
from pathlib import Path

import pandas as pd
import torch
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from typer.main import get_command

import workbench as wb
from tests.docs.pages import quoted, tables
from tests.models import Tower
from tests.traces import imported, span, step
from workbench import cli


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def members(owner, names=None):
    """Each function's parameters, each table's columns with their types, and None for any other attribute."""
    found = {}
    for name in names or (name for name in dir(owner) if not name.startswith("_")):
        value = getattr(owner, name)
        if isinstance(value, pd.DataFrame):
            found[name] = columns(value)
        else:
            found[name] = {"parameters": parameters(value)} if inspect.isroutine(value) else None
    return found


def columns(table):
    kinds = {"b": "flag", "f": "number", "i": "count", "M": "time"}
    return {"columns": {name: kinds.get(dtype.kind, "text") for name, dtype in table.dtypes.items()}}


def commands():
    return {
        name: {
            "flags": sorted(
                flag for p in command.params for flag in p.opts + p.secondary_opts if flag[0] == "-"
            ),
            "arguments": [p.name for p in command.params if p.param_type_name == "argument"],
        }
        for name, command in get_command(cli.app).commands.items()
    }


def magics():
    """Each magic's flags, as its own complaint about a wrong flag lists them."""
    shell = InteractiveShell.instance()
    try:
        shell.run_line_magic("load_ext", "workbench")
        found = {}
        for kind, sign in (("line", "%"), ("cell", "%%")):
            for name in shell.magics_manager.magics[kind]:
                if name.startswith("workbench"):
                    found[sign + name] = sorted(flags_of_magic(shell, name))
        return found
    finally:
        InteractiveShell.clear_instance()


def flags_of_magic(shell, name):
    def complaint(line):
        try:
            shell.run_line_magic(name, line)
        except UsageError as error:
            return str(error)
        raise AssertionError(f"%{name} accepted {line}")

    if name != "workbench":
        flags = re.findall(r"(?<![\w-])--?[a-z][\w-]*", complaint("--wrong").partition("usage:")[2])
        # A usage line shows only the first spelling of a flag.
        return flags + (["--output"] if "--output: expected" in complaint("--output") else [])
    options = ["out", *(name.replace("_", "-") for name in inspect.signature(wb.capture).parameters)]
    spellings = [prefix + option for option in options for prefix in ("--", "--no-")]
    return [flag for flag in spellings if "Unknown option" not in complaint(flag)]


def documented(heading):
    """`tests/docs` holds these tables of the reference to the code, in both directions."""
    return sorted(code for row in tables("docs/reference.md", heading)[0] for code in quoted(row[0]))


def surface(folder):
    store = folder / "store"
    with wb.capture(backends=("eager", "aot_eager"), store=store) as recording:
        Tower(layers=1)(torch.ones(3, 4)).sum().backward()
    run = recording.run
    return {
        "wb": members(wb, wb.__all__),
        "wb.figures": members(wb.figures, wb.figures.__all__),
        "recording": members(recording),
        "run": members(run),
        "run.meta": sorted(run.meta),
        "imported run.meta": sorted(imported(folder, [step(1, 0, 100), span("aten::mm", 10, 30)]).meta),
        "diff": members(run.diff()),
        "comparison": members(wb.compare([run])),
        "plan": members(wb.plan_checkpoints(Tower(layers=1), torch.ones(3, 4), slots=10)),
        "returned tables": {
            "wb.runs": columns(wb.runs(store)),
            **{name: columns(getattr(run, name)()) for name in ("best_backends", "alive_at_peak", "rollup")},
        },
        "selection": sorted(run.show().selection),
        "commands": commands(),
        "magics": magics(),
        "findings": documented("Findings"),
        "findings of a diff": documented("Findings of a diff"),
        "environment variables": documented("Environment variables"),
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        os.environ["WORKBENCH_STORE"] = scratch
        found = surface(Path(scratch))
    # One line for each entry keeps the file short.
    lines = (
        f' "{part}": '
        + (
            "{\n" + ",\n".join(f"  {json.dumps(k)}: {json.dumps(v)}" for k, v in entries.items()) + "\n }"
            if isinstance(entries, dict)
            else json.dumps(entries)
        )
        for part, entries in found.items()
    )
    print("{\n" + ",\n".join(lines) + "\n}")
