"""Imports the snapshots that CUDA's caching allocator writes."""
