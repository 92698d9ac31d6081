"""Loads lightning-thunder, and wraps the private parts of it that the workbench uses."""
