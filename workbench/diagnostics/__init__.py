"""Explains graph breaks, recompiles and compile errors from text and plain data, without torch."""
