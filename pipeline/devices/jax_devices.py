"""Finds the JAX platform that `device: jax:…` names. An absent one is an error, never a quiet run on the CPU."""

import time
from dataclasses import dataclass
from typing import Any

from pipeline.devices.runtime import Runtime
from pipeline.errors import UserError, needing_extra

with needing_extra("jax", "a jax device"):
    import jax
    import jax.numpy as jnp

REMEDIES = {
    "cpu": "Unset JAX_PLATFORMS, or add cpu to it.",
    "gpu": "Install JAX's build for it, such as: pip install 'jax[cuda13]'",
    "tpu": "On a TPU machine, run: pip install 'jax[tpu]'",
    "tt": "Install libtt, and name it: export PJRT_NAMES_AND_LIBRARY_PATHS=tt:/path/to/libtt.so",
}


@dataclass(frozen=True)
class JaxRuntime(Runtime):
    """A runtime on JAX `devices`. Its `device` is the CPU, where PyTorch keeps the model's modules."""

    platform: str = "cpu"
    devices: tuple[Any, ...] = ()

    @property
    def name(self) -> str:
        return f"jax:{self.platform}" + (f" × {len(self.devices)}" if len(self.devices) > 1 else "")

    @property
    def on_cpu(self) -> bool:
        return self.platform == "cpu"

    def matmul_flops(self, seconds: float = 0.1) -> float:
        if self.on_cpu:
            return super().matmul_flops(seconds)
        matrix = jnp.ones((4096, 4096), jnp.bfloat16, device=self.devices[0])
        (matrix @ matrix).block_until_ready()
        started = time.perf_counter()
        (matrix @ matrix).block_until_ready()
        return len(self.devices) * 2 * 4096**3 / (time.perf_counter() - started)

    def free_memory(self) -> int | None:
        """The free bytes of one device, since each holds the whole model."""
        stats = {} if self.on_cpu else self.devices[0].memory_stats() or {}
        return stats["bytes_limit"] - stats.get("bytes_in_use", 0) if "bytes_limit" in stats else None

    def peak_memory(self) -> int:
        return (self.devices[0].memory_stats() or {}).get("peak_bytes_in_use") or super().peak_memory()


def start_jax(device: str, precision: str, threads: int) -> JaxRuntime:
    platform = device.removeprefix("jax:")
    try:
        devices = tuple(jax.devices(platform))
    except (RuntimeError, AssertionError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise UserError(f"device: JAX finds no '{platform}' platform here ({reason}). {REMEDIES[platform]}") from None
    jax.config.update("jax_use_shardy_partitioner", platform != "tt")
    jax.config.update("jax_default_device", devices[0])
    host = Runtime.start("cpu", precision if platform == "cpu" else "fp32", threads)
    if platform != "cpu":
        precision = "bf16" if precision == "auto" else precision
    return JaxRuntime(
        host.device,
        host.precision if platform == "cpu" else precision,
        host.threads,
        platform=platform,
        devices=devices,
    )
