"""Writes one subgraph as a standalone script that needs only torch and the backend."""
