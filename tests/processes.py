"""New processes, forked from a server that has imported torch, which takes longer than most tests.

They have imported nothing of the workbench or of Thunder. A test of what happens as torch is imported or
as Python exits needs `subprocess`.
"""

import gc
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.economies import economize

LONGEST_S = 240
_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["torch._inductor.compile_fx", "torch.distributed.run", "pandas", "pytest"])

# Each worker of xdist would start a server of its own.
on_one_worker = pytest.mark.xdist_group("forks")


def _execute(code, arguments, cwd, env, outputs):
    economize()
    gc.freeze()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(env)
    for descriptor, path in enumerate(outputs, 1):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    sys.argv = ["-c", *arguments]
    exec(code, {"__name__": "__main__"})


class Python:
    """Starts ``python -c code *arguments``, with `env` added to the environment. Ends it on leaving."""

    def __init__(self, code, *arguments, cwd=".", env=None):
        self._arguments = list(map(str, arguments))
        self._folder = tempfile.TemporaryDirectory()
        self._outputs = [Path(self._folder.name, name) for name in ("out", "err")]
        for path in self._outputs:
            path.touch()
        settings = Path(cwd).resolve(), {**os.environ, **(env or {})}, self._outputs
        self._process = _FORKS.Process(target=_execute, args=(code, self._arguments, *settings))
        self._process.start()

    def wait(self):
        self._process.join(LONGEST_S)
        out, err = (path.read_text() for path in self._outputs)
        if self._process.exitcode is None:
            pytest.fail(f"The process hangs.\n{err}")
        return subprocess.CompletedProcess(self._arguments, self._process.exitcode, out, err)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.kill()
        self._process.join()
        self._folder.cleanup()


def run_python(code, *arguments, **settings):
    with Python(code, *arguments, **settings) as process:
        return process.wait()
