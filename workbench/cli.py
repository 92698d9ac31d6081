"""The `workbench` command. Torch is imported only by the commands that profile."""

from __future__ import annotations

import sys

import typer

from workbench.commands import check, demo, doctor, run, stored_runs
from workbench.commands.output import say
from workbench.errors import WorkbenchError

app = typer.Typer(
    help="What did torch.compile do to my model, and what does each subgraph cost under each backend?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("demo")(demo.demo)
app.command("run")(run.run_script)
app.command("import")(stored_runs.import_path)
app.command("diff")(stored_runs.diff_runs)
app.command("list")(stored_runs.list_runs)
app.command("show")(stored_runs.show)
app.command("report")(stored_runs.report)
app.command("check")(check.check)
app.command("doctor")(doctor.doctor)


def main() -> None:
    try:
        app(prog_name="workbench")
    except WorkbenchError as error:
        say(f"Error: {error}", stderr=True)
        sys.exit(2)
