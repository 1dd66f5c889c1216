"""What the two back ends in PyTorch share: dealing out micro-batches, evaluation and the state."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batches import IGNORE, Batch
from pipeline.data.seeding import stream_seed
from pipeline.models.abilities import Tallying
from pipeline.models.base import ForwardOptions
from pipeline.training.backends.base import Backend
from pipeline.training.objectives import BatchTensors, Sums
from pipeline.training.optim.shards import own, share_of, whole


class TorchBase(Backend):
    def _own_micro_batches(self, batches: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
        """With each one's number among those of all processes.

        The processes exchange tensors in every pass, so one that is left over gets a batch without targets.
        """
        distributed = self._runtime.distributed
        micros = enumerate(micro for batch in batches for micro in batch.split(self._micro_tokens))
        real = (numbered for numbered in micros if numbered[1].count)
        while turn := list(itertools.islice(real, distributed.world_size)):
            number, micro = turn[min(distributed.rank, len(turn) - 1)]
            if distributed.rank >= len(turn):
                micro = Batch(micro.inputs, np.full_like(micro.targets, IGNORE), micro.documents, micro.reference)
            yield number, micro if self._compiled else micro.trimmed()

    def _tensors(self, batch: Batch) -> BatchTensors:
        device = self._runtime.device

        def on_host(array: Any) -> Tensor:
            tensor = torch.from_numpy(np.ascontiguousarray(array))
            # A copy from pinned memory doesn't wait, so the next batch is read while the GPU works.
            return tensor.pin_memory() if device.type == "cuda" else tensor

        def moved(array: Any) -> Any:
            return None if array is None else on_host(array).to(device, non_blocking=True)

        return BatchTensors(moved(batch.inputs), on_host(batch.targets), moved(batch.documents), moved(batch.reference))

    @property
    def _scoring(self) -> ForwardOptions:
        return ForwardOptions("fused" if self._objective.fused else "plain")

    def _training(self, step: int, micro_batch: int) -> ForwardOptions:
        seed = None if self._objective.has_reference else stream_seed(self._seed, "pass", step, micro_batch)
        return replace(self._scoring, seed=seed, tally=True)

    def _sums(self, batch: Batch, options: ForwardOptions, scorer: torch.nn.Module | None = None) -> Sums:
        with self._runtime.autocast():
            return (scorer or self._scorer)(self._tensors(batch), options)

    def _added(self, parts: list[Sums], dtype: torch.dtype = torch.float32) -> Sums:
        """Over the micro-batches of all processes."""
        if not parts:
            return {name: torch.zeros((), device=self._runtime.device) for name in ("total", "loss")}
        sums = torch.stack([torch.stack([value.detach().float() for value in part.values()]) for part in parts])
        sums = (sums.cpu() if dtype == torch.float64 else sums).to(dtype).sum(0)
        self._runtime.distributed.all_reduce([sums])
        return dict(zip(parts[0], sums, strict=True))

    def _after_update(self) -> dict[str, Tensor]:
        if not isinstance(self._model, Tallying):
            return {}
        self._runtime.distributed.all_reduce(self._model.tallies())
        return self._model.after_update()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        self._model.eval()
        counts = []

        def counted() -> Iterator[Batch]:
            for batch in batches:
                counts.append(batch.count)
                yield batch

        # A second compilation, for evaluation, would cost more than it saves.
        with torch.compiler.set_stance("force_eager") if self._compiled else nullcontext():
            parts = [self._sums(micro, self._scoring) for _, micro in self._own_micro_batches(counted())]
        sums = self._added(parts, torch.float64)
        return {name: float(value) / sum(counts) for name, value in sums.items() if name != "total"}

    @torch.no_grad()
    def row_figure(self, batch: Batch, name: str) -> Tensor:
        self._model.eval()
        return self._sums(batch.trimmed(), self._scoring)[name].cpu()

    @abstractmethod
    def _optimizer_state(self) -> dict[str, Tensor]: ...

    def _state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self._model.trained_state().items()}
        return state | {f"optimizer/{name}": tensor for name, tensor in self._optimizer_state().items()}

    def weights(self) -> dict[str, Tensor]:
        return {name: whole(tensor).cpu().contiguous() for name, tensor in self._model.trained_state().items()}

    def save(self) -> dict[str, Tensor]:
        return {name: whole(tensor).cpu().contiguous() for name, tensor in self._state().items()}

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self._state().items():
            own(tensor).copy_(share_of(state[name], tensor))
