"""One live profiling session: its stages, their order, and the recorder that stores their results."""
