"""Keeps one sample of each distinct call of a model, within fixed bounds, and counts the calls like it."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from workbench.compat.dynamo import cure_settings
from workbench.compat.runtime import autograd
from workbench.compat.runtime.dispatch import is_fake, plain_parts, unobserved
from workbench.diagnostics.source_lines import SourceLine, current_stack
from workbench.dynamo import gradients
from workbench.errors import describe
from workbench.measure.optimizers import parameters_of
from workbench.state.ambient import Ambient
from workbench.state.objects import leaves
from workbench.state.tensor_store import TensorStore
from workbench.watch.arguments import Signature, StoredArguments, StoredGradients
from workbench.watch.models import Model, Settings, identity_of, optimizer_stepped_by

# docs/capture.md states these bounds.
MEMORY_BYTES = 16 * 2**20
"""Copies beyond this go to a temporary file."""
MOST_BYTES = 2**30
MOST_WEIGHT_BYTES = 32 * 2**20
MOST_SAMPLES = 1024
MOST_SAMPLES_OF_A_MODEL = 256
_MOST_VALUES_FOR_A_SHAPE = 16
_MOST_TRIES_TO_FIND_GRADIENTS = 8
_MOST_MARKED_CALLS = 32


@dataclass(eq=False)
class Sample:
    model: Model
    arguments: StoredArguments
    stepped_gradients: StoredGradients
    ambient: Ambient
    settings: Settings
    callers: list[SourceLine]
    """The stack of the real call, outermost frame first."""
    is_in_optimizer: bool
    dynamo_config: dict[str, Any] = field(default_factory=cure_settings.current)
    gradients: gradients.GradientRecord = field(default_factory=gradients.GradientRecord)
    """Which of the tensors in the output a backward pass has reached."""
    tries: int = 0
    has_finite_outputs: bool = True
    """Whether the outputs of its eager replay were free of NaN and infinity."""


@dataclass(frozen=True)
class BackwardOf:
    """The key under which the backward passes through a sample's calls are counted."""

    sample: Sample


@dataclass(frozen=True)
class Unsampled:
    """The key under which the calls that have no sample are counted."""

    why: str


_OVER_THE_BOUND = Unsampled("the samples reached their bound")


def output_tensors(output: Any) -> list[Tensor]:
    return [value for _, value in leaves(output, "", into_objects=True) if isinstance(value, Tensor)]


@dataclass
class _Calls:
    """The samples of one model."""

    model: Model
    by_shapes: dict[Hashable, dict[Hashable, Sample]] = field(default_factory=dict)
    samples: int = 0
    count: int = 0
    settings: Settings = ()
    settings_number: int = 0
    known_settings: dict[Settings, int] = field(default_factory=dict)


