"""Predicts costs from shapes alone: each node's FLOPs and bytes, and the memory on one rank or many."""
