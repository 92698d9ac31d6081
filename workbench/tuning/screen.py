"""Tries a change on one of the model's equal blocks, which compiles much sooner than the whole step."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from workbench import units
from workbench.backends import registry
from workbench.measure.settings import Settings
from workbench.measure.variant import CheckRule, Variant
from workbench.measure.workload import Workload
from workbench.options import Options
from workbench.record.statistics import paired_ratio
from workbench.session.session import Session
from workbench.split.subgraphs import Replay
from workbench.tuning.choices import Choices, Compilers
from workbench.tuning.step_facts import StepFacts

_FEWEST_BLOCKS, _LEAST_SHARE = 3, 0.5


def can_screen(choices: Choices, other: Choices) -> bool:
    """A subgraph has its weights as inputs, which says nothing about freezing, layouts or CUDA graphs."""
    if choices.compiler is None or other.compiler is None or choices.freezing or choices.is_regional:
        return False
    if not all(each.name or each.function_name for each in (choices.compiler, other.compiler)):
        return False
    shown = {name: getattr(other, name) for name in ("compiler", "attention", "autocast")}
    has_graphs = choices.compiler.cuda_graphs or other.compiler.cuda_graphs
    return choices.changed(**shown) == other and not has_graphs and not choices.channels_last


class BlockScreen:
    """The step is captured and split when the first change is screened."""

    def __init__(
        self, fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: Options, settings: Settings
    ) -> None:
        self._call, self._announce = (fn, args, kwargs), settings.announce
        self._options = dataclasses.replace(options, backends=("eager",), trace=False, memory=False)
        self._session: Session | None = None

    def close(self) -> None:
        if self._session is not None:
            self._session.close()

    def why_hopeless(
        self, choices: Choices, other: Choices, compilers: Compilers, facts: StepFacts
    ) -> str | None:
        """Gives None if the change may help, or if no block stands for the step."""
        if (block := self._block) is None:
            return None
        assert self._session is not None
        with self._session.replaying(block) as workload:
            variants = [_variant(each, workload, compilers, facts) for each in (other, choices)]
            before, after = self._session.compare(variants, measures_peak=False).values()
        place = f"on {block.subgraph.title}"
        if before.first_problem() is not None:
            return None
        if (problem := after.first_problem()) is not None:
            return f"{place} it has the status {problem.status}: {problem.error}"
        own, theirs = ([*map(sum, zip(*o.rounds_us.values(), strict=True))] for o in (after, before))
        if (ratio := paired_ratio(own, theirs)) is None or ratio.verdict not in ("same", "slower"):
            return None
        return f"{place} it takes {units.ratio(ratio.value, ratio.low, ratio.high)} as long as {other.label}"

    @functools.cached_property
    def _block(self) -> Replay | None:
        self._session = session = Session(self._options, self._announce)
        session.capture_call(*self._call)
        split = session.split()
        costs = {key: replay.rough_cost_s * len(split.equals(key)) for key, replay in split.replays.items()}
        key = max(costs, key=costs.__getitem__, default="")
        stands_for_the_step = key and costs[key] >= _LEAST_SHARE * sum(costs.values())
        return (
            split.replays[key] if stands_for_the_step and len(split.equals(key)) >= _FEWEST_BLOCKS else None
        )


def _variant(choices: Choices, workload: Workload, compilers: Compilers, facts: StepFacts) -> Variant:
    @contextlib.contextmanager
    def context() -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if choices.attention:
                stack.enter_context(sdpa_kernel(getattr(SDPBackend, choices.attention)))
            if choices.autocast:
                stack.enter_context(torch.autocast(facts.device_type, getattr(torch, choices.autocast)))
            yield

    compiler = choices.compiler
    assert compiler is not None
    given = compilers.functions[compiler.function_name] if compiler.function_name else compiler.name
    (backend,) = registry.resolve({compiler.label: given}).values()
    check = CheckRule(precision=choices.autocast, allows_casts=True)
    return Variant(choices.label, workload, backend, context, check)
