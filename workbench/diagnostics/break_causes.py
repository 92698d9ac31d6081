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
    titles: tuple[str, ...] = ()
    """How the titles of Dynamo's reports begin. Its ``graph_break_registry.json`` lists them all."""
    report: str | None = None
    """A regular expression for a report's title, explanation and context, which are on one line each."""
    files: str | None = None
    """A regular expression for the files of torch or Python in which this kind of break occurs."""
    is_expected: bool = False


_NOTHING_TO_FIX = "Nothing in your code needs fixing."
_EXPLAINS = r"\A.*\n.*"
"""Limits a pattern to the explanation. The context also names the arguments of the call that broke."""
CAUSES = {
    "fsdp": Cause(
        "FSDP's hooks, which gather and free parameters, run outside graphs",
        f"{_NOTHING_TO_FIX} The code between the hooks, such as each block, is still compiled.",
        report=rf"{_EXPLAINS}\b(FSDP(State|ParamGroup)|fsdp_hook_wrapper)\b",
        files=r"/distributed/(fsdp|_composable/fsdp)/",
        is_expected=True,
    ),
    "ddp": Cause(
        "DistributedDataParallel's own bookkeeping runs outside graphs",
        f"{_NOTHING_TO_FIX} Your own module inside it is still compiled.",
        report=rf"{_EXPLAINS}\bDistributedDataParallel\b",
        files=r"/nn/parallel/distributed\.py|/_composable/replicate\.py",
        is_expected=True,
    ),
    "optimizer": Cause(
        "torch's optimizers and schedulers end the graph in zero_grad() and step()",
        f"{_NOTHING_TO_FIX} To avoid the break, call the optimizer outside the compiled function.",
        report=rf"{_EXPLAINS}(\bOptimizer\.\w+|[/\\]torch[/\\]+optim[/\\]|\bLRScheduler\.)",
        files=r"/torch/optim/",
        is_expected=True,
    ),
    "backward": Cause(
        "a backward pass starts inside the compiled code",
        "Return the loss and call backward() outside the compiled code. The backward pass is still compiled.",
        titles=("Unsupported Tensor.backward() call", "backward() with"),
        report=rf"{_EXPLAINS}autograd\.backward\b",
        is_expected=True,
    ),
    "autograd-grad": Cause(
        "torch.autograd.grad() runs a backward pass inside the compiled code",
        "Take the gradient of a function with torch.func.grad, which Dynamo traces.",
        titles=("using `torch.autograd.grad`", "autograd.grad ", "_autograd_grad with"),
        is_expected=True,
    ),
    "print": Cause(
        "print() can't go into a graph",
        "Print outside the compiled code, or only under `if not torch.compiler.is_compiling():`.",
        report=r"builtin operator `print`",
    ),
    "logging": Cause(
        "a call to a logger or to warnings can't go into a graph",
        "Log outside the compiled code, or only under `if not torch.compiler.is_compiling():`.",
        titles=("logging.Logger method not supported", "Logger not supported"),
        report=r"builtin `_warnings\.warn\.?`",
        files=r"/logging/__init__\.py",
    ),
    "item": Cause(
        "a tensor's value is read into Python, as by item(), float() or tolist()",
        "Keep the value as a tensor, and read it outside the compiled code.",
        titles=("Unsupported Tensor.item() call", "Tensor.tolist()", "Data dependent operator"),
        report=r"builtin operator `(range|int|float|bool)` with argument types \[[^\]]*'Tensor'",
    ),
    "branch": Cause(
        "Python branches on a tensor's value",
        "Compute both branches and choose with torch.where, or use torch.cond. If the branch is only a "
        "check, skip it when torch.compiler.is_compiling() is true.",
        titles=("Data-dependent ", "Could not guard on data-dependent"),
        report=r"\A.*guard on data-dependent|non-constant key type: <class 'torch\.Tensor'>",
    ),
    "data-shape": Cause(
        "a result's shape depends on the data, as with nonzero(), unique() or a boolean index",
        "Keep the shape fixed with a mask and torch.where.",
        titles=("Dynamic shape operator", "Dynamic slicing with Tensor arguments"),
    ),
    "one-hot": Cause(
        "one_hot() takes the number of classes from the data",
        "Pass num_classes to one_hot().",
        titles=("Attempted to use `torch.nn.functional.one_hot`",),
    ),
    "tensor-text": Cause(
        "a tensor is turned into text, which needs its values",
        "Keep the tensor, and format it outside the compiled code.",
        titles=("repr() on tensor",),
        report=r"builtin operator `(str|repr|format)` with argument types \['Tensor'",
    ),
    "explicit": Cause(
        "the code calls graph_break()",
        "Remove the call, unless you want the break.",
        titles=("Call to `torch._dynamo.graph_break",),
    ),
    "disabled": Cause(
        "the code calls a function under torch.compiler.disable",
        "Remove the decorator if Dynamo can trace the function. If it can't, register the function with "
        "torch.library.custom_op, so that it stays in the graph.",
        report=r"\A.*`torch\.compiler\.disable\(\)`d function",
    ),
    "rnn": Cause(
        "Dynamo doesn't trace nn.LSTM, nn.GRU or nn.RNN",
        "Call the layer from a function under torch.compiler.disable, so that the code after it is compiled. "
        "To avoid the break, loop over nn.LSTMCell, nn.GRUCell or nn.RNNCell.",
        titles=("Attempted to wrap RNN, GRU, or LSTM",),
    ),
    "torchscript": Cause(
        "the code calls a TorchScript module, which Dynamo can't look into",
        "Use the module as it was before torch.jit.script or torch.jit.trace.",
        titles=("torch.jit.script/freeze modules", "UnspecializedNNModuleVariable wrapped around Script"),
    ),
    "requires-grad": Cause(
        "the code turns on requires_grad of a tensor, which makes a new leaf for autograd",
        "Set requires_grad outside the compiled code, and pass the tensor in.",
        titles=(
            "setattr() on Tensor.requires_grad",
            "Unsupported Tensor.requires_grad_() call",
            "requires_grad_() intermediate leaked as output",
            "returning intermediate with requires_grad_()",
            "Attempted to use tensor creation function with requires_grad=True",
        ),
    ),
    "retain-grad": Cause(
        "retain_grad() asks for the gradient of a tensor inside the graph",
        "Remove the call, or make it only under `if not torch.compiler.is_compiling():`.",
        titles=("Tensor.retain_grad()",),
    ),
    "new-parameter": Cause(
        "a parameter, or a layer that has one, is created inside the compiled code",
        "Create it once, in __init__.",
        titles=("Attempted to use `torch.nn.Parameter()`", "Attempted to use torch.nn.Parameter constructor"),
    ),
    "backward-hook": Cause(
        "a backward hook can't go into a graph",
        "Remove the hook, or register it on a parameter, before the compiled call.",
        titles=("Module-level backwards hooks", "Compilation of intermediate hooks"),
    ),
    "custom-jvp": Cause(
        "an autograd.Function defines jvp or vjp, and Dynamo traces only forward and backward",
        "Keep only forward and backward in the class that compiled code uses.",
        titles=("Unsupported custom jvp", "Unsupported custom vjp"),
    ),
    "side-effect": Cause(
        "code that Dynamo traces on its own, such as a checkpointed function, a tensor's hook or an "
        "autograd.Function, changes an object from outside it",
        "Return the value from that code, and store it afterwards.",
        titles=("HOP: Unsafe side effect", "HOP: Non-nullified side effect", "nn.Module mutation in Higher"),
    ),
    "deepcopy": Cause(
        "copy.deepcopy() can't go into a graph",
        "Copy a tensor with detach().clone(), and anything else outside the compiled code.",
        titles=("Attempted to copy.deepcopy a tensor", "copy.deepcopy()"),
    ),
    "resize": Cause(
        "a tensor's size or storage is changed in place, as by resize_(), out= or an assignment to data",
        "Make a new tensor instead.",
        titles=(
            "Unsupported Tensor.resize_",
            "Unsupported Tensor.set_() call",
            "Failed to mutate tensor data attribute",
            "Shape mismatch with out=",
        ),
    ),
    "sparse": Cause(
        "Dynamo doesn't trace sparse tensors",
        "Use a dense tensor, or do the sparse operation outside the compiled code.",
        titles=("Attempted to wrap sparse Tensor", "Sparse tensor creation", "Unsupported Tensor.sparse_"),
    ),
    "random-generator": Cause(
        "a torch.Generator can't go into a graph",
        "Leave out generator=, or draw the numbers outside the compiled code and pass them in.",
        titles=("torch.Generator method",),
        report=r"\AFailed to convert args/kwargs to proxy\n.*\n.*UserDefinedObjectVariable\(Generator\)",
    ),
    "numpy": Cause(
        "the code calls a part of NumPy that torch has no counterpart for",
        "Write it with torch's operators, or call it outside the compiled code.",
        titles=("attempted to trace numpy function unsupported", "Unsupported ndarray "),
    ),
    "no-fake-kernel": Cause(
        "an operator has no fake kernel, from which Dynamo would learn the shapes of its results",
        "Give it one with torch.library.register_fake, or call it outside the compiled code.",
        titles=("Operator does not support running with fake tensors",),
    ),
    "context-manager": Cause(
        "Dynamo can't enter this with block's context manager",
        "Enter it outside the compiled code, around the call.",
        titles=("Unsupported context manager",),
    ),
    "iterator": Cause(
        "the code takes items from an iterator or an object that Dynamo can't iterate over",
        "Pass a list or a tuple in its place.",
        titles=(
            "Missing tp_iternext",
            "missing tp_iter",
            "Unsupported next() call",
            "Unimplemented next() call",
        ),
    ),
    "comprehension": Cause(
        "a comprehension runs eagerly, because the function around it does",
        "It goes away with the break that makes that function run eagerly.",
        is_expected=True,
    ),
    "class-definition": Cause(
        "a class is defined inside the compiled code",
        "Define it once, outside the function.",
        titles=("Invalid call to __build_class__", "LOAD_BUILD_CLASS bytecode not supported"),
    ),
    "backend-fallback": Cause(
        "the backend couldn't compile this function's graph",
        "Try another backend. Its error is in the column `detail` of run.breaks.",
        titles=("Backend compiler exception",),
    ),
    "non-tensor": Cause(
        "the code calls a function of torch's whose result is no tensor, and so can't be in a graph",
        "Call it outside the compiled code, and pass in its result.",
        titles=(
            "torch.* op returned non-Tensor",
            "Encountered torch.is_inference",
            "Encountered tensor.is_inf",
        ),
    ),
    "untraceable": Cause(
        "the code calls a function that Dynamo doesn't trace",
        "Call it outside the compiled code and pass in its result. If it works on tensors, register it with "
        "torch.library.custom_op, so that it stays in the graph.",
        titles=(
            "Attempted to call function marked as skipped",
            "Attempted to inline function marked as skipped",
            "Unsupported method call",
            "Unsupported function call",
            "Failed to trace builtin operator",
        ),
        report=r"\A.*time function",
    ),
}
OTHER = Cause(
    "Dynamo can't trace this line, for a reason that the workbench doesn't know",
    "Move this line out of the compiled code, or rewrite it.",
)
_BEFORE_2_7 = {
    "explicit": r"skip function graph_break\b|user-inserted graph break",
    "print": r"BuiltinVariable\(print\)|builtin: print\b",
    "logging": r"Logger not supported|warnings\.warn\b",
    "item": r"Tensor\.item\b|data dependent operator",
    "branch": r"Data-dependent jump|generic_jump|Dynamic control flow",
    "data-shape": r"dynamic shape operator",
    "backward": r"Tensor\.backward\b",
    "disabled": r"call torch\._dynamo\.disable\(\) wrapped function",
    "rnn": r"purposely graph breaks on RNN",
    "untraceable": r"skip function |inline in skipfiles|Graph break due to unsupported builtin",
}
"""Patterns for the one line in which older releases report a break. Compile logs may come from those."""


def cause_of(report: str, beneath: Sequence[SourceLine]) -> str:
    """Names the cause of a break from the text of its `BreakText`.

    `beneath` holds the frames between the user's line and the break.
    """
    # A wrapper such as FSDP is also on the stack while the module that it wraps runs, so only the frames
    # after the last call of a module count.
    paths = [with_slashes(frame.file) for frame in beneath]
    layers = [
        i for i, frame in enumerate(beneath) if is_torch_file(frame.file) and "/nn/modules/" in paths[i]
    ]
    files = "\n".join(paths[layers[-1] + 1 if layers else 0 :])
    for name, cause in CAUSES.items():
        if (
            report.startswith(cause.titles)
            or (cause.report and re.search(cause.report, report))
            or (cause.files and re.search(cause.files, files))
        ):
            return name
    title, _, rest = report.partition("\n")
    older = _BEFORE_2_7.items() if rest == f"{title}\n" else ()
    return next((name for name, pattern in older if re.search(pattern, title)), "other")
