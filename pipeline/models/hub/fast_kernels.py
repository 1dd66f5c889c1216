"""Handles the optional GPU kernels of convolutions and recurrent layers, such as those of flash-linear-attention.

If such a package is installed, transformers 5.24 calls it even for CPU tensors, which fails (5.27 doesn't). No setting
prevents that, so this module finds both implementations of each function, and dispatches by device.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

DISTRIBUTIONS = {"fla": "flash-linear-attention"}


class _KernelChoice(NamedTuple):
    package: str
    reference: Callable[..., Any]
    is_installed: bool


def _closure(function: Any) -> dict[str, Any]:
    return dict(inspect.getclosurevars(function).nonlocals) if inspect.isfunction(function) else {}


def _choice(value: Any) -> _KernelChoice | None:
    if isinstance(value, nn.Module):  # The package `kernels` wraps the function in a layer.
        value = _closure(type(value).forward).get("func")
    found = _closure(value)
    if not {"package", "torch_function", "implementation"} <= found.keys():
        return None
    return _KernelChoice(
        found["package"], found["torch_function"], found["implementation"] is not found["torch_function"]
    )


def _choices(model: nn.Module) -> Iterator[tuple[Any, str, _KernelChoice]]:
    """Each optional kernel that the model's code uses, with the Python module that holds it and its name there."""
    for module in {sys.modules[type(layer).__module__] for layer in model.modules()}:
        for name, value in list(vars(module).items()):
            if choice := _choice(value):
                yield module, name, choice


def _by_device(fast: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
    known = set(inspect.signature(reference).parameters)

    def run(*arguments: Any, **options: Any) -> Any:
        first = next(value for value in (*arguments, *options.values()) if isinstance(value, Tensor))
        if first.device.type in ("cpu", "mps"):
            return reference(*arguments, **{key: value for key, value in options.items() if key in known})
        return fast(*arguments, **options)

    return run


def use_reference_kernels_on_cpu(model: nn.Module) -> None:
    for module, name, choice in _choices(model):
        if choice.is_installed:
            setattr(module, name, _by_device(getattr(module, name), choice.reference))


def missing_kernels_hint(model: nn.Module) -> str | None:
    """Names the packages whose kernels would speed the model up. None if none is missing."""
    missing = {choice.package for _, _, choice in _choices(model) if not choice.is_installed}
    names = " ".join(sorted(DISTRIBUTIONS.get(package, package.replace("_", "-")) for package in missing))
    return f"some of its layers are much slower on an NVIDIA GPU without: pip install {names}" if names else None
