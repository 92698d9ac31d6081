import queue


class Observations:
    """Collects what a step sees. A list won't do, because an estimate undoes the step's changes to it."""

    def __init__(self):
        self._queue = queue.SimpleQueue()

    def add(self, *values):
        for value in values:
            self._queue.put(value)

    def take(self):
        return [self._queue.get() for _ in range(self._queue.qsize())]
