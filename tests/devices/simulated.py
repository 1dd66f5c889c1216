"""Stand-ins for hardware that the tests' machine lacks."""

import weakref
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.devices.runtime import Runtime


@dataclass(frozen=True)
class Accelerator(Runtime):
    """It has an accelerator's settings, memory and speed, and computes on the CPU."""

    memory: float = 80e9
    flops: float = 800e12

    @property
    def on_cpu(self):
        return False

    def free_memory(self):
        return int(self.memory)

    def matmul_flops(self, seconds=0.1):
        return self.flops


def accelerator(precision="fp32", **properties):
    return Accelerator(torch.device("cpu"), precision, 1, **properties)


def on_an_accelerator(monkeypatch, **properties):
    """Training in this process then takes an accelerator's settings."""

    def start(device, precision, threads, distributed):
        return accelerator("fp32" if precision == "auto" else precision, **properties)

    monkeypatch.setattr("pipeline.training.backends.base.Backend.start", staticmethod(start))


def cuda_cards(patch, count=1, capability=(9, 0), *, driver=True, kernels=True, busy=()):
    """Makes torch answer as a CUDA 13 build does beside such cards. `patch` sets an attribute."""
    state = SimpleNamespace(current=0)
    real_ones = torch.ones

    def init():
        if not driver:
            raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).\nPlease update.")

    def ones(*shape, device=None, **options):
        if not str(device).startswith("cuda"):
            return real_ones(*shape, device=device, **options)
        if int(device.partition(":")[2] or state.current) in busy:
            raise RuntimeError("CUDA error: out of memory")
        if not kernels:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return real_ones(*shape, **options)

    def capability_of(device=None):
        index = state.current if device is None or device.index is None else device.index
        return capability[index] if isinstance(capability, list) else capability

    answers = {
        "device_count": lambda: count,
        "is_available": lambda: driver,
        "init": init,
        "set_device": lambda index: setattr(state, "current", index),
        "get_device_capability": capability_of,
        "get_device_name": lambda device=None: "Tesla V100",
        "is_bf16_supported": lambda including_emulation: capability_of()[0] >= 8,
    }
    for name, answer in answers.items():
        patch(torch.cuda, name, answer)
    patch(torch.version, "cuda", "13.0")
    patch(torch, "ones", ones)
    return state


class PeakMemory(TorchDispatchMode):
    """Follows the bytes of all live tensors, as a device's allocator would. It starts with those of `model`."""

    def __init__(self, model):
        super().__init__()
        self._seen = weakref.WeakSet()
        self._live = 0
        self.peak = 0
        self._note([*model.parameters(), *model.buffers()])

    def _release(self, size):
        self._live -= size

    def _note(self, values):
        for storage in (one.untyped_storage() for one in values if torch.is_tensor(one) and not one.is_sparse):
            if storage not in self._seen:
                self._seen.add(storage)
                self._live += storage.nbytes()
                weakref.finalize(storage, self._release, storage.nbytes())
        self.peak = max(self.peak, self._live)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        self._note(tree_leaves((arguments, result)))
        return result
