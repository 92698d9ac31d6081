"""A run as plain data, and the folder that stores it. Nothing here imports torch."""
