"""Stores files that other tools wrote as runs, with one package for each format. None imports torch."""

BACKEND = "imported"
"""The value of the `backend` column in an imported run."""
