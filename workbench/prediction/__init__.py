"""Costs from shapes alone: the node profile, and predicted memory on one rank or many."""
