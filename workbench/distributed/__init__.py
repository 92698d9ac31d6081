"""Keeps ranks in step, detects a dead rank, and merges their results into one run."""
