"""Lets the optimisers and checkpoints treat FSDP's sharded tensors and plain ones alike."""

from typing import Any

from torch import Tensor


def is_shard(tensor: Tensor) -> bool:
    """Whether it is a DTensor. Importing that class, for `isinstance`, would take a second."""
    return hasattr(tensor, "device_mesh")


def local_shard(tensor: Any) -> Tensor:
    """This process's shard. Changing it changes the tensor."""
    return tensor.to_local() if is_shard(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    """Gathers the full tensor. All processes call this together."""
    return tensor.full_tensor() if is_shard(tensor) else tensor


def shard_like(full: Tensor, like: Any) -> Tensor:
    """This process's part of `full`, cut as `like` is."""
    if not is_shard(like):
        return full
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None).to_local()
