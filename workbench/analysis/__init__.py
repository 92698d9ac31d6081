"""Derives totals, findings, diffs and the headline from a run's tables."""
