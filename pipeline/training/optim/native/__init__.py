"""Muon, AdamW, Sinkhorn and clipping in C++. Their state is that of the PyTorch forms, so a checkpoint serves both."""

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
from pipeline.training.optim.sinkhorn import Sinkhorn

SOURCE = Path(__file__).with_name("updates.cpp")
CHUNK_SIZE = 2**15
"""How many values one task of a thread updates."""


class Slot(ctypes.Structure):
    """Pointers to a parameter, or to a chunk of one, and to its gradient and moments. It mirrors updates.cpp."""

    _fields_ = [
        *((name, c_void_p) for name in ("weights", "gradient", "mean", "squares")),
        ("rows", c_int32),
        ("columns", c_int32),
    ]


class Rates(ctypes.Structure):
    """An optimiser's hyperparameters for one step. It mirrors updates.cpp."""

    _fields_ = [(name, c_float) for name in ("lr", "weight_decay", "beta1", "beta2", "eps", "count")]


class _Table(ctypes.Structure):
    """It mirrors sinkhorn.h."""

    _fields_ = [
        *((name, c_void_p) for name in ("weights", "momentum", "decays", "norms", "read_rows", "gradient")),
        *((name, c_int32) for name in ("rows", "columns", "read_count", "passes")),
        *((name, c_float) for name in ("beta", "threshold", "eps", "rate")),
    ]


def _slots(groups: Iterable[Sequence[Any]], *, chunked: bool) -> ctypes.Array[Slot]:
    """Builds the C array of slots. Each group has one parameter's tensors, in the order of the fields of `Slot`.

    With `chunked`, every `CHUNK_SIZE` values get their own slot, so that threads can share an elementwise update.
    """
    slots = []
    for tensors in groups:
        parts = zip(*(one.view(1, -1).split(CHUNK_SIZE, 1) for one in tensors), strict=True) if chunked else [tensors]
        for part in parts:
            slots.append(Slot(*(one.data_ptr() for one in part), rows=part[0].shape[0], columns=part[0].shape[1]))
    return (Slot * len(slots))(*slots)


@dataclass(frozen=True)
class OptimizerKernels:
    """Calls the functions of updates.cpp. They take pointers, so the gradients must stay at the same addresses."""

    library: Library
    threads: int

    def call(self, name: str, slots: ctypes.Array[Slot], *arguments: Any) -> None:
        self.library.call(name, self.threads, slots, len(slots), *arguments)

    def optimizer(
        self, weights: Mapping[str, Tensor], config: ParamGroupConfig, runtime: Runtime, heads: Mapping[str, int]
    ) -> Optimizer:
        """PyTorch does SGD, `muon_rms`, Muon on large matrices or several ranks, and AdamW on a sparse table."""
        if config.kind == "sinkhorn":
            return NativeSinkhorn(self, weights, config)
        if config.kind == "adamw" and all(weight.grad is not None for weight in weights.values()):
            return NativeAdamW(self, weights, config)
        is_small = all(min(weight.shape) <= LARGEST_FOR_QUINTICS for weight in weights.values())
        if config.kind == "muon" and is_small and runtime.distributed.world_size == 1:
            return NativeMuon(self, weights, config, runtime.dtype)
        return build_optimizer(weights, config, runtime, heads)


class NativeMuon(Muon):
    def __init__(
        self, kernels: OptimizerKernels, weights: Mapping[str, Tensor], config: ParamGroupConfig, dtype: torch.dtype
    ) -> None:
        super().__init__(weights, config, dtype)
        self._kernels = kernels
        groups = [
            (weight, weight.grad, momentum)
            for key, stack in self._stacks.items()
            for weight, momentum in zip(stack, self._momenta[key], strict=True)
        ]
        # With the largest first, the threads end together.
        self._slots = _slots(sorted(groups, key=lambda group: -group[0].numel()), chunked=False)
        self._quintics = (c_float * (3 * len(QUINTICS)))(*(term for terms in QUINTICS for term in terms))

    def step(self, lr_scale: float) -> None:
        rates = ctypes.byref(Rates(self._config.lr * lr_scale, self._config.weight_decay, self._config.betas[0]))
        self._kernels.call("muon_step", self._slots, rates, self._quintics, len(QUINTICS), self._dtype != torch.float32)


class NativeAdamW(AdamW):
    def __init__(self, kernels: OptimizerKernels, weights: Mapping[str, Tensor], config: ParamGroupConfig) -> None:
        super().__init__(weights, config)
        self._kernels = kernels
        state = self.state
        groups = ((one, one.grad, state[f"{name}/mean"], state[f"{name}/square"]) for name, one in weights.items())
        self._slots = _slots(groups, chunked=True)

    def step(self, lr_scale: float) -> None:
        config = self._config
        self._count += 1
        rates = Rates(config.lr * lr_scale, config.weight_decay, *config.betas, config.eps, float(self._count))
        self._kernels.call("adamw_step", self._slots, ctypes.byref(rates))


class NativeSinkhorn(Sinkhorn):
    def __init__(self, kernels: OptimizerKernels, weights: Mapping[str, Tensor], config: ParamGroupConfig) -> None:
        super().__init__(weights, config)
        self._kernels = kernels

    def _update(self, name: str, weight: Tensor, gradient: Tensor, lr: float) -> None:
        constants = self._config.constants
        rows, values = self.rows_of(gradient)
        tensors = (weight, *(self.state[f"{name}/{part}"] for part in ("momentum", "decay", "norm")), rows, values)
        table = _Table(
            *(tensor.data_ptr() for tensor in tensors),
            *weight.shape,
            read_count=len(rows),
            passes=constants.sinkhorn_passes,
            beta=self._config.betas[0],
            threshold=constants.sinkhorn_threshold,
            eps=constants.sinkhorn_eps,
            rate=self.rate(weight, lr),
        )
        self._kernels.library.call("sinkhorn_step", self._kernels.threads, ctypes.byref(table))


class GradientClipper:
    def __init__(self, kernels: OptimizerKernels, gradients: Tensor, max_norm: float) -> None:
        self._kernels = kernels
        self._gradients = gradients  # The slots point into it.
        self._slots = _slots([(gradients, gradients)], chunked=True)
        self._max_norm = c_float(max_norm)

    def __call__(self, *sparse_values: Tensor) -> float:
        """Clips the gradients together with these, and returns their norm before clipping."""
        norm = c_float()
        slots = self._slots
        if more := _slots([(values, values) for values in sparse_values if len(values)], chunked=True):
            slots = (Slot * (len(slots) + len(more)))(*slots, *more)
        self._kernels.call("clip_gradients", slots, self._max_norm, ctypes.byref(norm))
        return norm.value
