"""Gets a model's native network, and checks that it computes what the model does.

The network is made from the model's modules, and would not follow an edit to their `forward`. So each run checks it.
"""

from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor, nn

from pipeline.devices.native.library import Library
from pipeline.errors import UnavailableError
from pipeline.models.abilities import Looped, SupportsTallies
from pipeline.models.base import IGNORE, ForwardOptions, LanguageModel, Losses
from pipeline.models.native.network import Network
from pipeline.models.native.step import NativeStep, Rows
from pipeline.models.native.weights import Matmul
from pipeline.models.trials import TRIAL_IDS, on_trial

TOLERANCE = 1e-3
ATTEMPTS = 3
"""Now and then, rounding alone sends a token to another expert."""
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
    error = found.detach() - expected.detach()
    if error.is_sparse:
        error = error.coalesce().values()
        expected = expected.coalesce().values()
    return bool(error.norm() <= TOLERANCE * expected.detach().norm() + 1e-6)


def sparse_tables(model: LanguageModel) -> list[Tensor]:
    return [module.weight for module in model.modules() if isinstance(module, nn.Embedding) and module.sparse]


def allocate_gradients(model: LanguageModel) -> Tensor:
    """Gives each trained weight but a sparse table a gradient that is a view of one flat tensor, and returns that."""
    model.zero_grad()
    sparse = set(map(id, sparse_tables(model)))
    weights = [weight for weight in model.trained_parameters().values() if id(weight) not in sparse]
    sizes = [weight.numel() + -weight.numel() % GRADIENT_ALIGNMENT for weight in weights]
    gradients = torch.zeros(sum(sizes))
    for weight, part in zip(weights, gradients.split(sizes), strict=True):
        weight.grad = part[: weight.numel()].view_as(weight)
    return gradients


def _random_batch(model: LanguageModel, network: Network, length: int, generator: torch.Generator) -> list[Any]:
    """The first row tests the positions and the mask. The second tests the borders between documents."""
    sizes = torch.tensor(network.token_sizes or TRIAL_IDS)
    tokens_BT, targets_BT = torch.randint(TRIAL_IDS, (2, 2, length, *sizes.shape), generator=generator) % sizes
    targets_BT[1, 12:] = IGNORE
    documents_BT = torch.arange(length) // torch.tensor([[length], [5]])
    return [tokens_BT, documents_BT if model.settings.packs else None, targets_BT]


def _take_tallies(model: LanguageModel) -> list[Tensor]:
    tallies = model.tallies() if isinstance(model, SupportsTallies) else []
    taken = [tally.to(torch.float32, copy=True) for tally in tallies]
    for tally in tallies:
        tally.zero_()
    return taken


def _figures(losses: Losses) -> list[Tensor]:
    return [losses.nll_BT, losses.total, *(losses.extras[name] for name in sorted(losses.extras))]


def _agrees(model: LanguageModel, step: NativeStep, batch: list[Any]) -> bool:
    """With gradients, if they are turned on."""
    weights = list(model.trained_parameters().values())
    losses = model(*batch, ForwardOptions("fused", seed=0, tally=True))
    expected = [*_figures(losses), *_take_tallies(model)]
    rows = Rows.of(*batch)
    loops = model.loops_for(0) if isinstance(model, Looped) else None
    is_training = torch.is_grad_enabled()
    own = step.train(rows, 1, loops=loops) if is_training else step.score(rows, loops=loops, tally=True)
    tally_losses(model, rows, own, loops)
    found: list[Any] = [*_figures(own), *_take_tallies(model)]
    if is_training:
        step.collect_gradients()
        expected += torch.autograd.grad(losses.total, weights, materialize_grads=True)
        found += [weight.grad for weight in weights]
    return own.extras.keys() == losses.extras.keys() and all(map(is_close, found, expected))


def tally_losses(model: object, rows: Rows, losses: Losses, loops: int | None) -> None:
    """The kernels count all else that a model tallies."""
    if loops and isinstance(model, Looped):
        model.tally_loss(loops, losses.nll_BT.detach().sum(), int((rows.targets_BT != IGNORE).sum()))


def check_step(
    model: LanguageModel, library: Library, length: int, threads: int = 1, *, gradients: bool = True
) -> None:
    """Raises `UnavailableError` unless the native step has the model's losses and gradients on random tokens."""
    generator = torch.Generator().manual_seed(0)
    with on_trial(model, generator, without_dropout=True), torch.set_grad_enabled(gradients):
        network = network_of(model)
        if gradients:
            allocate_gradients(model)
        step = NativeStep(network, library, Matmul(), threads=threads)
        known = set(map(id, step.parameters))
        if unknown := [name for name, weight in model.trained_parameters().items() if id(weight) not in known]:
            raise UnavailableError(f"the native step doesn't know the model's '{unknown[0]}'")
        length = min(length, network.trial_length or length)
        if not any(_agrees(model, step, _random_batch(model, network, length, generator)) for _ in range(ATTEMPTS)):
            raise UnavailableError("the model's code was changed, and computes something else than the native step")
