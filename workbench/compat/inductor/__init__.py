"""Private API of Inductor and of the other registered backends."""
