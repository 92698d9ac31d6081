"""Removes the parts of a name that vary between runs, such as counters, hashes and line numbers."""

from __future__ import annotations

import functools
import re

_GENERATED = [
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\bgraph_\d+_(?=cpp_)", ""),
        (r"\b((?:triton|cpp)_\w*?)(?:_[0-9a-f]{8})?(?:_\d+)?_\d[\dcde]*\b", r"\1_*"),
        (r"\b(nvfuser_[a-z_]+?)_f\d+_c\d+_r\d+_g\d+", r"\1_*"),
        (r"\b(nvFusion|TorchCompile|CUDAGraph|CudaCodeGen::kernel)\d+\b", r"\1*"),
        (r"(## Call CompiledFxGraph) \w+", r"\1 *"),
        (r"(Torch-Compiled Region): \d+/\d+(?:_\d+)?", r"\1: *"),
        (r"\b(__compiled_fn|_GLOBAL__N__)\w+", r"\1*"),
        (r"(?<=\.py)\(\d+\)(?=: )", "(*)"),
        (r"(?<=^\[hidden )(\d+)\.\d+\]$", r"\1]"),  # See views/privacy/aliases.py.
        (r"\bat 0x[0-9a-f]+", "at *"),
        (r"<eval_with_key>\.\d+", "<eval_with_key>.*"),
        (r"\b[a-z0-9]{2}/c[a-z0-9]{51}\b", "*"),
    )
]


@functools.lru_cache(maxsize=2**16)
def canonical(name: str) -> str:
    for pattern, replacement in _GENERATED:
        name = pattern.sub(replacement, name)
    return name
