"""The common causes of graph breaks, each with an explanation, a fix and the patterns that recognise it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from workbench.diagnostics.source_lines import SourceLine, is_torch_file, with_slashes


@dataclass(frozen=True)
class Cause:
    summary: str
    cure: str
    report: str | None = None
    """A regular expression to search for in the title and explanation of Dynamo's report."""
    files: str | None = None
    """A regular expression for the files of torch or Python in which this kind of break occurs."""
    is_expected: bool = False


_NOTHING_TO_FIX = "Nothing in your code needs fixing."
CAUSES = {
    "fsdp": Cause(
        "FSDP's hooks, which gather and free parameters, run outside graphs",
        f"{_NOTHING_TO_FIX} The code between the hooks, such as each block, is still compiled.",
        report=r"\bFSDP(State|ParamGroup)\b|\bfsdp_hook_wrapper\b",
        files=r"/distributed/(fsdp|_composable/fsdp)/",
        is_expected=True,
    ),
    "ddp": Cause(
        "DistributedDataParallel's own bookkeeping runs outside graphs",
        f"{_NOTHING_TO_FIX} Your own module inside it is still compiled.",
        report=r"\bDistributedDataParallel\b",
        files=r"/nn/parallel/distributed\.py|/_composable/replicate\.py",
        is_expected=True,
    ),
    "optimizer": Cause(
        "torch's optimizers end the graph around zero_grad() and step()",
        f"{_NOTHING_TO_FIX} To avoid the break, call the optimizer outside the compiled function.",
        report=r"\bOptimizer\.\w+|[/\\]torch[/\\]+optim[/\\]|\bLRScheduler\.",
        files=r"/torch/optim/",
        is_expected=True,
    ),
    "backward": Cause(
        "a backward pass starts inside the compiled code",
        "Return the loss and call backward() outside the compiled code. The backward pass is still compiled.",
        report=r"Tensor\.backward\(\)|autograd\.(grad|backward)\b",
        is_expected=True,
    ),
    "print": Cause(
        "print() can't go into a graph",
        "Print outside the compiled code, or only under `if not torch.compiler.is_compiling():`.",
        report=r"operator `print`",
    ),
    "logging": Cause(
        "a call to a logger or to warnings can't go into a graph",
        "Log outside the compiled code, or only under `if not torch.compiler.is_compiling():`.",
        report=r"logging\.Logger|Logger not supported|_warnings\.warn\.`",
        files=r"/logging/__init__\.py",
    ),
    "item": Cause(
        "a tensor's value is read into Python, as by item(), float() or tolist()",
        "Keep the value as a tensor, and read it outside the compiled code.",
        report=r"Tensor\.item\(\)|Tensor\.tolist\(\)|_local_scalar_dense|Data dependent operator",
    ),
    "branch": Cause(
        "Python branches on a tensor's value",
        "Compute both branches and choose with torch.where, or use torch.cond. If the branch is only a "
        "check, skip it when torch.compiler.is_compiling() is true.",
        report=r"Data-dependent (branching|assertion|jump)|guard on data-dependent",
    ),
    "data-shape": Cause(
        "a result's shape depends on the data, as with nonzero(), unique() or a boolean index",
        "Keep the shape fixed with a mask and torch.where.",
        report=r"Dynamic shape operator",
    ),
    "explicit": Cause(
        "the code calls graph_break()",
        "Remove the call, unless you want the break.",
        report=r"Call to `torch\._dynamo\.graph_break",
    ),
    "disabled": Cause(
        "the code calls a function under torch.compiler.disable",
        "Remove the decorator if Dynamo can trace the function. If it can't, register the function with "
        "torch.library.custom_op, so that it stays in the graph.",
        report=r"`torch\.compiler\.disable\(\)`d function",
    ),
    "untraceable": Cause(
        "the code calls a function that Dynamo doesn't trace",
        "Call it outside the compiled code and pass in its result. If it works on tensors, register it with "
        "torch.library.custom_op, so that it stays in the graph.",
        report=r"marked as skipped|Unsupported (method|function) call|Failed to trace builtin|time function",
    ),
}
OTHER = Cause("Dynamo can't trace this line", "Move this line out of the compiled code, or rewrite it.")


def cause_of(report: str, beneath: Sequence[SourceLine]) -> str:
    """Names the cause of a break. `beneath` holds the frames between the user's line and the break."""
    # A wrapper such as FSDP is also on the stack while the module that it wraps runs, so only the frames
    # after the last call of a module count.
    paths = [with_slashes(frame.file) for frame in beneath]
    layers = [
        i for i, frame in enumerate(beneath) if is_torch_file(frame.file) and "/nn/modules/" in paths[i]
    ]
    files = "\n".join(paths[layers[-1] + 1 if layers else 0 :])
    for name, cause in CAUSES.items():
        if (cause.report and re.search(cause.report, report)) or (
            cause.files and re.search(cause.files, files)
        ):
            return name
    return "other"
