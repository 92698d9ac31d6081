"""Graph to graph, or graph to text: checkpoints, profiler ranges, readable source."""
