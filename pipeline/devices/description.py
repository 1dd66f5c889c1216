"""Describes this machine's software and devices, for a bug report."""

import importlib.metadata
import platform
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil
import torch

from pipeline.devices.finding import usable_count
from pipeline.devices.native.library import compiler_version
from pipeline.errors import UnavailableError
from pipeline.machine import available_cpus
from pipeline.version import VERSION

LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "numpy", "snakemake", "triton", "jax", "torchtitan")


def _versions() -> Iterator[str]:
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"


def describe_software() -> Iterator[str]:
    """Lines that name the system, the libraries and the C++ compiler."""
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.system()
    yield f"snakelm {VERSION}, Python {platform.python_version()}, {system} on {platform.machine()}"
    yield ", ".join(_versions())
    builds = {"CUDA": torch.version.cuda, "ROCm": torch.version.hip, "XPU": torch.version.xpu}
    yield "torch is built for " + next((f"{name} {build}" for name, build in builds.items() if build), "no GPU toolkit")
    try:
        yield f"C++ compiler: {compiler_version()}"
    except UnavailableError as error:
        yield f"C++ compiler: none, so a CPU trains in PyTorch: {error}"


def _describe(kind: str, index: int) -> str:
    if kind == "mps":
        return f"Apple GPU, {torch.mps.recommended_max_memory() / 2**30:.0f} GiB"
    card = torch.get_device_module(kind).get_device_properties(index)
    capability = f", capability {card.major}.{card.minor}" if kind == "cuda" else ""
    return f"{card.name}{capability}, {card.total_memory / 2**30:.0f} GiB"


def describe_devices(kinds: Sequence[str]) -> dict[str, str]:
    """A description of the CPU and of each usable accelerator of these kinds, by its name as a `device`."""
    memory = psutil.virtual_memory().total / 2**30
    devices = {"cpu": f"{available_cpus()} cores with {torch.backends.cpu.get_cpu_capability()}, {memory:.0f} GiB"}
    for kind in kinds:
        for index in range(usable_count(kind)):
            devices[kind if kind == "mps" else f"{kind}:{index}"] = _describe(kind, index)
    return devices
