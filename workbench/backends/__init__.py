"""The compilers that a graph can be given to."""
