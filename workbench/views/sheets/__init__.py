"""Tables as text, ready to read. The notebook, the report and the terminal all show these."""

from workbench.views.sheets import comparison, compiles, diff, memory, ranks, run, traces

__all__ = ["comparison", "compiles", "diff", "memory", "ranks", "run", "traces"]
