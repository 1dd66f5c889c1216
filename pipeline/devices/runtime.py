"""The device, the precision, the threads and the allocator of a process that runs a model."""

import importlib.util
import logging
import os
import shutil
import sys
import sysconfig
import time
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.utils.deterministic

from pipeline.devices.allocator import keep_freed_memory
from pipeline.devices.distributed import ONE_PROCESS, Distributed
from pipeline.devices.finding import ACCELERATORS, pick_device, usable_count
from pipeline.errors import UserError
from pipeline.machine import available_cpus, peak_memory

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def _select_device(name: str, distributed: Distributed) -> torch.device:
    """Picks this process's device and makes it the current one, which PyTorch seeds and reports on."""
    if distributed.world_size > 1 and name != "cpu":
        # This must come first. Otherwise every process would start a context on device 0, and hold memory there.
        kind = next(filter(usable_count, ACCELERATORS if name == "auto" else [name]), None)
        if kind and (present := usable_count(kind)) < distributed.local_world_size:
            raise UserError(
                f"processes: {distributed.local_world_size} need one {kind} device each, but this machine has {present}"
            )
        name = f"{kind}:{distributed.local_rank}" if kind else name
    kind, _, index = name.partition(":")
    if kind in ACCELERATORS and index.isdigit() and int(index) < usable_count(kind):
        torch.get_device_module(kind).set_device(int(index))
    return pick_device(name)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware has bf16. Emulation is several times slower than float32, and so is bf16 on a Mac's CPU."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "xpu":
        return torch.xpu.is_bf16_supported(including_emulation=False)
    if device.type == "cpu" and sys.platform != "darwin":
        features = torch.cpu.get_capabilities()
        return any(features.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return False


def _has_tensor_cores(device: torch.device) -> bool:
    return device.type == "xpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 7)


def best_precision(device: torch.device) -> str:
    return "bf16" if has_bf16(device) else "fp16" if _has_tensor_cores(device) else "fp32"


def free_memory(device: torch.device) -> int | None:
    """The bytes that this process can still allocate on an accelerator, its allocator's cache included."""
    if device.type == "mps":
        return int(torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory())
    if device.type not in ACCELERATORS:
        return None
    module = torch.get_device_module(device)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + cached)


def missing_compiler(device: torch.device, dtypes: Collection[torch.dtype] = ()) -> str | None:
    """What `torch.compile` lacks on this machine for tensors of these dtypes. None if it can compile."""
    if device.type != "cpu" and not _has_tensor_cores(device):
        return f"support for this {device.type} device"
    if device.type != "cpu" and torch.bfloat16 in dtypes and not has_bf16(device):
        return "bf16 instructions"  # Inductor would trace each block, and then skip it.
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
        chosen = _select_device(device, distributed)
        if precision == "auto":
            precision = best_precision(chosen)
        elif precision == "bf16" and not has_bf16(chosen):
            log.warning("Warning: this %s has no bf16 instructions, so precision: bf16 will be slow", chosen.type)
        threads = max(1, min(threads or available_cpus(), available_cpus()) // distributed.local_world_size)
        torch.set_num_threads(threads)
        if chosen.type == "cuda":
            torch.backends.cudnn.allow_tf32 = False  # No TF32 in convolutions, as in matrix products by default.
            # cuDNN's attention, which an H100 prefers, builds a plan for each new shape, so for every decoded token.
            torch.backends.cuda.enable_cudnn_sdp(False)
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
        return DTYPES[self.precision]

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.precision == "fp32" else torch.autocast(self.device.type, self.dtype)

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def matmul_flops(self, seconds: float = 0.1) -> float:
        """The measured peak FLOP/s of large matrix products on one device."""
        size = 768 if self.device.type == "cpu" else 4096
        matrix = torch.ones(size, size, dtype=self.dtype, device=self.device)
        times: list[float] = []
        end = time.perf_counter() + seconds
        while (start := time.perf_counter()) < end or len(times) < 3:
            torch.nn.functional.linear(matrix, matrix)
            self.synchronize()
            times.append(time.perf_counter() - start)
        return 2 * size**3 / min(times)

    def training_flops(self) -> float:
        """A rough estimate of a training step's FLOP/s over all processes. Every process must call this."""
        utilization = 0.7 if self.on_cpu else 0.25
        return self.distributed.broadcast(self.matmul_flops()) * self.distributed.world_size * utilization

    def free_memory(self) -> int | None:
        return free_memory(self.device)

    def peak_memory(self) -> int:
        """The peak bytes on the accelerator if it reports them, or else of this process."""
        if self.device.type in ("cuda", "xpu"):
            return int(torch.get_device_module(self.device).max_memory_allocated(self.device))
        return int(torch.mps.driver_allocated_memory()) if self.device.type == "mps" else peak_memory()
