"""Defines a candidate's choices. They are plain data, so that they can be sent to the worker."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from workbench.backends import registry
from workbench.compat.inductor import compilers
from workbench.errors import OptionError
from workbench.options import BackendChoice
from workbench.planning.module_plan import ModulePlan

BASELINE, DEFAULT = "as it stands", "torch.compile"
_NAMES_IN_A_RECIPE = ("optimize", "fn", "model", "compiled", "run", "block", "path", "checkpoint", "torch")
_WITH_MIN_CUT = ("aot_eager_decomp_partition",)


@dataclass(frozen=True)
class CompilerChoice:
    label: str
    arguments: str = ""
    """The source text of the keywords for ``torch.compile``."""
    setup: str = ""
    """The source text that those keywords need."""
    is_inductor: bool = False
    takes_memory_budget: bool = False
    cuda_graphs: bool = False
    name: str | None = None
    """The name that the registry knows it by."""
    function_name: str | None = None
    """The name that `arguments` has for a function of the user's."""


@dataclass(frozen=True)
class Choices:
    compiler: CompilerChoice | None = None
    is_regional: bool = False
    freezing: bool = False
    channels_last: bool = False
    attention: str | None = None
    """The name of an ``SDPBackend``."""
    autocast: str | None = None
    tf32: bool = False
    memory_budget: float | None = None
    plan: ModulePlan | None = None
    number: int = 1
    """Tells apart two plans with the same number of checkpoints."""

    def changed(self, **changes: Any) -> Choices:
        """Leaves out what the changes rule out. Freezing can't put each block's weights in shared code."""
        new = dataclasses.replace(self, **changes)
        compiler = new.compiler or CompilerChoice("eager")
        return dataclasses.replace(
            new,
            is_regional=new.is_regional and new.compiler is not None,
            freezing=new.freezing and compiler.is_inductor and not new.is_regional,
            memory_budget=new.memory_budget if compiler.takes_memory_budget else None,
            # The backward pass would recompute a checkpoint with the usual kernel.
            attention=new.attention if new.plan is None else None,
        )

    @property
    def changes_the_model(self) -> bool:
        return self.is_regional or self.channels_last or self.plan is not None

    @property
    def lowers_precision(self) -> bool:
        return self.tf32 or self.autocast is not None

    @property
    def label(self) -> str:
        return " + ".join(self._words())

    def _words(self) -> Iterator[str]:
        name = self.compiler.label if self.compiler else "eager"
        yield f"regional {name}" if self.is_regional else name
        named = {"freezing": self.freezing, "channels-last": self.channels_last, "TF32": self.tf32}
        yield from (word for word, is_chosen in named.items() if is_chosen)
        if self.attention:
            yield f"{self.attention.partition('_')[0].lower()} attention"
        if self.autocast:
            yield f"{self.autocast} autocast"
        if self.memory_budget is not None:
            yield f"memory budget {self.memory_budget:g}"
        if self.plan is not None:
            yield f"{len(self.plan.names)} checkpoint{'s' if self.plan.names[1:] else ''}"
        if self.number > 1:
            yield f"plan {self.number}"


@dataclass(frozen=True)
class Compilers:
    """The backends to search, and those of the user's functions that the worker needs for them."""

    choices: list[CompilerChoice]
    functions: dict[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)
    registered: dict[str, Callable[..., Any]] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, backends: BackendChoice) -> Compilers:
        found = cls([])
        for label, backend in registry.resolve(backends).items():
            if backend.settings or (backend.script and backend.script.as_cuda_graph):
                raise OptionError(
                    f"A recipe can't hold the backend {label!r}. tune takes backends by name or as "
                    "functions, and chooses the settings itself."
                )
            if backend.compile is None:
                continue
            name, script = backend.name or "", backend.script
            is_inductor = name.partition("-")[0] == "inductor"
            choice = CompilerChoice(
                DEFAULT if name == "inductor" else label,
                (script and f"backend={script.backend}".removeprefix("backend='inductor'").lstrip(", "))
                or "",
                script.setup if script else "",
                is_inductor,
                is_inductor or name in _WITH_MIN_CUT,
                backend.cuda_graphs,
                backend.name,
            )
            if not name and callable(given := backends[label]):  # type: ignore[index,call-overload]
                choice = found._with_function(choice, given, has_script=script is not None)
            elif script is None:
                raise OptionError(f"A recipe can't hold the backend {label!r}, which only the workbench has.")
            elif name in compilers.registered_names() and not compilers.is_torchs_own(name):
                found.registered[name] = compilers.registered(name)
            found.choices.append(choice)
        return found

    def _with_function(self, choice: CompilerChoice, function: Any, *, has_script: bool) -> CompilerChoice:
        name = getattr(function, "__name__", "")
        if has_script and f"import {name}\n" not in choice.setup:  # As with Thunder's script.
            return choice
        if not name.isidentifier() or name in (*self.functions, *_NAMES_IN_A_RECIPE):
            name, has_script = f"backend_{len(self.functions) + 1}", False
        self.functions[name] = function
        backend = name if registry.takes_example_inputs(function) else f"lambda gm, inputs: {name}(gm)"
        setup = choice.setup if has_script else f"# {name} is your own backend, which must be defined here.\n"
        return dataclasses.replace(choice, arguments=f"backend={backend}", setup=setup, function_name=name)


def usual_backends(device_type: str, *, is_training: bool) -> list[str]:
    """On the CPU, max-autotune only tunes the products with frozen weights."""
    if device_type == "cuda":
        return [
            "inductor",
            "inductor-reduce-overhead",
            "inductor-max-autotune-no-cudagraphs",
            "inductor-max-autotune",
        ]
    return ["inductor"] if is_training else ["inductor", "inductor-max-autotune"]
