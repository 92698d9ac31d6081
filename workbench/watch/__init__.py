"""Watches a real job without changing it, and afterwards traces the calls that it has sampled."""
