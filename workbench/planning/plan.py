"""``plan_checkpoints``: makes a checkpoint plan from a model and a memory limit."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from workbench import units
from workbench.backends.backend import EAGER
from workbench.compat.runtime.modules import Module
from workbench.errors import OptionError, WorkbenchError
from workbench.measure.comparison import compare
from workbench.measure.compile_cache import CompileCache
from workbench.measure.settings import Settings
from workbench.measure.variant import Variant
from workbench.measure.whole_step import StepWorkload
from workbench.options import Options
from workbench.planning import rotor
from workbench.planning.chain import Chain, Schedule, recomputed
from workbench.planning.model_chain import MeasuredChain, ModelCall, measure_chain
from workbench.planning.planned import planned
from workbench.planning.program import Program, label_of
from workbench.split import blocks
from workbench.split.fx_subgraph import FxSubgraph
from workbench.state.tensor_store import TensorStore

_FRONTIER_POINTS = 10


class Plan:
    """The fastest schedule of checkpoints within `memory_limit`. It prints as the code that it runs.

    >>> model = plan.apply(model)
    >>> plan.frontier
    """

    def __init__(self, call: ModelCall, measured: MeasuredChain, memory_limit: int, slots: int) -> None:
        self._call, self._measured = call, measured
        chain, layers = measured.chain, _layer_starts(measured.subgraphs)
        lowest = rotor.smallest(chain)
        if (least_bytes := chain.cost(lowest).peak_bytes) > memory_limit:
            raise OptionError(
                f"No plan fits in {units.size(memory_limit)}. The smallest limit that can be met is "
                f"{least_bytes} bytes ({math.ceil(least_bytes / 2**20 * 100) / 100:.2f} MiB)."
            )
        schedules = [
            ("no checkpoints", chain.plain()),
            ("square root", chain.square_root(layers)),
            ("checkpoint everything", chain.in_segments([*layers, chain.end])),
            *(("rotor", schedule) for schedule in _frontier(chain, slots)),
        ]
        found = rotor.Solution(chain, memory_limit - chain.resident_bytes, slots).schedule(slots)
        # Rounding sizes up to slots can rule out a schedule that just fits, so the others are candidates too.
        candidates = [*(schedule for _, schedule in schedules), *filter(None, [found]), lowest]
        self._schedule = min(
            (s for s in candidates if chain.cost(s).peak_bytes <= memory_limit), key=chain.cost
        )
        self._schedules = [("this plan", self._schedule), *schedules]
        self.memory_limit = memory_limit
        self.time_us, self.peak_bytes, self.recomputed_us = chain.cost(self._schedule)
        self.frontier = pd.DataFrame(
            [{"strategy": name, **chain.cost(s)._asdict()} for name, s in self._schedules]
        )
        """Predicted time against peak memory: this plan, three baselines, and plans for other limits."""
        self.frontier[["measured_time_us", "measured_peak_bytes"]] = math.nan
        again = list(recomputed(self._schedule))
        self.stages = pd.DataFrame(
            {"stage": n, "label": label, "recomputations": again.count(n), **dataclasses.asdict(stage)}
            for n, (label, stage) in enumerate(
                zip([*map(label_of, measured.subgraphs), "loss"], chain.stages, strict=True)
            )
        )

    def apply(self, model: Module) -> Module:
        """Returns a module of `model`'s class that trains under the plan.

        It shares its parameters and buffers with `model`.
        """
        if not isinstance(model, torch.nn.Module):
            raise OptionError(f"apply needs the module, not {type(model).__name__}.")
        return planned(model, self._measured.cuts, self._schedule)

    def measure(self) -> pd.DataFrame:
        """Runs each row of `frontier`, and fills its measured columns. A row that doesn't fit stays empty."""
        named = {repr(s): (f"{name} ({n})", s) for n, (name, s) in enumerate(self._schedules)}
        with contextlib.ExitStack() as stack:
            tensor_store, variants = stack.enter_context(contextlib.closing(TensorStore())), []
            for label, schedule in named.values():
                step = self._call.step(planned(self._call.model, self._measured.cuts, schedule), tensor_store)
                stack.callback(step.close)
                # The results aren't checked, because the reference without checkpoints may not fit in memory.
                variants.append(Variant(label, StepWorkload(step, CompileCache()), EAGER, check=None))
            outcomes = compare(variants, Settings(patience=0))
        for label, outcome in outcomes.items():
            if (problem := outcome.first_problem()) and problem.status != "oom":
                raise WorkbenchError(f"The schedule {label} can't be measured: {problem.error}")
        rows = [outcomes[named[repr(schedule)][0]] for _, schedule in self._schedules]
        self.frontier["measured_time_us"] = [row.phases["step"].median_us or math.nan for row in rows]
        self.frontier["measured_peak_bytes"] = [row.total_peak_bytes or math.nan for row in rows]
        return self.frontier

    def __str__(self) -> str:
        found, plain = self._measured, self._measured.chain.cost(self._measured.chain.plain())
        return (
            f"# Predicted peak {units.size(self.peak_bytes)}, within {units.size(self.memory_limit)}; "
            f"without checkpoints, {units.size(plain.peak_bytes)}.\n"
            f"# Recomputation adds {self.recomputed_us / plain.time_us:.1%} "
            f"to a step of {units.duration(plain.time_us)}.\n"
            "from torch.utils.checkpoint import checkpoint\n\n\n"
            + Program(found.whole, found.subgraphs, self._schedule, found.cuts.written).source
        )

    __repr__ = __str__


def make_plan(
    model: torch.nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    memory_limit: int,
    slots: int,
    options: Options,
) -> Plan:
    call = ModelCall(model, args, kwargs, options)
    return Plan(call, measure_chain(call), memory_limit, slots)


def _layer_starts(subgraphs: Sequence[FxSubgraph]) -> list[int]:
    """Returns the stages at which a repeated block begins or ends, or all stages if nothing repeats."""
    block_of = blocks.repeated_blocks([node for subgraph in subgraphs for node in subgraph.nodes])
    owners = [block_of.get(subgraph.nodes[-1], n) for n, subgraph in enumerate(subgraphs)]
    return [n for n, owner in enumerate(owners) if not n or owner != owners[n - 1]]


def _frontier(chain: Chain, slots: int) -> list[Schedule]:
    solution = rotor.Solution(chain, chain.cost(chain.plain()).peak_bytes - chain.resident_bytes, slots)
    least = next((room for room in range(slots + 1) if solution.fits(room)), slots)
    rooms = sorted(
        {least + (slots - least) * n // _FRONTIER_POINTS for n in range(_FRONTIER_POINTS)}, reverse=True
    )
    return [s for s in dict.fromkeys(map(solution.schedule, rooms)) if s is not None and s != chain.plain()]
