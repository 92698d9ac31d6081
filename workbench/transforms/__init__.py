"""Transforms graphs: removes checkpointing or waits for collectives, and adds profiler ranges."""
