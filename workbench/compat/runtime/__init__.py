"""Private API of eager torch: autograd, the dispatcher, modules and the profiler."""
