"""Measures the correctness, paired timing and peak memory of a workload under several backends."""
