"""Cutting a graph into subgraphs, and telling which of them are equal."""
