"""What the two back ends in PyTorch share: dealing out micro-batches, evaluation and the state."""

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batches import IGNORE, Batch
from pipeline.training.backend import Backend
from pipeline.training.objectives import Inputs, Sums
from pipeline.training.shards import own, share_of, whole


class TorchBase(Backend):
    def _own_micro_batches(self, batches: Iterable[Batch]) -> Iterator[tuple[int, Batch]]:
        """With each one's number among those of all processes.

        The processes exchange tensors in every pass, so one that is left over gets a batch without targets.
        """
        team = self._runtime.team
        micros = enumerate(micro for batch in batches for micro in batch.split(self._micro_tokens))
        real = (numbered for numbered in micros if numbered[1].count)
        while turn := list(itertools.islice(real, team.size)):
            number, micro = turn[min(team.rank, len(turn) - 1)]
            if team.rank >= len(turn):
                micro = Batch(micro.inputs, np.full_like(micro.targets, IGNORE), micro.documents, micro.reference)
            yield number, micro if self._compiled else micro.trimmed()

    def _inputs(self, batch: Batch) -> Inputs:
        device = self._runtime.device

        def on_host(array: Any) -> Tensor:
            tensor = torch.from_numpy(np.ascontiguousarray(array))
            # A copy from pinned memory doesn't wait, so the next batch is read while the GPU works.
            return tensor.pin_memory() if device.type == "cuda" else tensor

        def moved(array: Any) -> Any:
            return None if array is None else on_host(array).to(device, non_blocking=True)

        return Inputs(moved(batch.inputs), on_host(batch.targets), moved(batch.documents), moved(batch.reference))

    def _sums(self, batch: Batch, scorer: torch.nn.Module | None = None) -> Sums:
        with self._runtime.autocast():
            return (scorer or self._scorer)(self._inputs(batch))

    def _added(self, parts: list[Sums], dtype: torch.dtype = torch.float32) -> Sums:
        """Over the micro-batches of all processes."""
        if not parts:
            return {name: torch.zeros((), device=self._runtime.device) for name in ("total", "loss")}
        sums = torch.stack([torch.stack([value.detach().float() for value in part.values()]) for part in parts])
        sums = (sums.cpu() if dtype == torch.float64 else sums).to(dtype).sum(0)
        self._runtime.team.sum([sums])
        return dict(zip(parts[0], sums, strict=True))

    def _after_update(self) -> dict[str, Tensor]:
        self._model.update_pass = self._model.draw_rates_V = None
        self._runtime.team.sum(self._model.tallies())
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
            sums = self._added([self._sums(micro) for _, micro in self._own_micro_batches(counted())], torch.float64)
        return {name: float(value) / sum(counts) for name, value in sums.items() if name != "total"}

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
