"""The doctor's report: this machine, and each device's trials. It holds no user names or paths."""

import getpass
import importlib.metadata
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress

import psutil
import torch

from pipeline.devices.finding import ACCELERATORS, cuda_fault, lacks_cuda, usable_count
from pipeline.devices.native.library import compiler_version
from pipeline.errors import UnavailableError
from pipeline.machine import available_cpus
from pipeline.store.code import python_path
from pipeline.version import VERSION

LIBRARIES = ("torch", "transformers", "tokenizers", "peft", "numpy", "snakemake", "triton", "jax", "torchtitan")
# Between quotes a path may hold spaces.
PATH = re.compile(r"""(?<=['"])~?/[^'"]+|(?<![\w/:.])(?:~|\.{1,2})?/[^\s'"]+""")


def anonymous(line: str) -> str:
    line = PATH.sub("<path>", line.replace(os.path.expanduser("~/"), "/"))
    names = [platform.node()]
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        line = re.sub(rf"\b{re.escape(name)}\b", "<name>", line)
    return line


def _versions() -> Iterator[str]:
    for name in LIBRARIES:
        with suppress(importlib.metadata.PackageNotFoundError):
            yield f"{name} {importlib.metadata.version(name)}"


def _machine() -> Iterator[str]:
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


def _devices(kinds: Sequence[str]) -> dict[str, str]:
    memory = psutil.virtual_memory().total / 2**30
    devices = {"cpu": f"{available_cpus()} cores with {torch.backends.cpu.get_cpu_capability()}, {memory:.0f} GiB"}
    for kind in kinds:
        for index in range(usable_count(kind)):
            devices[kind if kind == "mps" else f"{kind}:{index}"] = _describe(kind, index)
    return devices


def _try(device: str, *, compiled: bool) -> bool:
    command = [sys.executable, "-P", "-m", "pipeline.doctor.trials", device, *["--compile"] * compiled]
    environment = os.environ | {"PYTHONPATH": python_path(), "PYTHONIOENCODING": "utf-8"}
    has_explained = False
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8"
        ) as child:
            for line in child.stdout or ():
                has_explained |= "FAILED" in line
                print(f"  {anonymous(line)}", end="", flush=True)
        if child.returncode and not (has_explained and child.returncode == 1):
            errors.seek(0)
            last = errors.read().strip().rpartition("\n")[2]
            print(f"  FAILED  its process ended with status {child.returncode}: {anonymous(last)}")
    return child.returncode == 0


def examine(wanted: Sequence[str], *, compiled: bool = False) -> bool:
    """Prints the report, and returns whether all is well. By default it tries one device of each make."""
    fault = None if wanted else cuda_fault()  # A device that was asked for reports its own.
    devices = _devices([kind for kind in ACCELERATORS if not (kind == "cuda" and fault)])
    notes = [f"FAILED  {fault}"] if fault else [f"Note: {remedy}."] if (remedy := lacks_cuda()) else []
    for line in [*_machine(), *(f"{name}: {words}" for name, words in devices.items()), *notes]:
        print(anonymous(line))
    print("\nThe pairs of figures say how far the loss and the gradient are from plain float32 on the CPU.")
    makes = {words: name for name, words in reversed(devices.items())}
    results = []
    for device in wanted or [name for name in devices if name in makes.values()]:
        print(f"\n{device}", flush=True)
        results.append(_try(device, compiled=compiled))
    is_well = all(results) and not fault
    print("\nAll checks passed." if is_well else "\nSome checks failed.")
    return is_well
