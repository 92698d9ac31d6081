"""A sheet is a table formatted as text. The notebook, the report and the terminal all show sheets."""

from workbench.views.sheets import (
    comparison,
    compile_logs,
    compiles,
    diff,
    memory,
    ranks,
    real_steps,
    run,
    traces,
    variants,
)

__all__ = [
    "comparison",
    "compile_logs",
    "compiles",
    "diff",
    "memory",
    "ranks",
    "real_steps",
    "run",
    "traces",
    "variants",
]
