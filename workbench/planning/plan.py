"""``plan_checkpoints``: makes a checkpoint plan from a model and a memory limit."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import textwrap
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
from workbench.planning.chain import Chain, Cost, Schedule, recomputed
from workbench.planning.graph_regions import GraphRegions
from workbench.planning.model_chain import MeasuredChain, ModelCall, measure_chain
from workbench.planning.module_plan import ModulePlanner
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
    >>> print(plan.source)
    """

    def __init__(self, call: ModelCall, measured: MeasuredChain, memory_limit: int, slots: int) -> None:
        self._call, self._measured, self._slots = call, measured, slots
        chain, layers = measured.chain, _layer_starts(measured.subgraphs)
        lowest = rotor.smallest(chain)
        if (least_bytes := chain.cost(lowest).peak_bytes) > memory_limit:
            raise OptionError(
                f"No plan fits in {units.size(memory_limit)}. The smallest limit that can be met is "
                f"{_as_a_limit(least_bytes)}."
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
        self.source = _source(ModulePlanner(call, measured), memory_limit, chain.cost(chain.plain()))
        """Source to paste: the best plan that checkpoints only whole submodules of `model`, in place."""

    def apply(self, model: Module) -> Module:
        """Returns a module of `model`'s class that trains under the plan.

        It shares its parameters and buffers with `model`, and ``torch.compile`` takes it as one graph.
        """
        if not isinstance(model, torch.nn.Module):
            raise OptionError(f"apply needs the module, not {type(model).__name__}.")
        return self._planned(model, self._schedule)

    def _planned(self, model: Module, schedule: Schedule) -> Module:
        cuts, chain = self._measured.cuts, self._measured.chain
        regions = GraphRegions(cuts, chain, schedule, self.memory_limit, self._slots)
        return planned(model, cuts, schedule, regions)

    def measure(self) -> pd.DataFrame:
        """Runs each row of `frontier`, and fills its measured columns. A row that doesn't fit stays empty."""
        named = {repr(s): (f"{name} ({n})", s) for n, (name, s) in enumerate(self._schedules)}
        with contextlib.ExitStack() as stack:
            tensor_store, variants = stack.enter_context(contextlib.closing(TensorStore())), []
            for label, schedule in named.values():
                step = self._call.step(self._planned(self._call.model, schedule), tensor_store)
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


def _as_a_limit(size_bytes: int) -> str:
    return f"{size_bytes} bytes ({_rounded_up(size_bytes)})"


def _rounded_up(size_bytes: int) -> str:
    """A peak that is stated as a bound must not be rounded down."""
    return f"{math.ceil(size_bytes / 2**20 * 100) / 100:.2f} MiB"


def _source(planner: ModulePlanner, memory_limit: int, plain: Cost) -> str:
    found, limit = planner.plan(memory_limit), _rounded_up(memory_limit)
    peak = f"The predicted peak of an eager step is {_rounded_up(found.peak_bytes)}"
    if not found.fits:
        sentences = [
            f"Checkpoints around whole submodules can't meet the limit of {limit}, though plan.apply(model) "
            "does.",
            f"The least that they can reach is a predicted peak of {_as_a_limit(found.peak_bytes)}, "
            + ("with this code." if found.names else "which is that of the model as it is."),
        ]
        for name, obstacle in list(planner.obstacles.items())[:1]:
            others = f", nor can {count} more" if (count := len(planner.obstacles) - 1) else ""
            sentences.append(f"{name!r} can't be checkpointed because it {obstacle}{others}.")
    elif found.names:
        sentences = [f"{peak}, within {limit}; without checkpoints, {_rounded_up(plain.peak_bytes)}."]
    else:
        sentences = [f"No checkpoint is needed. {peak}, within {limit}."]
    if found.names:
        sentences.append(
            f"Recomputing {units.counted(len(found.names), 'submodule')} adds "
            f"{found.recomputed_us / plain.time_us:.1%} to a step of {units.duration(plain.time_us)}."
        )
    comment = [f"# {line}" for each in sentences for line in textwrap.wrap(each, 108, break_on_hyphens=False)]
    return "\n".join([*comment, str(found.code("model"))]).rstrip("\n") + "\n"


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
