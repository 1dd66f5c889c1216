"""MeZO (Malladi et al.): a step along one random direction z, whose slope comes from two forward passes.

Nothing as large as the weights is kept. z is drawn again from its seed each time, a block of rows at a time.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.data.seeding import stream_seed
from pipeline.devices.distributed import Distributed
from pipeline.devices.runtime import Runtime
from pipeline.models.abilities import Ternary
from pipeline.models.base import Role
from pipeline.training.backends.torch_base import TorchBase
from pipeline.training.objectives import ModelWithLoss

BLOCK_WEIGHTS = 2**18
SIGNS_OF_BYTES = (torch.arange(256)[:, None] >> torch.arange(8) & 1) * 2.0 - 1


class MezoBackend(TorchBase):
    relative_work = 2 / 3
    _perturbed: ModelWithLoss | None = None
    """Runs the two perturbed passes, if they are to be computed differently from validation."""

    @staticmethod
    def start(device: str, precision: str, threads: int, distributed: Distributed) -> Runtime:
        return Runtime.start(device, "fp32", threads, distributed)  # The slope is a small difference of two losses.

    def _prepare(self) -> None:
        self._weights = self._model.to(self._runtime.device).trained_parameters()
        self._roles = self._model.roles()
        self._constants = self._param_groups[Role.HIDDEN].mezo
        self._signs = SIGNS_OF_BYTES.to(self._runtime.device)
        kept = self._weights if self._constants.momentum else {}
        self._velocity = {name: torch.zeros_like(weight) for name, weight in kept.items()}

    def _draw(self, like: Tensor, generator: torch.Generator) -> Tensor:
        if self._constants.direction == "gaussian":
            return torch.empty_like(like).normal_(generator=generator)
        # A random byte gives eight signs, which is several times as fast as drawing each.
        random_bytes = torch.randint(256, (math.ceil(like.numel() / 8),), generator=generator, device=like.device)
        return self._signs.index_select(0, random_bytes).view(-1)[: like.numel()].view_as(like).to(like.dtype)

    def _direction(self, step: int, masks: Mapping[str, Tensor]) -> Iterator[tuple[str, slice, Tensor]]:
        for index, (name, weight) in enumerate(self._weights.items()):
            generator = torch.Generator(weight.device).manual_seed(stream_seed(self._seed, "direction", step, index))
            count = max(1, BLOCK_WEIGHTS * len(weight) // weight.numel())
            for rows in (slice(first, first + count) for first in range(0, len(weight), count)):
                z = self._draw(weight[rows], generator)
                yield name, rows, z.mul_(masks[name][rows]) if name in masks else z

    def _move(self, step: int, masks: Mapping[str, Tensor], distance: float) -> None:
        for name, rows, z in self._direction(step, masks):
            self._weights[name][rows].add_(z, alpha=distance)

    def _means(self, step: int, batch: Batch, *, tally: bool) -> dict[str, float]:
        micro_batches, count = self._split_batch(batch)
        micro_sums = [
            self._forward(micro, replace(self._train_options(step, at), tally=tally), self._perturbed)
            for at, micro in micro_batches.items()
        ]
        sums = self._all_reduce_sums(micro_sums, torch.float64)
        return {name: float(value) / max(1, count) for name, value in sums.items()}

    def _descend(self, step: int, masks: Mapping[str, Tensor], offset: float, slope: float, lr_scale: float) -> None:
        """Also takes back the perturbation of size `offset`."""
        for name, rows, z in self._direction(step, masks):
            config = self._param_groups[self._roles[name]]
            lr = config.lr * lr_scale
            weight = self._weights[name][rows].add_(z, alpha=-offset)
            if self._velocity:
                weight.add_(self._velocity[name][rows].mul_(self._constants.momentum).add_(z, alpha=slope), alpha=-lr)
            else:
                weight.add_(z, alpha=-lr * slope)
            weight.mul_(1 - lr * config.weight_decay)

    @torch.no_grad()
    def update(self, step: int, batch: Batch, lr_scale: float) -> dict[str, float]:
        model = self._model.eval()
        masks = model.nonzero_codes() if self._constants.nonzero_mask and isinstance(model, Ternary) else {}
        eps = self._constants.eps
        offset = 0.0
        passes = []
        try:
            for wanted in (eps, -eps):
                self._move(step, masks, wanted - offset)
                offset = wanted
                passes.append(self._means(step, batch, tally=wanted > 0))
        except BaseException:
            self._move(step, masks, -offset)
            raise
        slope = (passes[0]["total"] - passes[1]["total"]) / (2 * eps)
        if math.isfinite(slope):
            self._descend(step, masks, offset, slope, lr_scale)
        else:
            self._move(step, masks, -offset)
        sound = [means for means in passes if math.isfinite(means["total"])] or passes
        metrics = {name: sum(means[name] for means in sound) / len(sound) for name in passes[0] if name != "total"}
        own = {name: float(value) for name, value in self._after_update().items() if value.isfinite()}
        return metrics | own | {"grad_norm": abs(slope) if math.isfinite(slope) else 0.0}

    def _optimizer_state(self) -> dict[str, Tensor]:
        return {f"{name}/velocity": velocity for name, velocity in self._velocity.items()}
