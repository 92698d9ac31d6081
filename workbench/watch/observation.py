"""What the watcher has learnt by the end of a job."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch

from workbench.diagnostics.source_lines import SourceLine
from workbench.dynamo.captured import Compiles
from workbench.measure.optimizers import OptimizerMemory
from workbench.options import Window
from workbench.watch.losses import BadLoss
from workbench.watch.models import weights_of
from workbench.watch.samples import BackwardOf, Sample
from workbench.watch.step_log import Boundary
from workbench.watch.step_profiler import ProfiledSteps


@dataclass(frozen=True)
class DataSource:
    """The first DataLoader that gave a batch in the window."""

    dataset: str
    workers: int
    line: SourceLine | None


@dataclass
class Observation:
    window: Window
    rows: list[dict[str, Any]] = field(default_factory=list)
    """The rows of the table `observed`."""
    step_count: int = 0
    """How many steps the job made, inside the window or not."""
    boundary: Boundary = Boundary.CALL
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    devices: set[torch.device] = field(default_factory=set)
    """All the accelerators that the job's models use. Only `device` is measured."""
    samples: list[Sample] = field(default_factory=list)
    counts: Counter[Any] = field(default_factory=Counter)
    """The calls in the window by `Sample` and `Unsampled`, and their backward passes by `BackwardOf`."""
    compiles: Compiles = field(default_factory=Compiles)
    optimizers: OptimizerMemory = field(default_factory=OptimizerMemory)
    profiled: ProfiledSteps | None = None
    why_not_profiled: str | None = None
    why_no_memory: str | None = None
    data_source: DataSource | None = None
    compile_lines: dict[int, SourceLine] = field(default_factory=dict)
    """By step, the first function that was compiled in it."""
    collection_line: SourceLine | None = None
    """The line that started the longest garbage collection."""
    bad_loss: BadLoss | None = None

    @property
    def name(self) -> str:
        """The name of the first model that has weights, since a loss or a transform may come first."""
        models = sorted(
            (sample.model for sample in self.samples),
            key=lambda model: not model.modules or not weights_of(model.modules),
        )
        return models[0].name.strip("<>") if models else "capture"

    @property
    def has_backward(self) -> bool:
        return any(isinstance(key, BackwardOf) and count for key, count in self.counts.items())

    @property
    def is_empty(self) -> bool:
        return not (self.step_count or self.counts or self.compiles.traces)
