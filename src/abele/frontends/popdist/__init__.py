"""PopDist, and the part of Horovod that PopDist programs use, on `torch.distributed`."""
