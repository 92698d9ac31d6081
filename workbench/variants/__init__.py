"""Compares any callables and variants on whole steps, at one size or over a sweep of sizes."""
