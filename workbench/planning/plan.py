"""``plan_checkpoints``: from a model and a memory limit to a plan."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import torch

from workbench import units
from workbench.backends.backend import Backend
from workbench.compat.modules import Module
from workbench.dynamo.step import Step
from workbench.errors import OptionError
from workbench.measure import clock, paired
from workbench.measure.failures import classify
from workbench.measure.memory import measure_peaks
from workbench.measure.whole_step import StepWorkload
from workbench.measure.workload import Runner
from workbench.options import Options
from workbench.planning import rotor
from workbench.planning.chain import Chain, Schedule, recomputed
from workbench.planning.model_survey import Call, Surveyed, survey_model
from workbench.planning.planned import planned
from workbench.planning.program import Program, label_of
from workbench.split import blocks
from workbench.split.pieces import Piece
from workbench.state.vault import Vault

_FRONTIER_POINTS = 10


class Plan:
    """The fastest schedule of checkpoints within `memory_limit`. It prints as the code that it runs.

    >>> model = plan.apply(model)
    >>> plan.frontier
    """

    def __init__(self, call: Call, surveyed: Surveyed, memory_limit: int, slots: int) -> None:
        self._call, self._surveyed = call, surveyed
        chain, layers = surveyed.chain, _layer_starts(surveyed.pieces)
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
        # Rounding to slots may cost the last few bytes, which another schedule has to spare.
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
                zip([*map(label_of, surveyed.pieces), "loss"], chain.stages, strict=True)
            )
        )

    def apply(self, model: Module) -> Module:
        """A module of `model`'s class that shares its parameters and buffers, and trains under the plan."""
        if not isinstance(model, torch.nn.Module):
            raise OptionError(f"apply needs the module, not {type(model).__name__}.")
        return planned(model, self._surveyed.cuts, self._schedule)

    def measure(self) -> pd.DataFrame:
        """Runs each row of `frontier`, and fills its measured columns. A row that doesn't fit stays empty."""
        with contextlib.ExitStack() as stack:
            vault, timed, peaks = stack.enter_context(contextlib.closing(Vault())), {}, {}
            for schedule in dict.fromkeys(schedule for _, schedule in self._schedules):
                step = self._call.step(planned(self._call.model, self._surveyed.cuts, schedule), vault)
                stack.callback(step.close)
                with _unless_out_of_memory():
                    timed[repr(schedule)], peaks[repr(schedule)] = _prepared(step)
                step.close()
            rounds = paired.run_rounds(timed, next(iter(timed)), patience_s=0) if timed else None
        keys = [repr(schedule) for _, schedule in self._schedules]
        times = (
            {key: pd.Series(phases["step"]).median() for key, phases in rounds.times_us.items()}
            if rounds
            else {}
        )
        self.frontier["measured_time_us"] = [times.get(key, math.nan) for key in keys]
        self.frontier["measured_peak_bytes"] = [peaks.get(key, math.nan) for key in keys]
        return self.frontier

    def __str__(self) -> str:
        found, plain = self._surveyed, self._surveyed.chain.cost(self._surveyed.chain.plain())
        return (
            f"# Predicted peak {units.size(self.peak_bytes)}, within {units.size(self.memory_limit)}; "
            f"without checkpoints, {units.size(plain.peak_bytes)}.\n"
            f"# Recomputation adds {self.recomputed_us / plain.time_us:.1%} "
            f"to a step of {units.duration(plain.time_us)}.\n"
            "from torch.utils.checkpoint import checkpoint\n\n\n"
            + Program(found.whole, found.pieces, self._schedule, found.cuts.written).source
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
    call = Call(model, args, kwargs, options)
    return Plan(call, survey_model(call), memory_limit, slots)


def _layer_starts(pieces: Sequence[Piece]) -> list[int]:
    """The stages at which a repeated block begins or ends; all of them, if nothing repeats."""
    block_of = blocks.repeated_blocks([node for piece in pieces for node in piece.nodes])
    owners = [block_of.get(piece.nodes[-1], n) for n, piece in enumerate(pieces)]
    return [n for n, owner in enumerate(owners) if not n or owner != owners[n - 1]]


def _frontier(chain: Chain, slots: int) -> list[Schedule]:
    solution = rotor.Solution(chain, chain.cost(chain.plain()).peak_bytes - chain.resident_bytes, slots)
    least = next((room for room in range(slots + 1) if solution.fits(room)), slots)
    rooms = sorted(
        {least + (slots - least) * n // _FRONTIER_POINTS for n in range(_FRONTIER_POINTS)}, reverse=True
    )
    return [s for s in dict.fromkeys(map(solution.schedule, rooms)) if s is not None and s != chain.plain()]


def _prepared(step: Step) -> tuple[Callable[[], dict[str, float]], float]:
    """A function that times the step once, and its peak."""
    step.survey()
    workload, device = StepWorkload(step), step.state.footprint.device()
    run = Runner(workload, workload.compile(Backend(None)))
    peaks = measure_peaks(run, device)

    def timed() -> dict[str, float]:
        run(stopwatch := clock.stopwatch(device))
        return stopwatch.read_us()

    return timed, step.state.footprint.resident_bytes() + peaks.overall if peaks else math.nan


@contextlib.contextmanager
def _unless_out_of_memory() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if classify(error)[0] != "oom":
            raise
