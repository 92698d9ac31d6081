"""Parses Dynamo's message about a failed guard, to find out which value changed and in what way."""

from __future__ import annotations

import re
from dataclasses import dataclass

from workbench.diagnostics.source_lines import SourceLine, parse_stack
from workbench.diagnostics.values import AUTOCAST, GRAD_MODE

_MESSAGE = re.compile(
    r"(?:(?P<compile_id>[\d!/]+): )?(?P<guard>.*?)(?:\s\s+# (?P<comment>.*))?$", re.MULTILINE
)
_NAME = r"(?P<subject>[A-Za-z_]\w*(?:\.\w+|\[(?:[^\[\]]|\[[^\[\]]*\])*\])*)"
_TENSOR = r"tensor '(?P<subject>.+)' "
_EXPECTED = r"expected (?P<old>.+), actual (?P<new>.+)"
_WAS_OF_TYPE = r"(?:.*type=<\w+ '(?:.*\.)?(?P<old>\w+)'>)?"
_KEY = r"(?:'(?P<attribute>\w+)'|[^,]+)"
# The guard of a dynamic value names the user's line, and then the line of torch that asked for the value.
_SYMBOLIC_PLACE = re.compile(r":\d+ in \S+ \(\S+:\d+ in \S+\)")
_CAPTURED = re.compile(r'HINT: guard on "(\w+)"')
_CAUSES = [
    (cause, re.compile(pattern))
    for cause, pattern in (
        ("backend", r"BACKEND_MATCH"),
        # A guard on a view's base may itself raise, and then its text is the error message.
        (
            "view",
            rf".*?(?<![\w.'\]]){_NAME}\._base\b|tuple index out of range|'NoneType' .* '(?:size|stride)'",
        ),
        ("shape", rf"{_TENSOR}size mismatch at index \d+\. {_EXPECTED}"),
        ("dimensions", rf"{_TENSOR}rank mismatch\. {_EXPECTED}"),
        ("dtype", rf"{_TENSOR}dtype mismatch\. {_EXPECTED}"),
        ("strides", rf"{_TENSOR}stride mismatch at index \d+\. {_EXPECTED}"),
        ("requires-grad", rf"{_TENSOR}requires_grad mismatch"),
        ("device", rf"{_TENSOR}(?:dispatch key set|device index) mismatch"),
        ("placement", r"__dtensor_spec|.*\._spec\b"),
        ("type", r"expected type of '(?P<subject>.+)' to be"),
        ("grad-mode", r"GLOBAL_STATE changed:.*grad_mode"),
        ("autocast", r"GLOBAL_STATE changed:.*autocast"),
        (
            "global-state",
            r"GLOBAL_STATE changed: (?P<subject>.*\S)",
        ),
        ("global-state", r".*(?P<subject>torch_function_mode_stack|CURRENT_DEVICE)"),
        ("dynamic-marks", r".*\b_(?:has_dynamo_dim_marking|dynamo_\w+_indices)\b"),
        ("aliasing", rf"Duplicate tensors? found|{_NAME} is (?!None|not None|True|False)[A-Za-z_]\S*$"),
        ("attribute", rf"(?:not )?hasattr\({_NAME}, {_KEY}\)$"),
        ("attribute", rf"(?:not )?___dict_contains\({_KEY}, {_NAME}\.__dict__\)$"),
        ("type", rf"___check_type_id\({_NAME}, {_WAS_OF_TYPE}"),
        ("identity", rf"___check_obj_id\({_NAME}, "),
        ("identity", r"Cache line invalidated because (?P<subject>.+) got deallocated"),
        ("identity", rf"\w+GuardAccessor: Not a function on {_NAME}"),
        ("strides", rf".*?(?<![\w.'\]]){_NAME}\.(?:stride\(\)\[|storage_offset\(\))"),
        ("size-condition", rf".*?(?<![\w.'\]]){_NAME}\.size\(\)\["),
        ("length", rf"(?:len|___tuple_iterator_len)\({_NAME}\) [=!]= (?P<old>\d+)"),
        ("length", rf"(?:not )?___dict_contains\(.+, {_NAME}\)$"),
        ("length", rf"(?:not )?(?:(?:frozen)?set\.__contains__|___dict_version)\({_NAME}[,)]"),
        ("length", rf"list\((?:dict\.keys\()?{_NAME}(?:\.keys\(\)|\))\)"),
        ("length", rf"(?:not |KeyError on |IndexError on ){_NAME}$"),
        ("python-value", rf"{_NAME} (?:==|is(?= (?:not )?(?:None|True|False)$)) (?P<old>.+)"),
        ("python-value", rf"\(type\({_NAME}\) is \w+ and __\w+_is(?P<old>nan)"),
        ("python-value", rf"[-\d. (]*(?:[<>]=?|!=)? ?{_NAME} ?(?:$|[<>%]|!=)"),
    )
]
_SUBJECTS = {"grad-mode": GRAD_MODE, "autocast": AUTOCAST}


@dataclass(frozen=True)
class FailedGuard:
    compile_id: str | None
    """The id of the earlier compile that the guard belongs to."""
    text: str
    cause: str
    subject: str | None = None
    old: str | None = None
    new: str | None = None
    source: SourceLine | None = None
    """The line that made Dynamo depend on the subject."""
    code: str | None = None
    """The text of the innermost line that did so, which may be one of torch's."""
    is_symbolic: bool = False
    """Whether Dynamo had made the value dynamic already, and the code then needed to know more of it."""
    variable: str | None = None
    """The user's name for the subject, if it is a variable that a function has captured."""


def read(message: str) -> FailedGuard:
    parts = _MESSAGE.match(message)
    assert parts is not None
    text, comment = parts["guard"].strip(), parts["comment"] or ""
    matches = ((cause, match.groupdict()) for cause, pattern in _CAUSES if (match := pattern.match(text)))
    cause, found = next(matches, ("other", {}))
    if cause in ("size-condition", "strides") and "duck sizing" in comment:
        cause = "equal-sizes"
    elif cause == "size-condition" and "0/1 specialization" in comment:
        cause = "size-one"
    subject = found.get("subject") or _SUBJECTS.get(cause)
    if subject:
        subject = re.sub(r"^___from_numpy\((.*)\)$", r"\1", subject)
        subject = re.sub(r"^L\['(\w+)'\]", r"\1", subject).removesuffix("._local_tensor")
        if attribute := found.get("attribute"):
            subject += f".{attribute}"
        elif cause == "length" and re.search(r"\._(?:forward|backward)(?:_pre)?_hooks$", subject):
            cause, subject = "hooks", subject.rpartition(".")[0]
    source = next(reversed(parse_stack(message.partition("User stack trace:")[2])), None)
    captured = _CAPTURED.search(comment) if (subject or "").endswith(".cell_contents") else None
    return FailedGuard(
        parts["compile_id"],
        text,
        cause,
        subject,
        found.get("old"),
        found.get("new"),
        source,
        code=comment.rpartition("  # ")[0] or None,
        is_symbolic=bool(_SYMBOLIC_PLACE.search(comment)),
        variable=captured[1] if captured else None,
    )
