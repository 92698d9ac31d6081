"""Makes fake CPU tensors behave as CUDA tensors do, for estimates on any build of torch."""
