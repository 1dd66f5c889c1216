"""Muon, AdamW and clipping in C++. Their state is that of the PyTorch forms, so a checkpoint serves both."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence
from ctypes import c_float, c_int32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from pipeline.devices.native.library import Library
from pipeline.devices.runtime import Runtime
from pipeline.training.optim.muon import LARGEST_FOR_QUINTICS, QUINTICS, Muon
from pipeline.training.optim.optimizers import AdamW, Optimizer, build_optimizer
from pipeline.training.optim.param_groups import ParamGroupConfig

SOURCE = Path(__file__).with_name("updates.cpp")
STRETCH = 2**15
"""How many values one task of a thread updates."""


class Slot(ctypes.Structure):
    _fields_ = [
        *((name, c_void_p) for name in ("weights", "gradient", "mean", "squares")),
        ("rows", c_int32),
        ("columns", c_int32),
    ]


class Rates(ctypes.Structure):
    _fields_ = [(name, c_float) for name in ("lr", "weight_decay", "beta1", "beta2", "eps", "count")]


def _slots(groups: Iterable[Sequence[Any]], *, cut: bool) -> ctypes.Array[Slot]:
    """Each group has a parameter's tensors, in the order of `Slot`."""
    slots = []
    for tensors in groups:
        parts = zip(*(one.view(1, -1).split(STRETCH, 1) for one in tensors), strict=True) if cut else [tensors]
        for part in parts:
            slots.append(Slot(*(one.data_ptr() for one in part), rows=part[0].shape[0], columns=part[0].shape[1]))
    return (Slot * len(slots))(*slots)


@dataclass(frozen=True)
class Updates:
    """Calls the compiled optimisers. They hold pointers, so the gradients must stay at the same addresses."""

    library: Library
    threads: int

    def call(self, name: str, slots: ctypes.Array[Slot], *arguments: Any) -> None:
        self.library.call(name, self.threads, slots, len(slots), *arguments)

    def optimizer(
        self, weights: Mapping[str, Tensor], config: ParamGroupConfig, runtime: Runtime, heads: Mapping[str, int]
    ) -> Optimizer:
        """Like `build_optimizer`, on which it falls back for other algorithms, and for Muon in several processes."""
        if config.kind == "adamw":
            return NativeAdamW(self, weights, config)
        is_small = all(min(weight.shape) <= LARGEST_FOR_QUINTICS for weight in weights.values())
        if config.kind == "muon" and is_small and runtime.distributed.world_size == 1:
            return NativeMuon(self, weights, config, runtime.dtype)
        return build_optimizer(weights, config, runtime, heads)


class NativeMuon(Muon):
    def __init__(
        self, updates: Updates, weights: Mapping[str, Tensor], config: ParamGroupConfig, dtype: torch.dtype
    ) -> None:
        super().__init__(weights, config, dtype)
        self._updates = updates
        groups = [
            (weight, weight.grad, momentum)
            for key, stack in self._stacks.items()
            for weight, momentum in zip(stack, self._momenta[key], strict=True)
        ]
        # With the largest first, the threads end together.
        self._slots = _slots(sorted(groups, key=lambda group: -group[0].numel()), cut=False)
        self._quintics = (c_float * (3 * len(QUINTICS)))(*(term for terms in QUINTICS for term in terms))

    def step(self, lr_scale: float) -> None:
        rates = ctypes.byref(Rates(self._config.lr * lr_scale, self._config.weight_decay, self._config.betas[0]))
        self._updates.call("muon_step", self._slots, rates, self._quintics, len(QUINTICS), self._dtype != torch.float32)


class NativeAdamW(AdamW):
    def __init__(self, updates: Updates, weights: Mapping[str, Tensor], config: ParamGroupConfig) -> None:
        super().__init__(weights, config)
        self._updates = updates
        state = self.state
        groups = ((one, one.grad, state[f"{name}/mean"], state[f"{name}/square"]) for name, one in weights.items())
        self._slots = _slots(groups, cut=True)

    def step(self, lr_scale: float) -> None:
        config = self._config
        self._count += 1
        rates = Rates(config.lr * lr_scale, config.weight_decay, *config.betas, config.eps, float(self._count))
        self._updates.call("adamw_step", self._slots, ctypes.byref(rates))


class Clipping:
    def __init__(self, updates: Updates, gradients: Tensor, cap: float) -> None:
        self._updates = updates
        self._slots = _slots([(gradients, gradients)], cut=True)
        self._cap = c_float(cap)

    def __call__(self) -> float:
        """Clips the gradients, and returns their norm before clipping."""
        norm = c_float()
        self._updates.call("clip_gradients", self._slots, self._cap, ctypes.byref(norm))
        return norm.value
