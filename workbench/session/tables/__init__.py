"""Turns what the stages return into the rows of a run's tables."""
