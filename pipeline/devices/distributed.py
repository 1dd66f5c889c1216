"""The processes that train together under torchrun. With one process nothing is sent, so one code path serves both."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Distributed:
    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def join(cls) -> "Distributed":
        """Tensors on the host go through gloo, so that agreeing on a flag never waits for a GPU."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or not dist.is_torchelastic_launched():
            return ONE_PROCESS
        if not dist.is_initialized():
            fast = ",cuda:nccl" if torch.cuda.is_available() else ",xpu:xccl" if torch.xpu.is_available() else ""
            dist.init_process_group(f"cpu:gloo{fast}")
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))

    @property
    def is_main(self) -> bool:
        """Only the main process writes files and logs."""
        return self.rank == 0

    def broadcast(self, value: T) -> T:
        """The main process's value."""
        held = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(held, src=0, device=torch.device("cpu"))
        return held[0]

    def any(self, *flags: bool) -> list[bool]:
        if self.world_size == 1:
            return list(flags)
        counts = torch.tensor(flags, dtype=torch.int32)
        self.all_reduce([counts])
        return [count > 0 for count in counts.tolist()]

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Sums in place."""
        if self.world_size > 1:
            for tensor in tensors:
                dist.all_reduce(tensor)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """All processes' tensors along the first axis, whose length may differ."""
        lengths = torch.zeros(self.world_size, dtype=torch.long)
        lengths[self.rank] = len(tensor)
        self.all_reduce([lengths])
        whole = tensor.new_zeros(int(lengths.sum()), *tensor.shape[1:])
        whole.split(lengths.tolist())[self.rank].copy_(tensor)
        self.all_reduce([whole])
        return whole


ONE_PROCESS = Distributed()
