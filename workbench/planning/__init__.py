"""Plans activation checkpoints: cuts a graph into stages, and finds the fastest schedule within a limit."""
