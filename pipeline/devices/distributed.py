"""The processes that train together under torchrun. With one process nothing is sent, so one code path serves both."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.devices.finding import usable_count

T = TypeVar("T")


@dataclass(frozen=True)
class Distributed:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def join(cls) -> "Distributed":
        """Joins torchrun's process group, if any. CPU tensors go through gloo, so that a flag never waits for a GPU."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or not dist.is_torchelastic_launched():
            return ONE_PROCESS
        if not dist.is_initialized():
            fast = ",cuda:nccl" if usable_count("cuda") else ",xpu:xccl" if usable_count("xpu") else ""
            dist.init_process_group(f"cpu:gloo{fast}")
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))

    @property
    def is_main(self) -> bool:
        """Only the main process writes files and logs."""
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """Returns the main process's value in every process."""
        held = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(held, src=0, device=torch.device("cpu"))
        return held[0]

    def sums(self, counts: Sequence[int]) -> list[int]:
        if self.world_size == 1:
            return list(counts)
        totals = torch.tensor(counts, dtype=torch.long)
        self.all_reduce([totals])
        return totals.tolist()

    def any(self, *flags: bool) -> list[bool]:
        return [count > 0 for count in self.sums(flags)]

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sums each tensor over all processes, in place."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenates all processes' tensors along the first axis, whose length may differ between them."""
        lengths = torch.zeros(self.world_size, dtype=torch.long)
        lengths[self.rank] = len(tensor)
        self.all_reduce([lengths])
        whole = tensor.new_zeros(int(lengths.sum()), *tensor.shape[1:])
        whole.split(lengths.tolist())[self.rank].copy_(tensor)
        self.all_reduce([whole])
        return whole

    def map_sharded(self, work: Callable[[Tensor], Tensor], items: Tensor, dtype: torch.dtype) -> Tensor:
        """Computes `work(items)` with a slice of the items in each process. The result has their shape, in `dtype`."""
        if self.world_size == 1:
            return work(items)
        shard_size = -(-len(items) // self.world_size)
        results = items.new_zeros(self.world_size, shard_size, *items.shape[1:], dtype=dtype)
        if len(shard := items[self.rank * shard_size : (self.rank + 1) * shard_size]):
            results[self.rank, : len(shard)] = work(shard)
        dist.all_gather(list(results), results[self.rank].clone())
        return results.flatten(0, 1)[: len(items)]


ONE_PROCESS = Distributed()
