import torch

from benchmarks.jobs.common import gpt2, train

torch.distributed.init_process_group("gloo")
train(torch.nn.parallel.DistributedDataParallel(gpt2()))
torch.distributed.destroy_process_group()
