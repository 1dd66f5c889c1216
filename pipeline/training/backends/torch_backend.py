"""The PyTorch back end: autograd, in one process or in several."""

import os
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from pipeline.data.batch import Batch
from pipeline.data.seeding import stream_seed
from pipeline.devices.finding import ACCELERATORS
from pipeline.machine import cache_folder
from pipeline.models.abilities import SupportsTallies
from pipeline.training.backends import parallel
from pipeline.training.backends.loss_scale import LossScale
from pipeline.training.backends.torch_base import TorchBase
from pipeline.training.objectives import Sums
from pipeline.training.optim.optimizers import build_optimizers, clip_gradients

# Each shape of a batch, times the kinds of block. Beyond its limit PyTorch runs a function uncompiled.
MOST_GRAPHS = 64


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
            torch.compiler.config.recompile_limit = MOST_GRAPHS
            for block in model.blocks:
                block.compile(dynamic=False)
        if self._sharded:
            # A reference was scored from float32 weights.
            parallel.shard(
                self._model_with_loss, runtime, bf16=runtime.precision == "bf16" and not self._objective.has_reference
            )
        else:
            model.to(runtime.device)
        self._replica = (
            parallel.replicate(self._model_with_loss)
            if runtime.distributed.world_size > 1 and not self._sharded
            else None
        )
        self._parameters = list(model.trained_parameters().values())
        self._optimizers = build_optimizers(model, self._rules, runtime)
        self._loss_scale = LossScale() if runtime.precision == "fp16" else None

    def _reseed(self, seed: int) -> None:
        """`torch.manual_seed` would visit every kind of device, at every micro-batch."""
        torch.default_generator.manual_seed(seed)
        if self._runtime.device.type in ACCELERATORS:
            torch.get_device_module(self._runtime.device).manual_seed(seed)

    def _exchanging(self, *, is_last: bool, is_only: bool) -> AbstractContextManager[None]:
        """The processes add up their gradients once a step."""
        if self._sharded:
            parallel.hold_back(self._model_with_loss, is_last=is_last, is_only=is_only)
        return self._replica.no_sync() if self._replica and not is_last else nullcontext()

    def _accumulate(self, step: int, micros: dict[int, Batch], weight: float) -> list[Sums]:
        """Adds up the gradients of this process's micro-batches, and returns their figures."""
        parts = []
        for number, micro in micros.items():
            self._reseed(stream_seed(self._seed, "dropout", step, number))
            options = replace(
                self._training(step, number),
                draw_rates_V=self._draw_rates(step),
                recompute=recomputed if self._grad_checkpoint else None,
            )
            with self._exchanging(is_last=number == max(micros), is_only=len(micros) == 1):
                sums = self._sums(micro, options, self._replica)
                (sums["total"] * weight).backward()
            parts.append({name: value.detach() for name, value in sums.items()})
        return parts

    def _gradients(self, step: int, micros: dict[int, Batch], count: int) -> tuple[list[Sums], Tensor]:
        """Leaves them clipped. Returns the figures, and the norm before clipping."""
        distributed = self._runtime.distributed
        loss_scale = self._loss_scale.value if self._loss_scale else 1.0
        parts = self._accumulate(step, micros, loss_scale * distributed.world_size / count)
        with torch.no_grad():
            if self._replica:
                for table in parallel.tables(self._model_with_loss).values():
                    parallel.average_rows(table, distributed)
            return parts, clip_gradients(self._parameters, self._grad_clip, loss_scale)

    def update(self, step: int, batch: Batch, scale: float) -> dict[str, Tensor]:
        self._start_training()
        micros, count = self._micro_batches(batch)
        count = max(1, count)
        parts, norm = self._gradients(step, micros, count)
        while self._loss_scale and self._loss_scale.asks_again(float(norm)):
            self._model.zero_grad()
            if isinstance(self._model, SupportsTallies):
                for tally in self._model.tallies():
                    tally.zero_()
            parts, norm = self._gradients(step, micros, count)
        with torch.no_grad():
            if self._sharded:
                parallel.hold_back(self._model_with_loss, is_last=True, is_only=True)
            figures = {name: value / count for name, value in self._added(parts).items() if name != "total"}
            for optimizer in self._optimizers:
                optimizer.step(scale)
            self._model.zero_grad()
            return figures | {"grad_norm": norm} | self._after_update()

    def _optimizer_state(self) -> dict[str, Tensor]:
        state = {name: tensor for optimizer in self._optimizers for name, tensor in optimizer.state.items()}
        return state | (self._loss_scale.state if self._loss_scale else {})
