"""Splits a graph into subgraphs, and finds which of them are equal."""
