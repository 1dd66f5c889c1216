"""The processes that train together under torchrun. A team of one does nothing, so one code path serves both."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1

    @classmethod
    def join(cls) -> "Team":
        """Tensors on the host go through gloo, so that agreeing on a flag never waits for a GPU."""
        if int(os.environ.get("WORLD_SIZE", "1")) == 1 or "TORCHELASTIC_RUN_ID" not in os.environ:
            return ALONE
        if not dist.is_initialized():
            fast = ",cuda:nccl" if torch.cuda.is_available() else ",xpu:xccl" if torch.xpu.is_available() else ""
            dist.init_process_group(f"cpu:gloo{fast}")
        return cls(*(int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")))

    @property
    def leads(self) -> bool:
        """Only the lead writes files and logs."""
        return self.rank == 0

    def decide(self, value: T) -> T:
        """The lead's value."""
        held = [value]
        if self.size > 1:
            dist.broadcast_object_list(held, src=0, device=torch.device("cpu"))
        return held[0]

    def any(self, *flags: bool) -> list[bool]:
        counts = torch.tensor(flags, dtype=torch.int32)
        self.sum([counts])
        return [count > 0 for count in counts.tolist()]

    def sum(self, tensors: Sequence[Tensor]) -> None:
        """In place."""
        for tensor in tensors if self.size > 1 else ():
            dist.all_reduce(tensor)

    def joined(self, tensor: Tensor) -> Tensor:
        """All processes' tensors along the first axis, whose length may differ."""
        lengths = torch.zeros(self.size, dtype=torch.long)
        lengths[self.rank] = len(tensor)
        self.sum([lengths])
        whole = tensor.new_zeros(int(lengths.sum()), *tensor.shape[1:])
        whole.split(lengths.tolist())[self.rank].copy_(tensor)
        self.sum([whole])
        return whole


ALONE = Team()
