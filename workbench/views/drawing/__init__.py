"""Prepares a graph for drawing: its boxes and edges, the groups that fold, and the costs that colour them."""