class SampleBook:
    """`aside` encloses work that is too slow to count toward the job's time, and allocates."""

    def __init__(self, aside: Callable[[], contextlib.AbstractContextManager[object]]) -> None:
        self.samples: list[Sample] = []
        """In the order of their first calls."""
        self._aside = aside
        self._tensor_store = TensorStore(MEMORY_BYTES)
        self._calls: dict[Hashable, _Calls] = {}
        self._stored_bytes = self._weight_bytes = 0
        self._waiting: Counter[Sample] = Counter()
        """The calls since the last backward pass."""
        self._marked: set[Sample] = set()

    def close(self) -> None:
        self._tensor_store.close()

    def sample_of(
        self, target: Any, compiled: Callable[[], Any] | None, arguments: Any, *, is_in_optimizer: bool
    ) -> tuple[Sample | Unsampled, list[Tensor] | None]:
        """The sample that stands for this call, and the call's tensors if the sample is new.

        `compiled` gives the compiled callable, if `target` was called through one.
        """
        try:
            key = identity_of(target), compiled is None
            if (calls := self._calls.get(key)) is None:
                if len(self.samples) >= MOST_SAMPLES or len(self._calls) >= MOST_SAMPLES:
                    return _OVER_THE_BOUND, None
                with self._aside():
                    model = Model(
                        compiled() if compiled else target, target, is_compiled=compiled is not None
                    )
                calls = self._calls[key] = _Calls(model)
            return self._find(calls, arguments, is_in_optimizer)
        except Exception as error:  # The job goes on, whatever its arguments are.
            return Unsampled(f"their arguments couldn't be copied ({describe(error, limit=100)})"), None

    def _find(
        self, calls: _Calls, arguments: Any, is_in_optimizer: bool
    ) -> tuple[Sample | Unsampled, list[Tensor] | None]:
        calls.count += 1
        # Reading every submodule's attributes is slow, so after the first calls it is done ever more rarely.
        if calls.count <= _MOST_VALUES_FOR_A_SHAPE or calls.count.bit_count() == 1:
            self._read_settings(calls)
        signature, modules = Signature(arguments), calls.model.modules
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), *(m.training for m in modules)
        casts = tuple(
            torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda")
        )
        shapes, values = (signature.shapes, modes, casts), (signature.values, calls.settings_number)
        alike = calls.by_shapes.get(shapes, {})
        if (sample := alike.get(values)) is not None:
            return sample, None
        # An argument such as the step's number differs every time.
        if len(alike) >= _MOST_VALUES_FOR_A_SHAPE:
            return next(reversed(alike.values())), None
        if len(self.samples) >= MOST_SAMPLES or calls.samples >= MOST_SAMPLES_OF_A_MODEL:
            return _OVER_THE_BOUND, None
        with self._aside(), unobserved():
            optimizer = optimizer_stepped_by(calls.model.target, arguments[0])
            stepped = [w for w in parameters_of(optimizer) if w.grad is not None] if optimizer else []
            if (why := self._why_not_copied([*signature.tensors, *stepped])) is not None:
                return why, None
            self._read_settings(calls)
            if (sample := alike.get(values := (signature.values, calls.settings_number))) is not None:
                return sample, None
            if not calls.samples:
                room_bytes = MOST_WEIGHT_BYTES - self._weight_bytes
                self._weight_bytes += calls.model.save_weights(self._tensor_store, room_bytes)
            stored = StoredArguments(arguments, signature, self._tensor_store)
            sample = Sample(
                calls.model,
                stored,
                StoredGradients(stepped, self._tensor_store),
                Ambient.current(),
                calls.settings,
                current_stack(),
                is_in_optimizer,
            )
        calls.by_shapes.setdefault(shapes, {})[values] = sample
        calls.samples += 1
        self.samples.append(sample)
        return sample, signature.tensors

    def _read_settings(self, calls: _Calls) -> None:
        if (settings := calls.model.settings()) is calls.settings:
            return
        calls.settings = settings
        if settings in calls.known_settings or len(calls.known_settings) < _MOST_VALUES_FOR_A_SHAPE:
            calls.settings_number = calls.known_settings.setdefault(settings, len(calls.known_settings))

    def _why_not_copied(self, tensors: list[Tensor]) -> Unsampled | None:
        if any(tensor.is_meta or is_fake(tensor) for tensor in tensors):
            return Unsampled("their tensors have no values")
        if any(tensor.is_cuda for tensor in tensors) and torch.cuda.is_current_stream_capturing():
            return Unsampled("they were made while a CUDA graph was recorded")
        size_bytes = sum(part.nbytes for tensor in tensors for part in plain_parts(tensor))
        if self._stored_bytes + size_bytes > MOST_BYTES:
            return _OVER_THE_BOUND
        self._stored_bytes += size_bytes
        return None

    def note_output(self, sample: Sample, output: Any, start_position: int) -> None:
        """`start_position` is autograd's position before the call."""
        if autograd.next_position() == start_position:
            return
        self._waiting[sample] += 1
        is_unknown = not sample.gradients.outputs and sample.tries < _MOST_TRIES_TO_FIND_GRADIENTS
        if is_unknown and self._waiting[sample] <= _MOST_MARKED_CALLS:
            gradients.mark_outputs(output_tensors(output), start_position, sample.gradients)
            self._marked.add(sample)

    def note_backward(self, roots: Iterable[Any], counts: Counter[Any]) -> None:
        """Reads the autograd graph until it knows which outputs get gradients, and then only counts."""
        if self._marked:
            before = {sample: sample.gradients.passes for sample in self._marked}
            with self._aside():
                gradients.trace_backward(roots)
            for sample, passes in before.items():
                sample.tries += 1
                if reached := sample.gradients.passes - passes:
                    unmarked = max(self._waiting.pop(sample) - _MOST_MARKED_CALLS, 0)
                    counts[BackwardOf(sample)] += reached + unmarked
            self._marked = {
                s for s in before if s in self._waiting and s.tries < _MOST_TRIES_TO_FIND_GRADIENTS
            }
        for sample in [sample for sample in self._waiting if sample.gradients.outputs]:
            counts[BackwardOf(sample)] += self._waiting.pop(sample)
