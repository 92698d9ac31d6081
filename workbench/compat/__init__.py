"""The only place that touches private torch API or branches on a version."""
