"""Finds the nodes of a graph at which a backend goes wrong, and the stage of Inductor at which it starts."""
