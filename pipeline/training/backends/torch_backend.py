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


def run_checkpointed(block: torch.nn.Module, *arguments: Any) -> Any:
    """Runs a block with gradient checkpointing."""
    return checkpoint(block, *arguments, use_reentrant=False) if torch.is_grad_enabled() else block(*arguments)


class TorchBackend(TorchBase):
    compiles = True
    flattens = True
    samples_softmax = True

    def _prepare(self) -> None:
        model = self._model
        runtime = self._runtime
        if self._compiled:
            compile_cache()
            torch.compiler.config.recompile_limit = MOST_GRAPHS
            for block in model.blocks:
                block.compile(dynamic=False)
        if self._sharded:
            # In DPO and RL the policy must match its reference, which was scored with float32 weights.
            bf16 = runtime.precision == "bf16" and not self._objective.has_reference
            parallel.shard(self._model_with_loss, runtime, bf16=bf16)
        else:
            model.to(runtime.device)
        uses_ddp = runtime.distributed.world_size > 1 and not self._sharded
        self._ddp = parallel.replicate(self._model_with_loss) if uses_ddp else None
        self._parameters = list(model.trained_parameters().values())
        self._optimizers = build_optimizers(model, self._param_groups, runtime)
        self._loss_scale = LossScale() if runtime.precision == "fp16" else None

    def update(self, step: int, batch: Batch, lr_scale: float) -> dict[str, Tensor]:
        self._set_train_mode()
        micro_batches, count = self._split_batch(batch)
        count = max(1, count)
        micro_sums, grad_norm = self._compute_gradients(step, micro_batches, count)
        # In fp16, a step whose gradients overflowed is repeated with a lower loss scale.
        while self._loss_scale and self._loss_scale.update_and_retry(float(grad_norm)):
            self._model.zero_grad()
            if isinstance(self._model, SupportsTallies):
                for tally in self._model.tallies():
                    tally.zero_()
            micro_sums, grad_norm = self._compute_gradients(step, micro_batches, count)
        with torch.no_grad():
            if self._sharded:  # Back to FSDP's defaults, for any forward pass between steps.
                parallel.set_fsdp_accumulation(self._model_with_loss, is_last=True, is_only=True)
            sums = self._all_reduce_sums(micro_sums)
            metrics = {name: value / count for name, value in sums.items() if name != "total"}
            for optimizer in self._optimizers:
                optimizer.step(lr_scale)
            self._model.zero_grad()
            return metrics | {"grad_norm": grad_norm} | self._after_update()

    def _compute_gradients(self, step: int, micro_batches: dict[int, Batch], count: int) -> tuple[list[Sums], Tensor]:
        """Computes and clips the gradients. Returns each micro-batch's sums, and the norm before clipping."""
        distributed = self._runtime.distributed
        loss_scale = self._loss_scale.value if self._loss_scale else 1.0
        # The loss is a mean over the global batch. DDP and FSDP divide by the world size, which this undoes.
        micro_sums = self._accumulate_gradients(step, micro_batches, loss_scale * distributed.world_size / count)
        with torch.no_grad():
            if self._ddp:  # DDP skips the sparse gradients of n-gram tables.
                for table in parallel.tables(self._model_with_loss).values():
                    parallel.average_rows(table, distributed)
            return micro_sums, clip_gradients(self._parameters, self._grad_clip, loss_scale)

    def _accumulate_gradients(self, step: int, micro_batches: dict[int, Batch], weight: float) -> list[Sums]:
        """Runs forward and backward on each micro-batch, with its loss times `weight`. Returns the sums of each."""
        micro_sums = []
        for index, micro in micro_batches.items():
            self._reseed(stream_seed(self._seed, "dropout", step, index))
            options = replace(
                self._train_options(step, index),
                draw_rates_V=self._draw_rates(step),
                recompute=run_checkpointed if self._grad_checkpoint else None,
            )
            with self._gradient_sync(is_last=index == max(micro_batches), is_only=len(micro_batches) == 1):
                sums = self._forward(micro, options, self._ddp)
                (sums["total"] * weight).backward()
            micro_sums.append({name: value.detach() for name, value in sums.items()})
        return micro_sums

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
