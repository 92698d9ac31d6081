"""Explains why compiling gains little: where a step's time is, and which kernels are slower than eager."""
