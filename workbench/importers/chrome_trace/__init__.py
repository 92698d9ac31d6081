"""Imports the Chrome traces that the PyTorch profiler writes."""
