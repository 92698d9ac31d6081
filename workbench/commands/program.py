"""Runs a script or a module as `python` would, and can stop it in the middle.

`runpy` won't do: it takes ``__main__`` away as soon as the code returns, while the script's threads and
``atexit`` handlers may still need it, for example to pickle its classes.
"""

from __future__ import annotations

import atexit
import builtins
import contextlib
import importlib.abc
import importlib.machinery
import importlib.util
import os
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from pathlib import Path

from workbench.errors import OptionError

_GetCode = Callable[[], types.CodeType | None]


class _Stopped(SystemExit):
    """Passes through ``except Exception``, and ends any thread without a traceback."""


class Program:
    def __init__(self, target: str, arguments: list[str], *, is_module: bool) -> None:
        if not (is_module or Path(target).is_file()):
            what = "is a folder" if Path(target).is_dir() else "does not exist"
            raise OptionError(f"The script {target} {what}. To run a module, pass -m before its name.")
        self.name = target if is_module else Path(target).stem
        self._target, self._arguments, self._is_module = target, arguments, is_module
        self._is_stopped = False
        self._error: BaseException | None = None
        self._earlier_threads = set(threading.enumerate())

    def run(self) -> None:
        """Returns when the program and its threads have ended well, or have been stopped."""
        main, code = self._load_module() if self._is_module else self._load_script()
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.modules["__main__"] = main
        try:
            with _main_thread_ending() as has_ended:
                try:
                    exec(code() or "", vars(main))
                except SystemExit as exit:
                    if exit.code not in (None, 0):
                        raise
                has_ended.set()
                while not self._is_stopped and (threads := self._threads()):
                    threads[0].join(0.1)
        except BaseException as error:
            self._error = error
            raise

    def stop(self) -> None:
        """Is called inside the program. Its ``finally`` blocks and context managers still run."""
        self._is_stopped = True
        raise _Stopped

    def has_raised(self, error: BaseException) -> bool:
        return error is self._error

    @contextlib.contextmanager
    def ending_as_under_python(self) -> Iterator[None]:
        """Gives the program's own exception the traceback and the exit status that Python would give it."""
        callers_main = sys.modules["__main__"]
        try:
            yield
        except BaseException as error:
            if not self.has_raised(error) or isinstance(error, SystemExit):
                raise
            frames = error.__traceback__
            while frames is not None and frames.tb_frame.f_code is not Program.run.__code__:
                frames = frames.tb_next
            frames = frames and frames.tb_next
            sys.excepthook(type(error), error.with_traceback(frames), frames)
            sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
        finally:
            # Handlers run in reverse order, so the program's own find its __main__ in place again.
            atexit.register(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            sys.modules["__main__"] = callers_main
        if self._is_stopped and self._threads():  # They may be waiting for a job that will never go on.
            atexit._run_exitfuncs()  # noqa: SLF001
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(0)

    def _threads(self) -> list[threading.Thread]:
        """The threads that Python would wait for, except the workers of pools, which end only at exit."""
        started = (thread for thread in threading.enumerate() if thread not in self._earlier_threads)
        return [thread for thread in started if not (thread.daemon or _is_of_a_pool(thread))]

    def _load_script(self) -> tuple[types.ModuleType, _GetCode]:
        path = Path(self._target).absolute()
        sys.argv = [self._target, *self._arguments]
        sys.path.insert(0, str(path.resolve().parent))
        main, loader = (
            types.ModuleType("__main__"),
            importlib.machinery.SourceFileLoader("__main__", str(path)),
        )
        vars(main).update(__file__=str(path), __cached__=None, __loader__=loader)
        return main, lambda: compile(path.read_bytes(), path, "exec", dont_inherit=True)

    def _load_module(self) -> tuple[types.ModuleType, _GetCode]:
        sys.argv = ["-m", *self._arguments]
        sys.path.insert(0, str(Path.cwd()))
        try:
            spec = importlib.util.find_spec(self._target)
            if spec is not None and spec.submodule_search_locations is not None:
                spec = importlib.util.find_spec(f"{self._target}.__main__")
        except (ImportError, ValueError) as error:
            raise OptionError(f"The module {self._target} can't be found: {error}") from error
        if spec is None or not isinstance(loader := spec.loader, importlib.abc.InspectLoader):
            raise OptionError(f"There is no module {self._target}, or it is a package without __main__.py.")
        main, name = importlib.util.module_from_spec(spec), spec.name
        main.__name__, sys.argv[0] = "__main__", spec.origin or name
        return main, lambda: loader.get_code(name)


@contextlib.contextmanager
def _main_thread_ending() -> Iterator[threading.Event]:
    """A thread that waits for the main thread takes it to have ended once the event is set."""
    has_ended, attributes = threading.Event(), vars(threading.main_thread())
    attributes.update(is_alive=lambda: not has_ended.is_set(), join=has_ended.wait)
    try:
        yield has_ended
    finally:
        has_ended.set()
        del attributes["is_alive"], attributes["join"]


def _is_of_a_pool(thread: threading.Thread) -> bool:
    runs = getattr(thread, "_target", None) or type(thread)
    return str(getattr(runs, "__module__", "")).startswith("concurrent.futures")
