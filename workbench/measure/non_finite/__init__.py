"""Finds the operator that made the first NaN or infinity which reaches a result."""
