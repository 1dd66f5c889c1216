"""The device, the precision, the threads and the allocator of a process that runs a model."""

import ctypes
import importlib.util
import logging
import os
import platform
import shutil
import sys
import sysconfig
import time
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.utils.deterministic

from pipeline.devices.distributed import ONE_PROCESS, Distributed
from pipeline.errors import UserError
from pipeline.machine import available_cpus, peak_memory

log = logging.getLogger(__name__)


def keep_freed_memory() -> None:
    """Stop glibc from handing big buffers back to the kernel, which faults them in again at every step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, top_pad, mmap_max = -1, -2, -4
        for option, value in ((mmap_max, 0), (trim_threshold, 2**31 - 1), (top_pad, 2**28)):
            ctypes.CDLL(None).mallopt(option, value)


def pick_device(name: str) -> torch.device:
    counts = {"cuda": torch.cuda.device_count, "xpu": torch.xpu.device_count, "mps": torch.mps.device_count}
    if name == "auto":
        return torch.device(next((kind for kind, count in counts.items() if count()), "cpu"))
    kind, _, index = name.partition(":")
    if kind == "jax":  # PyTorch then only holds the weights, and evaluates.
        return torch.device("cpu")
    if kind != "cpu" and (kind not in counts or int(index or 0) >= counts[kind]()):
        raise UserError(
            f"device: torch {torch.__version__} finds no '{name}' on this machine. Use device: auto or cpu."
        )
    return torch.device(name)


def _own_device(kind: str, distributed: Distributed) -> torch.device:
    if (present := torch.get_device_module(kind).device_count()) < distributed.local_world_size:
        raise UserError(
            f"processes: {distributed.local_world_size} processes need a {kind} device each, and here are {present}"
        )
    torch.accelerator.set_device_index(distributed.local_rank)
    return torch.device(kind, distributed.local_rank)


def has_bf16(device: torch.device) -> bool:
    """In hardware. Emulated bf16 is several times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "xpu":
        return torch.xpu.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return False


def missing_compiler(device: torch.device) -> str | None:
    """What `torch.compile` lacks here, if anything."""
    if device.type == "mps":
        return "support for mps"
    if not shutil.which(os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")):
        return "a C++ compiler"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's header files"
    if device.type != "cpu" and not importlib.util.find_spec("triton"):
        return "Triton"
    return None


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    precision: str
    threads: int
    distributed: Distributed = ONE_PROCESS

    @classmethod
    def start(
        cls,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
        distributed: Distributed = ONE_PROCESS,
    ) -> "Runtime":
        """Choose the device and the precision, and set up this process for them."""
        chosen = pick_device(device)
        if distributed.world_size > 1 and chosen.type != "cpu":
            chosen = _own_device(chosen.type, distributed)
        if precision == "auto":
            precision = "bf16" if has_bf16(chosen) else "fp32"
        elif precision == "bf16" and not has_bf16(chosen):
            log.warning("Warning: this %s has no bf16 instructions, so precision: bf16 will be slow", chosen.type)
        threads = max(1, min(threads or available_cpus(), available_cpus()) // distributed.local_world_size)
        torch.set_num_threads(threads)
        if chosen.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = True
        if chosen.type == "cpu":
            keep_freed_memory()
            # In bf16, oneDNN and its wrapper keep a kernel for each shape, which can triple a run's memory.
            for name in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
                os.environ.setdefault(name, "16")
            # Compiled embedding gradients otherwise differ from run to run.
            torch.set_deterministic_debug_mode("error")
            torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
        return cls(chosen, precision, threads, distributed)

    @property
    def name(self) -> str:
        return str(self.device)

    @property
    def on_cpu(self) -> bool:
        return self.device.type == "cpu"

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.precision == "bf16" else torch.float32

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16")

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def matrix_rate(self, seconds: float = 0.1) -> float:
        """FLOP per second of large matrix products, at best."""
        size = 768 if self.device.type == "cpu" else 4096
        matrix = torch.ones(size, size, dtype=self.dtype, device=self.device)
        times: list[float] = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < 3:
            torch.nn.functional.linear(matrix, matrix)
            self.synchronize()
            times.append(time.perf_counter() - start)
        return 2 * size**3 / min(times)

    def training_rate(self) -> float:
        """FLOP per second of a training step over all processes, roughly. They all call this together."""
        share = 0.7 if self.on_cpu else 0.25
        return self.distributed.broadcast(self.matrix_rate()) * self.distributed.world_size * share

    def peak_memory(self) -> int:
        """Bytes: of the accelerator where it tells, else of this process."""
        if self.device.type in ("cuda", "xpu"):
            return int(torch.get_device_module(self.device).max_memory_allocated(self.device))
        return peak_memory()
