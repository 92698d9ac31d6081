"""Turns torch's reasons for skipping CUDA graphs into findings, with the user's line and a cure."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from workbench.diagnostics import source_lines
from workbench.diagnostics.source_lines import SourceLine
from workbench.record.schema import Finding

_LEAD = re.compile(r"^((skipping|disabling) cudagraphs? due to )+")
_MOST_FINDINGS = 3
_CURES = {
    r"mutated inputs|input storage mutation": "Return a new tensor instead of changing an input in place. If "
    "the input is always the same tensor, mark it with torch._dynamo.mark_static_address.",
    r"cpu device|cpu ops|DeviceCopy ops": "Move that tensor to the GPU before the compiled call.",
    r"multiple devices": "Compile the part on each device by itself.",
    r"incompatible op|unbacked binding ops|Conditional ops|unsafe custom ops": "Move that operator out of "
    "the compiled code. A CUDA graph can't hold one that waits for the GPU, or whose shape depends on data.",
    r"symbolic shapes|dynamic shape ops": "Pad the inputs to a few fixed shapes, and compile with "
    "dynamic=False.",
    r"function \d+ exceeding max re-recording limit": "Keep parameters and buffers at the same addresses: "
    "update them in place, and don't assign new tensors.",
}


@dataclass(frozen=True)
class Skip:
    reason: str
    """In torch's own words."""
    source: SourceLine | None = None
    is_partial: bool = False
    """Whether only some operators run outside the CUDA graphs."""


def parse_skip(text: str, stack: str = "", *, is_partial: bool = False) -> Skip:
    """`text` is a message of torch's, which may end in the stack of the node at fault."""
    reason, _, own_stack = text.partition(" Found from")
    frames = source_lines.frames_in((own_stack or stack).lstrip(" :"))
    reason = " ".join(_LEAD.sub("", reason).split()).rstrip(".:")
    return Skip(reason, source_lines.innermost_own(frames), is_partial)


def skip_findings(subject: str, skips: Sequence[Skip], device: str) -> Iterator[Finding]:
    """Gives a finding for each kind of reason. `subject` is what should have used CUDA graphs."""
    if not device.startswith("cuda"):
        message = f"{subject} ran without CUDA graphs, because they need a GPU and the step runs on {device}."
        message += f" Torch's own reason is: {skips[0].reason}." if skips else ""
        yield Finding("no-cuda-graphs", "warning", message, "Move the model and its inputs to a GPU.")
        return
    if not skips:
        message = f"{subject} ran at least one graph without CUDA graphs, and torch logged no reason."
        yield Finding("no-cuda-graphs", "warning", message, "Run it with TORCH_LOGS=cudagraphs to see more.")
    by_kind: dict[str, Skip] = {}
    for skip in sorted(skips, key=lambda skip: (skip.is_partial, skip.source is None)):
        kind = next((pattern for pattern in _CURES if re.search(pattern, skip.reason)), skip.reason)
        by_kind.setdefault(kind, skip)
    for kind, skip in list(by_kind.items())[:_MOST_FINDINGS]:
        what = "a part of a graph" if skip.is_partial else "at least one graph"
        message = f"{subject} ran {what} without CUDA graphs. Torch's own reason is: {skip.reason}."
        place = (skip.source.file, skip.source.line) if skip.source else (None, None)
        yield Finding("no-cuda-graphs", "warning", message, _CURES.get(kind), *place)
