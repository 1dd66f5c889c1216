"""The PyTorch back end: autograd, in one process or in several."""

import os
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pipeline.data.batches import Batch
from pipeline.data.seeding import stream_seed
from pipeline.machine import cache_folder
from pipeline.training.backends import parallel
from pipeline.training.backends.torch_base import TorchBase
from pipeline.training.objectives import Sums
from pipeline.training.optim.optimizers import build_optimizers, clip_gradients


def compile_cache() -> Path:
    """PyTorch's own default is a temporary folder, which a restart of the machine empties."""
    return Path(os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled")))


def recomputed(block: torch.nn.Module, *arguments: Any) -> Any:
    return checkpoint(block, *arguments, use_reentrant=False) if torch.is_grad_enabled() else block(*arguments)


class TorchBackend(TorchBase):
    compiles = samples_softmax = True

    def _prepare(self) -> None:
        model = self._model
        runtime = self._runtime
        if self._compiled:
            compile_cache()
            for block in model.blocks:
                block.compile(dynamic=False)
        if self._sharded:
            parallel.shard(self._scorer, runtime)
        else:
            model.to(runtime.device)
        self._replica = (
            parallel.replicate(self._scorer) if runtime.distributed.world_size > 1 and not self._sharded else None
        )
        self._parameters = list(model.trained_parameters().values())
        self._optimizers = build_optimizers(model, self._rules, runtime.dtype)

    def _reseed(self, seed: int) -> None:
        """`torch.manual_seed` would visit every kind of device, at every micro-batch."""
        torch.default_generator.manual_seed(seed)
        if torch.accelerator.is_available() and not self._runtime.on_cpu:
            torch.get_device_module().manual_seed(seed)

    def _accumulate(self, step: int, batch: Batch, count: int) -> list[Sums]:
        """Adds up the gradients of this process's micro-batches, and returns their figures."""
        micro_batches = list(self._own_micro_batches([batch]))
        parts = []
        for number, micro in micro_batches:
            self._reseed(stream_seed(self._seed, "dropout", step, number))
            options = replace(
                self._training(step, number),
                draw_rates_V=self._draw_rates(step),
                recompute=recomputed if self._grad_checkpoint else None,
            )
            is_last = number == micro_batches[-1][0]
            with self._replica.no_sync() if self._replica and not is_last else nullcontext():
                sums = self._sums(micro, options, self._replica)
                (sums["total"] * (self._runtime.distributed.world_size / count)).backward()
            parts.append({name: value.detach() for name, value in sums.items()})
        return parts

    def update(self, step: int, batch: Batch, scale: float) -> dict[str, Tensor]:
        self._start_training()
        count = max(1, batch.count)  # Of the global batch.
        parts = self._accumulate(step, batch, count)
        with torch.no_grad():
            if self._replica:
                for table in parallel.tables(self._scorer).values():
                    parallel.average_rows(table, self._runtime.distributed)
            figures = {name: value / count for name, value in self._added(parts).items() if name != "total"}
            figures["grad_norm"] = clip_gradients(self._parameters, self._grad_clip)
            for optimizer in self._optimizers:
                optimizer.step(scale)
            self._model.zero_grad()
            return figures | self._after_update()

    def _optimizer_state(self) -> dict[str, Tensor]:
        return {name: tensor for optimizer in self._optimizers for name, tensor in optimizer.state.items()}
