"""Keeps the ranks of a distributed job in step with one another while they make one run."""
