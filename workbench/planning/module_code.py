"""Writes the source that checkpoints whole submodules in place. It needs nothing of the workbench."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.compat.dynamo.side_effects import IMPORT_OF_ALLOWING

_WIDTH = 96


@dataclass(frozen=True)
class Needs:
    """What the code must handle, beyond a plain call of ``checkpoint``."""

    changed_buffers: tuple[str, ...] = ()
    fills_cache: bool = False
    has_odd_arguments: bool = False
    sets_attributes: bool = False


@dataclass(frozen=True)
class PlanCode:
    imports: tuple[str, ...] = ()
    """Whole import lines."""
    definitions: str = ""
    """The top-level helpers that the statements use."""
    statements: tuple[str, ...] = ()
    """The lines that apply the plan, indented as at the top level."""

    def __str__(self) -> str:
        parts = "\n".join(self.imports), self.definitions.rstrip("\n"), "\n".join(self.statements)
        return ("\n\n\n" if self.definitions else "\n\n").join(filter(None, parts))


_BUFFERS = '''\
class SameBuffers:
    """Starts a recomputation from the buffers of the first pass, and then undoes its updates."""

    def __init__(self, module):
        changed = {names}
        self.buffers = [b for name, b in module.named_buffers() if name.split(".")[-1] in changed]
        self.first = [buffer.clone() for buffer in self.buffers]

    def __enter__(self):
        self.latest = [buffer.clone() for buffer in self.buffers]
        for buffer, value in zip(self.buffers, self.first):
            buffer.data.copy_(value)

    def __exit__(self, *error):
        for buffer, value in zip(self.buffers, self.latest):
            buffer.data.copy_(value)
'''
_COPIED = '''\
def copy_of_cache(value):
    """Copies a key-value cache and its layers, but not their tensors."""
    if isinstance(value, list):
        return [copy_of_cache(item) for item in value]
    if isinstance(value, (Cache, CacheLayerMixin)):
        value, attributes = copy.copy(value), vars(value)
        for name, item in attributes.items():
            setattr(value, name, copy_of_cache(item))
    return dict(value) if isinstance(value, dict) else value
'''
_OPENING = """\
def checkpointed({module}forward, /, *args, **kwargs):
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
"""
_UNCHECKED = """\
    if torch.compiler.is_compiling():  # Dynamo refuses even a temporary attribute in a checkpoint.
        forward = functools.partial(unchecked, forward)
"""
_BUFFER_OPTIONS = """\
    options = {"use_reentrant": False}
    if not torch.compiler.is_compiling():  # Compiled code updates the buffers once by itself.
        options["context_fn"] = lambda: (contextlib.nullcontext(), SameBuffers(module))
"""
_CALL = """\
    return checkpoint(lambda kwargs, *args: forward(*args, **kwargs), kwargs, *args, {options})
"""
_CALL_WITH_CACHE = """\
    cache = next((value for value in (*args, *kwargs.values()) if isinstance(value, Cache)), None)
    before = copy_of_cache(cache)

    def run(kwargs, *args):  # Each pass fills its own copy, so the cache grows only once.
        own = copy_of_cache(before)
        args = [own if isinstance(value, Cache) else value for value in args]
        kwargs = {{key: own if isinstance(value, Cache) else value for key, value in kwargs.items()}}
        return forward(*args, **kwargs), own

    output, filled = checkpoint(run, kwargs, *args, {options})
    if cache is not None:
        for name, value in vars(filled).items():
            setattr(cache, name, value)
    return output
"""


def write_code(variable: str, names: Sequence[str], needs: Needs) -> PlanCode:
    """Returns the code that checkpoints the submodules `names` of the module in `variable`."""
    if not names:
        return PlanCode()
    path, block = (f"{word}_" if word == variable else word for word in ("path", "block"))
    modules, imports, definitions = ["functools"], ["from torch.utils.checkpoint import checkpoint"], []
    arguments = f"checkpoint, {block}.forward, use_reentrant=False"
    if needs != Needs():
        modules.append("torch")
        arguments = f"checkpointed, {block}.forward"
        helper, options = _OPENING.format(module=""), "use_reentrant=False"
        if needs.changed_buffers:
            modules.append("contextlib")
            definitions.append(_BUFFERS.format(names=list(needs.changed_buffers)))
            arguments = f"checkpointed, {block}, {block}.forward"
            helper, options = _OPENING.format(module="module, ") + _BUFFER_OPTIONS, "**options"
        if needs.sets_attributes:
            imports.insert(0, IMPORT_OF_ALLOWING)
            helper += _UNCHECKED
        if needs.fills_cache:
            modules.append("copy")
            imports.append("from transformers.cache_utils import Cache, CacheLayerMixin")
            definitions.append(_COPIED)
        definitions.append(
            helper + (_CALL_WITH_CACHE if needs.fills_cache else _CALL).format(options=options)
        )
    return PlanCode(
        (*(f"import {module}" for module in sorted(modules)), *imports),
        "\n\n".join(definitions),
        (
            *_loop_over(path, names),
            f"    {block} = {variable}.get_submodule({path})",
            f"    {block}.forward = functools.partial({arguments})",
        ),
    )


def _loop_over(variable: str, names: Sequence[str]) -> list[str]:
    if len(line := f"for {variable} in {list(names)!r}:") <= _WIDTH:
        return [line]
    rows: list[str] = []
    for item in (f"{name!r}," for name in names):
        if rows and len(rows[-1]) + len(item) < _WIDTH:
            rows[-1] += f" {item}"
        else:
            rows.append(f"    {item}")
    return [f"for {variable} in [", *rows, "]:"]
