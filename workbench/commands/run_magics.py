"""The magics for stored runs.

A RUN is a variable that holds one, a run's name or id, a model that ``%workbench`` has profiled, or a trace's
path.
"""

from __future__ import annotations

import argparse
import contextlib
import keyword
import os
import shlex
import shutil
import sysconfig
import tempfile
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import NoReturn
from unittest import mock

from IPython.core.interactiveshell import InteractiveShell
from IPython.core.magic import Magics, line_magic, magics_class, no_var_expand
from IPython.display import display

from workbench.api import diffs
from workbench.api.run import Run
from workbench.api.store import load
from workbench.commands.tracebacks import as_usage_error
from workbench.errors import OptionError
from workbench.record.store import locate
from workbench.views.report import default_file_name

_last_runs: weakref.WeakKeyDictionary[InteractiveShell, dict[str, Path]] = weakref.WeakKeyDictionary()


def note_run(shell: InteractiveShell, callables: Iterable[str], run: Run) -> None:
    """Lets the names of the models that a magic has just profiled stand for its run."""
    _last_runs.setdefault(shell, {}).update(dict.fromkeys(callables, run.path))


def require_variable_name(text: str) -> None:
    if not text.isidentifier() or keyword.iskeyword(text):
        raise OptionError(f"--out needs a variable name, not {text!r}.")


class _Parser(argparse.ArgumentParser):
    def __init__(self, magic: str, *options: str, takes_run: bool = True) -> None:
        super().__init__(magic, add_help=False)
        if takes_run:
            self.add_argument("run", metavar="RUN")
        for option in (*options, "--store"):
            self.add_argument(*option.split())

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; {' '.join(self.format_usage().split())}")

    def read(self, line: str) -> argparse.Namespace:
        words = shlex.shlex(line, posix=True)
        words.whitespace_split, words.commenters = True, ""
        words.escape = ""  # A backslash is part of a path.
        try:
            arguments = list(words)
        except ValueError as error:
            self.error(str(error))
        return self.parse_intermixed_args(
            arguments[: arguments.index("#")] if "#" in arguments else arguments
        )


@magics_class
class RunMagics(Magics):
    shell: InteractiveShell

    @no_var_expand
    @line_magic
    def workbench_diff(self, line: str) -> None:
        """Show what changed between two runs, or between two backends of one.

        %workbench_diff before after
        %workbench_diff run --backends eager,inductor --out diff --html diff.html
        """
        parser = _Parser("workbench_diff", "--backends", "--out", "--html")
        parser.add_argument("other", metavar="OTHER", nargs="?")
        with as_usage_error():
            given = parser.read(line)
            if given.out is not None:
                require_variable_name(given.out)
            runs = [self._find(name, given.store) for name in (given.run, given.other) if name is not None]
            found = diffs.diff(*runs, backends=given.backends or ())
        if given.out is not None:
            self.shell.user_ns[given.out] = found
        display(found)
        if given.html is not None:
            with as_usage_error():
                print(f"Report: {found.to_html(given.html)}")

    @no_var_expand
    @line_magic
    def workbench_report(self, line: str) -> None:
        """Write a run, or a comparison of several, as one HTML file that works offline.

        %workbench_report run --output report.html --no-source
        """
        parser = _Parser("workbench_report", "-o --output")
        parser.add_argument("others", metavar="RUN", nargs="*")
        parser.add_argument("--source", action=argparse.BooleanOptionalAction, default=True)
        with as_usage_error():
            given = parser.read(line)
            runs = [self._find(name, given.store) for name in (given.run, *given.others)]
            subject = diffs.compare(runs) if given.others else runs[0]
            path = given.output or default_file_name(subject, source=given.source)
            print(f"Report: {subject.to_html(path, source=given.source)}")

    @no_var_expand
    @line_magic
    def workbench_runs(self, line: str) -> None:
        """Browse the stored runs: open, diff, compare, rename, tag and delete them.

        %workbench_runs --store old-runs
        """
        from workbench.views.browser import browse

        with as_usage_error():
            display(browse(_Parser("workbench_runs", takes_run=False).read(line).store))

    @no_var_expand
    @line_magic
    def workbench_tensorboard(self, line: str) -> None:
        """Start TensorBoard on a run's traces, on this machine's loopback address.

        %workbench_tensorboard run --logdir logs --port 6006
        """
        from tensorboard import notebook

        with as_usage_error():
            given = _Parser("workbench_tensorboard", "--logdir", "--port").read(line)
            run = self._find(given.run, given.store)
            logdir = run.to_tensorboard(given.logdir or tempfile.mkdtemp(prefix="workbench-tensorboard-"))
        port = ["--port", given.port] if given.port else []
        # The scripts folder of a kernel's environment is often not on its PATH.
        program = shutil.which("tensorboard", path=sysconfig.get_path("scripts")) or "tensorboard"
        with mock.patch.dict(os.environ, TENSORBOARD_BINARY=os.environ.get("TENSORBOARD_BINARY", program)):
            notebook.start(shlex.join([f"--logdir={logdir}", "--host=127.0.0.1", "--load_fast=false", *port]))

    def _find(self, name: str, store: str | None) -> Run:
        if isinstance(variable := self.shell.user_ns.get(name), Run):
            return variable
        folder = _last_runs.get(self.shell, {}).get(name)
        if folder is None or not folder.exists() or (store is not None and locate(store) != folder.parent):
            return diffs.find(name, store)
        runs = [Run(folder)]
        with contextlib.suppress(OptionError):
            runs.append(load(name, store))
        return max(runs, key=lambda run: run.meta["created"])
