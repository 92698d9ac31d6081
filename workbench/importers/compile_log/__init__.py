"""Reads the structured log that torch writes under ``TORCH_TRACE``."""
