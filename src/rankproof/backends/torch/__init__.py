"""torch.distributed, over gloo and NCCL."""
