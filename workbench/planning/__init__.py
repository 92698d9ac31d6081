"""The checkpoint planner: a graph as a chain of stages, and the fastest way through it under a limit."""
