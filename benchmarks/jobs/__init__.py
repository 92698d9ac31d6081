"""Ordinary scripts for `benchmarks/real_jobs.py`. None of them knows of the workbench."""
