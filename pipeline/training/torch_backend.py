"""The PyTorch back end."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.data.batches import Batch
from pipeline.data.seeding import stream_seed
from pipeline.models.base import LanguageModel, Losses, Role
from pipeline.runtime import Runtime
from pipeline.training.backend import Objective, cross_entropy
from pipeline.training.optimizers import build_optimizers, clip_gradients
from pipeline.training.rules import Rule


def compile_cache() -> Path:
    """PyTorch's own default is a temporary folder, which a restart of the machine empties."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(home / "snakelm" / "compiled")))


class TorchBackend:
    def __init__(
        self,
        model: LanguageModel,
        rules: Mapping[Role, Rule],
        runtime: Runtime,
        *,
        micro_tokens: int,
        grad_clip: float,
        seed: int,
        compiled: bool = False,
        objective: Objective = cross_entropy,
    ) -> None:
        self._model, self._runtime, self._objective = model.to(runtime.device), runtime, objective
        self._micro_tokens, self._grad_clip, self._seed, self._compiled = micro_tokens, grad_clip, seed, compiled
        self._parameters = list(model.parameters())
        self._optimizers = build_optimizers(model, rules, runtime.dtype)
        self._draw_rates: Tensor | None = None
        self._sampled_steps = 0
        if compiled:
            compile_cache()
            for block in model.blocks:
                block.compile(dynamic=False)

    def sample_softmax(self, draw_rates_V: Tensor, steps: int) -> None:
        """For the first `steps` updates."""
        self._draw_rates, self._sampled_steps = draw_rates_V.to(self._runtime.device), steps

    def _losses(self, batch: Batch) -> Losses:
        device = self._runtime.device

        def on_host(array: NDArray[np.int64]) -> Tensor:
            # A copy from pinned memory doesn't wait, so the next batch is read while the GPU works.
            return torch.from_numpy(array).pin_memory() if device.type == "cuda" else torch.from_numpy(array)

        tokens = on_host(batch.inputs).to(device, non_blocking=True)
        documents = None if batch.documents is None else on_host(batch.documents).to(device, non_blocking=True)
        with self._runtime.autocast():
            return self._objective(self._model, tokens, documents, on_host(batch.targets))

    def _reseed(self, seed: int) -> None:
        if self._runtime.device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.get_device_module(self._runtime.device).manual_seed(seed)

    def update(self, step: int, batch: Batch, scale: float) -> dict[str, Tensor]:
        self._model.train()
        self._model.draw_rates_V = self._draw_rates if step < self._sampled_steps else None
        share = 1 / max(1, batch.target_count)  # Of the global batch, however it is split.
        figures = {"loss": torch.zeros((), device=self._runtime.device)}
        for index, micro in enumerate(batch.split(self._micro_tokens)):
            if micro.target_count:
                self._reseed(stream_seed(self._seed, "dropout", step, index))
                losses = self._losses(micro)
                (losses.total * share).backward()
                for name, value in {"loss": losses.nll_BT.sum(), **losses.extras}.items():
                    figures[name] = figures.get(name, 0) + value.detach() * share
        with torch.no_grad():
            figures["grad_norm"] = clip_gradients(self._parameters, self._grad_clip)
            for optimizer in self._optimizers:
                optimizer.step(scale)
            self._model.zero_grad()
            return figures | self._model.after_update()

    @torch.no_grad()
    def evaluate(self, batches: Iterable[Batch]) -> float:
        self._model.eval()
        self._model.draw_rates_V = None
        sums, count = [], 0
        # A second compilation, for evaluation, would cost more than it saves.
        with torch.compiler.set_stance("force_eager") if self._compiled else nullcontext():
            for micro in (
                micro for batch in batches for micro in batch.split(self._micro_tokens) if micro.target_count
            ):
                sums.append(self._losses(micro).nll_BT.sum())
                count += micro.target_count
        return float(torch.stack(sums).cpu().double().sum()) / count

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in self._model.state_dict().items()}

    def _state(self) -> dict[str, Tensor]:
        state = {f"model/{name}": tensor for name, tensor in self._model.state_dict().items()}
        for optimizer in self._optimizers:
            state |= {f"optimizer/{name}": tensor for name, tensor in optimizer.state.items()}
        return state

    def save(self) -> dict[str, Tensor]:
        return {name: tensor.cpu() for name, tensor in self._state().items()}

    @torch.no_grad()
    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self._state().items():
            tensor.copy_(state[name])
