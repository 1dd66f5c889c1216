"""Finds the devices that PyTorch can really use, and explains a GPU that it cannot."""

import logging
import shutil
import warnings

import torch

from pipeline.errors import UserError

KEYED = False

log = logging.getLogger(__name__)

ACCELERATORS = ("cuda", "xpu", "mps")
# CUDA 12.6 has kernels for all cards before Blackwell, and runs on drivers from 525 on.
FIRST_BLACKWELL = 10
BUILDS = {"older": "cu126", "newer": "cu130"}


def usable_count(kind: str) -> int:
    """The devices of a kind that torch can use. `torch.cuda.device_count` also counts cards that it cannot start."""
    module = torch.get_device_module(kind)
    with warnings.catch_warnings(action="ignore"):
        return int(module.device_count()) if module.is_available() else 0


def _install(build: str) -> str:
    version = torch.__version__.partition("+")[0]
    return f"pip install 'torch=={version}+{build}' --index-url https://download.pytorch.org/whl/{build}"


def _first_line(message: object) -> str:
    return str(message).strip().partition("\n")[0][:200]


def cuda_problem(card: str = "cuda") -> str | None:
    """Why this CUDA build of torch cannot use the NVIDIA card, and the remedy. None if it can. This starts CUDA."""
    with warnings.catch_warnings(action="ignore"):
        if not (torch.version.cuda and torch.cuda.device_count()):
            return None
        build = f"torch {torch.__version__}, built for CUDA {torch.version.cuda},"
        try:
            torch.cuda.init()
        except RuntimeError as error:
            return (
                f"{build} cannot start this machine's GPU ({_first_line(error)}). "
                f"Update the driver, or install a build for older ones: {_install(BUILDS['older'])}"
            )
        major, minor = torch.cuda.get_device_capability(torch.device(card))
        try:
            float(torch.ones(2, device=card).sum())
        except RuntimeError as error:
            if "no kernel image" not in str(error):
                return f"the GPU cannot be used ({_first_line(error)}). See with nvidia-smi whether it is busy."
            return (
                f"{build} has no kernels for the {torch.cuda.get_device_name(card)} (capability {major}.{minor}). "
                f"Install a build that has: {_install(BUILDS['older' if major < FIRST_BLACKWELL else 'newer'])}"
            )
    return None


def cpu_build_hint() -> str | None:
    """How to install a CUDA build, if NVIDIA's driver is installed and torch was built without CUDA."""
    if torch.version.cuda or torch.version.hip or not shutil.which("nvidia-smi"):
        return None
    return (
        f"this machine has NVIDIA's driver, and torch {torch.__version__} was built without CUDA. "
        f"To use a GPU: {_install(BUILDS['older'])}, or {BUILDS['newer']} from Blackwell on"
    )


def pick_device(name: str) -> torch.device:
    """The device for a config's `device`. One that is named but absent or unusable raises `UserError`."""
    kind, _, index = name.partition(":")
    if kind in ("cpu", "jax"):  # When JAX trains, PyTorch only holds the weights and evaluates.
        return torch.device("cpu")
    if name == "auto":
        if problem := cuda_problem():
            log.warning(f"Warning: {problem}")
        kinds = [one for one in ACCELERATORS if not (one == "cuda" and problem)]
        return torch.device(next(filter(usable_count, kinds), "cpu"))
    is_present = kind in ACCELERATORS and (index or "0").isdigit() and int(index or 0) < usable_count(kind)
    if kind == "cuda" and (problem := cuda_problem(name if is_present else kind)):
        raise UserError(f"device: {problem}")
    if not is_present:
        remedy = cpu_build_hint() if kind == "cuda" else None
        raise UserError(
            f"device: torch {torch.__version__} finds no '{name}' on this machine. Use device: auto or cpu."
            + (f" Note that {remedy}." if remedy else "")
        )
    return torch.device(name)
