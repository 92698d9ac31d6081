"""Compares what the workbench reports on a GPU with what plain torch measures there. See docs/gpu.md."""
