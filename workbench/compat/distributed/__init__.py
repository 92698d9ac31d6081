"""Private API of torch.distributed: collectives, DDP and FSDP."""
