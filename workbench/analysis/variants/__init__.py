"""Reads the runs of `benchmark` and `tune`: which variant wins, at which sizes, and how to say so."""
