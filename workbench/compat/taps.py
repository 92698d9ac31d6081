"""Listens in on calls of one of torch's functions, for as long as anybody wants to hear them."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any


class Tap:
    """Listeners may come and go in any order. With none, ``owner.name`` is torch's own function."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name = owner, name
        self._listeners: list[Callable[..., None]] = []
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def listening(self, hear: Callable[..., None]) -> Iterator[None]:
        """Calls `hear` with the arguments of each call, before the function itself."""
        with self._lock:
            if not self._listeners:
                self._original = getattr(self._owner, self._name)
                setattr(self._owner, self._name, self._tapped(self._original))
            self._listeners.append(hear)
        try:
            yield
        finally:
            with self._lock:
                self._listeners.remove(hear)
                if not self._listeners:
                    setattr(self._owner, self._name, self._original)

    def _tapped(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def tapped(*args: Any, **kwargs: Any) -> Any:
            for hear in tuple(self._listeners):
                hear(*args, **kwargs)
            return original(*args, **kwargs)

        return tapped
