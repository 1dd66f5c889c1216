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

# One graph is compiled per batch shape and kind of block. Beyond this limit PyTorch runs a block uncompiled.
MOST_GRAPHS = 64


def compile_cache() -> Path:
    """PyTorch's own default is a temporary folder, which a restart of the machine empties."""
    return Path(os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled")))


def recomputed(block: torch.nn.Module, *arguments: Any) -> Any:
    """Runs a block with gradient checkpointing."""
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
            # The policy must match its reference, which was scored with float32 weights.
            parallel.shard(
                self._model_with_loss, runtime, bf16=runtime.precision == "bf16" and not self._objective.has_reference
            )
        else:
            model.to(runtime.device)
        self._ddp = (
            parallel.replicate(self._model_with_loss)
            if runtime.distributed.world_size > 1 and not self._sharded
            else None
        )
        self._parameters = list(model.trained_parameters().values())
        self._optimizers = build_optimizers(model, self._param_groups, runtime)
        self._loss_scale = LossScale() if runtime.precision == "fp16" else None

    def update(self, step: int, batch: Batch, lr_scale: float) -> dict[str, Tensor]:
        self._set_train_mode()
        micros, count = self._micro_batches(batch)
        count = max(1, count)
        parts, norm = self._gradients(step, micros, count)
        # In fp16, a step whose gradients overflowed is repeated with a lower loss scale.
        while self._loss_scale and self._loss_scale.update_and_retry(float(norm)):
            self._model.zero_grad()
            if isinstance(self._model, SupportsTallies):
                for tally in self._model.tallies():
                    tally.zero_()
            parts, norm = self._gradients(step, micros, count)
        with torch.no_grad():
            if self._sharded:
                parallel.set_fsdp_accumulation(self._model_with_loss, is_last=True, is_only=True)
            metrics = {name: value / count for name, value in self._reduced(parts).items() if name != "total"}
            for optimizer in self._optimizers:
                optimizer.step(lr_scale)
            self._model.zero_grad()
            return metrics | {"grad_norm": norm} | self._after_update()

    def _gradients(self, step: int, micros: dict[int, Batch], count: int) -> tuple[list[Sums], Tensor]:
        """Computes and clips the gradients. Returns each micro-batch's sums, and the norm before clipping."""
        distributed = self._runtime.distributed
        loss_scale = self._loss_scale.value if self._loss_scale else 1.0
        # The loss is a mean over the global batch. DDP and FSDP divide by the world size, which this undoes.
        parts = self._accumulate(step, micros, loss_scale * distributed.world_size / count)
        with torch.no_grad():
            if self._ddp:
                for table in parallel.tables(self._model_with_loss).values():
                    parallel.average_rows(table, distributed)
            return parts, clip_gradients(self._parameters, self._grad_clip, loss_scale)

    def _accumulate(self, step: int, micros: dict[int, Batch], weight: float) -> list[Sums]:
        """Runs both passes on each micro-batch, with its loss times `weight`, and returns their sums."""
        parts = []
        for number, micro in micros.items():
            self._reseed(stream_seed(self._seed, "dropout", step, number))
            options = replace(
                self._train_options(step, number),
                draw_rates_V=self._draw_rates(step),
                recompute=recomputed if self._grad_checkpoint else None,
            )
            with self._gradient_sync(is_last=number == max(micros), is_only=len(micros) == 1):
                sums = self._forward(micro, options, self._ddp)
                (sums["total"] * weight).backward()
            parts.append({name: value.detach() for name, value in sums.items()})
        return parts

    def _gradient_sync(self, *, is_last: bool, is_only: bool) -> AbstractContextManager[None]:
        """Lets the processes average their gradients only after the last micro-batch of a step."""
        if self._sharded:
            parallel.set_fsdp_accumulation(self._model_with_loss, is_last=is_last, is_only=is_only)
        return self._ddp.no_sync() if self._ddp and not is_last else nullcontext()

    def _reseed(self, seed: int) -> None:
        """Faster than `torch.manual_seed`, which seeds every kind of device."""
        torch.default_generator.manual_seed(seed)
        if self._runtime.device.type in ACCELERATORS:
            torch.get_device_module(self._runtime.device).manual_seed(seed)

    def _optimizer_state(self) -> dict[str, Tensor]:
        state = {name: tensor for optimizer in self._optimizers for name, tensor in optimizer.state.items()}
        return state | (self._loss_scale.state if self._loss_scale else {})
