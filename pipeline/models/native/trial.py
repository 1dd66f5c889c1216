"""Gets a model's native network, and checks that it computes what the model does.

The network is made from the model's modules, and would not follow an edit to their `forward`. So each run checks it.
"""

from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from pipeline.devices.native.library import Library
from pipeline.errors import UnavailableError
from pipeline.models.abilities import SupportsTallies
from pipeline.models.base import IGNORE, ForwardOptions, LanguageModel
from pipeline.models.native.operations import Network
from pipeline.models.native.step import NativeStep, Rows
from pipeline.models.native.weights import Matmul
from pipeline.models.trials import TRIAL_IDS, on_trial

TOLERANCE = 1e-3
GRADIENT_ALIGNMENT = 16  # Each gradient starts at a multiple of this many floats.


@runtime_checkable
class HasNativeNetwork(Protocol):
    """A model that the native kernels can run. Its settings say so with `native_step`."""

    def native_network(self) -> Network:
        """Its operations, on its own tensors. Raises `UnavailableError` if it has a part that they cannot express."""


def network_of(model: LanguageModel) -> Network:
    if not (model.settings.native_step and isinstance(model, HasNativeNetwork)):
        raise UnavailableError(f"{model.settings.arch} models have no native step")
    try:
        return model.native_network()
    except AttributeError as error:
        raise UnavailableError(f"the model lacks a part that its native network has: {error}") from None


def is_close(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).norm() <= TOLERANCE * expected.norm() + 1e-6)


def allocate_gradients(model: LanguageModel) -> Tensor:
    """Gives each trained weight a gradient that is a view of one flat tensor, and returns that tensor."""
    weights = list(model.trained_parameters().values())
    sizes = [weight.numel() + -weight.numel() % GRADIENT_ALIGNMENT for weight in weights]
    gradients = torch.zeros(sum(sizes))
    for weight, part in zip(weights, gradients.split(sizes), strict=True):
        weight.grad = part[: weight.numel()].view_as(weight)
    return gradients


def check_step(model: LanguageModel, library: Library, length: int, threads: int = 1) -> None:
    """Raises `UnavailableError` unless the native step has the model's losses and gradients on random tokens."""
    generator = torch.Generator().manual_seed(0)
    changed = UnavailableError("the model's code was changed, and computes something else than the native step")
    if isinstance(model, SupportsTallies):
        raise changed
    with on_trial(model, generator, without_dropout=True), torch.enable_grad():
        network = network_of(model)
        allocate_gradients(model)
        step = NativeStep(network, library, Matmul(), threads=threads)
        weights = model.trained_parameters()
        known = set(map(id, step.parameters))
        if unknown := [name for name, weight in weights.items() if id(weight) not in known]:
            raise UnavailableError(f"the native step doesn't know the model's '{unknown[0]}'")

        # The first row tests the positions and the mask. The second tests the borders between documents.
        length = min(length, network.trial_length or length)
        tokens_BT, targets_BT = torch.randint(TRIAL_IDS, (2, 2, length), generator=generator)
        documents_BT = torch.arange(length) // torch.tensor([[length], [5]])
        targets_BT[1, 12:] = IGNORE
        losses = model(tokens_BT, documents_BT, targets_BT, ForwardOptions("fused", seed=0))
        gradients = torch.autograd.grad(losses.total, list(weights.values()), materialize_grads=True)
        nll_BT = step.train(Rows(tokens_BT.numpy(), documents_BT.numpy(), targets_BT.numpy()), 1)
        step.collect_gradients()
        found: list[Any] = [torch.from_numpy(nll_BT), *(weight.grad for weight in weights.values())]
        if losses.extras or not all(map(is_close, found, [losses.nll_BT, *gradients])):
            raise changed
