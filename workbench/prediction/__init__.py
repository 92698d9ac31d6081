"""Costs from shapes alone: the node profile, predicted memory, and the checkpoint planner."""
