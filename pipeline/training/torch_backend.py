"""The PyTorch back end: autograd, in one process or in several."""

import os
from contextlib import nullcontext
from pathlib import Path

import torch
from torch import Tensor

from pipeline.data.batches import Batch
from pipeline.data.seeding import stream_seed
from pipeline.models.base import UpdatePass
from pipeline.training import parallel
from pipeline.training.optimizers import build_optimizers, clip_gradients
from pipeline.training.torch_base import TorchBase


def compile_cache() -> Path:
    """PyTorch's own default is a temporary folder, which a restart of the machine empties."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(home / "snakelm" / "compiled")))


class TorchBackend(TorchBase):
    compiles = samples_softmax = True

    def _prepare(self) -> None:
        model, runtime = self._model, self._runtime
        if self._compiled:
            compile_cache()
            for block in model.blocks:
                block.compile(dynamic=False)
        if self._sharded:
            parallel.shard(self._scorer, runtime)
        else:
            model.to(runtime.device)
        self._replica = parallel.replicate(self._scorer) if runtime.team.size > 1 and not self._sharded else None
        self._parameters = list(model.trained_parameters().values())
        self._optimizers = build_optimizers(model, self._rules, runtime.dtype)

    def _reseed(self, seed: int) -> None:
        if self._runtime.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        elif self._runtime.device.type != "meta":
            torch.get_device_module(self._runtime.device).manual_seed(seed)

    def update(self, step: int, batch: Batch, scale: float) -> dict[str, Tensor]:
        model, team, parts = self._model.train(), self._runtime.team, []
        model.draw_rates_V = self._draw_rates if step < self._sampled_steps else None
        count, micros = max(1, batch.count), list(self._own_micro_batches([batch]))  # Of the global batch.
        for number, micro in micros:
            self._reseed(stream_seed(self._seed, "dropout", step, number))
            model.update_pass = UpdatePass(stream_seed(self._seed, "pass", step, number))
            with self._replica.no_sync() if self._replica and number != micros[-1][0] else nullcontext():
                sums = self._sums(micro, self._replica)
                (sums["total"] * (team.size / count)).backward()
            parts.append({name: value.detach() for name, value in sums.items()})
        with torch.no_grad():
            for table in parallel.tables(self._scorer).values() if self._replica else ():
                parallel.average_rows(table, team)
            figures = {name: value / count for name, value in self._added(parts).items() if name != "total"}
            figures["grad_norm"] = clip_gradients(self._parameters, self._grad_clip)
            for optimizer in self._optimizers:
                optimizer.step(scale)
            model.zero_grad()
            return figures | self._after_update()

    def _optimizer_state(self) -> dict[str, Tensor]:
        return {name: tensor for optimizer in self._optimizers for name, tensor in optimizer.state.items()}
