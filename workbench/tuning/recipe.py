"""Writes a candidate's choices as source that defines ``optimize(fn)``. This very text is measured."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from workbench.tuning.choices import Choices, Compilers
from workbench.tuning.model_access import Blocks
from workbench.tuning.step_facts import StepFacts

UNCHANGED = '''def optimize(fn):
    """Returns `fn` as it is."""
    return fn
'''


def code_of(choices: Choices, facts: StepFacts) -> str:
    model = "fn" if facts.model == "fn" else "model"
    plan = choices.plan.code(model) if choices.plan else None
    imports = {"import torch", *(plan.imports if plan else ())}
    contexts = list(_contexts(choices, facts))
    body = [f"fn = {facts.unwrapped}"] if facts.unwrapped else []
    if choices.changes_the_model and model != "fn":
        body.append(f"model = {facts.model}")
        imports.update(["import inspect"] if str(facts.model).startswith("inspect.") else [])
    if choices.attention:
        imports.add("from torch.nn.attention import SDPBackend, sdpa_kernel")
    if choices.tf32:
        body.append('torch.set_float32_matmul_precision("high")  # TF32, for the whole process')
    if choices.channels_last:
        body.append(f"{model}.to(memory_format=torch.channels_last)")
    body += plan.statements if plan else ()
    called = "fn"
    if choices.compiler and choices.is_regional:
        assert facts.blocks is not None
        body += _compiling_blocks(model, facts.blocks, _arguments(choices))
    elif choices.compiler:
        is_shared = _has_unguarded_settings(choices) and not choices.compiler.is_inductor
        own = "lambda *args, **kwargs: fn(*args, **kwargs)" if is_shared else "fn"
        called = f"torch.compile({_listed(own, _arguments(choices))})"
        if _has_unguarded_settings(choices):
            cause = "The lambda keeps" if is_shared else "The options keep"
            body.append(f"# {cause} Dynamo from reusing code that was compiled without the settings below.")
    body += _returning(called, contexts)
    in_place = " It changes the model in place." if choices.changes_the_model else ""
    frozen = " The weights must not change afterwards." if choices.freezing else ""
    about = f'"""Returns what to call in place of `fn`.{in_place}{frozen}"""'
    plain = sorted(line for line in imports if line.startswith("import "))
    parts = [
        "\n".join([*plain, *sorted(imports.difference(plain))]),
        choices.compiler.setup.strip() if choices.compiler else "",
        plan.definitions.strip() if plan else "",
        "\n".join(["def optimize(fn):", *(line and f"    {line}" for line in [about, *body])]),
    ]
    return "\n\n\n".join(filter(None, parts)) + "\n"


def optimize_of(choices: Choices, facts: StepFacts, compilers: Compilers) -> Callable[[Any], Any]:
    """Runs the source. A backend of the user's is handed to it, since a worker may fail to import it."""
    if choices.compiler is not None and choices.compiler.function_name is not None:
        choices = dataclasses.replace(choices, compiler=dataclasses.replace(choices.compiler, setup=""))
    namespace: dict[str, Any] = dict(compilers.functions)
    exec(compile(code_of(choices, facts), "<recipe>", "exec"), namespace)
    return namespace["optimize"]  # type: ignore[no-any-return]


def _has_unguarded_settings(choices: Choices) -> bool:
    """Dynamo has no guards for these. It would reuse what the same backend has compiled for the same code."""
    return choices.freezing or choices.attention is not None or choices.memory_budget is not None


def _arguments(choices: Choices) -> str:
    """Inductor with other options counts as another backend, even if an option only repeats its default."""
    compiler = choices.compiler
    assert compiler is not None
    if not (compiler.is_inductor and _has_unguarded_settings(choices)):
        return compiler.arguments
    mode = (compiler.name or "").partition("-")[2]
    own = '"freezing": True' if choices.freezing else '"reorder_for_peak_memory": True'
    return f"options={{{_listed(mode and f'**torch._inductor.list_mode_options({mode!r})', own)}}}"


def _contexts(choices: Choices, facts: StepFacts) -> Iterator[str]:
    if facts.drops_autograd or choices.freezing:
        yield "torch.no_grad()"
    if choices.autocast:
        yield f'torch.autocast("{facts.device_type}", torch.{choices.autocast})'
    if choices.attention:
        yield f"sdpa_kernel(SDPBackend.{choices.attention})"
    if choices.freezing:  # It has no effect unless Dynamo sees it too, so the option alone isn't enough.
        yield "torch._inductor.config.patch(freezing=True)"
    if choices.memory_budget is not None:
        yield f"torch._functorch.config.patch(activation_memory_budget={choices.memory_budget:g})"


def _compiling_blocks(model: str, blocks: Blocks, arguments: str) -> list[str]:
    # Module.compile() does nothing for torch's own classes, whose code Dynamo skips.
    lines = [f"block.compile({arguments})"]
    if blocks.are_torchs:
        lines = [f"block.forward = torch.compile({_listed('block.forward', arguments)})"]
    if blocks.class_name is not None:
        lines = _under(f"if type(block).__name__ == {blocks.class_name!r}:", lines)
    if len(blocks.containers) > 1:
        lines = _under(f"for block in {model}.get_submodule(path).children():", lines)
        return _under(f"for path in {list(blocks.containers)!r}:", lines)
    container = f"{model}.get_submodule({blocks.containers[0]!r})" if blocks.containers[0] else model
    return _under(f"for block in {container}.children():", lines)


def _returning(called: str, contexts: list[str]) -> list[str]:
    if not contexts:
        return [f"return {called}"]
    first, name = ([], "fn") if called == "fn" else ([f"compiled = {called}"], "compiled")
    heading = [f"with {', '.join(contexts)}:"]
    if len(heading[0]) > 90:
        heading = ["with (", *(f"    {context}," for context in contexts), "):"]
    call = [*heading, f"    return {name}(*args, **kwargs)"]
    return [*first, "", *_under("def run(*args, **kwargs):", call), "", "return run"]


def _under(heading: str, lines: list[str]) -> list[str]:
    return [heading, *(f"    {line}" for line in lines)]


def _listed(*arguments: str) -> str:
    return ", ".join(filter(None, arguments))
