"""Correctness, paired timing and peak memory of one workload under several backends."""
