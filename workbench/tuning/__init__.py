"""Searches for the settings under which a step is fastest or smallest, and writes them as a recipe."""
