"""Measures the memory that a forward pass keeps for the backward pass. Models of one size differ severalfold in it."""

import weakref
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from pipeline.data.batch import Batch
from pipeline.devices.runtime import Runtime
from pipeline.devices.transfer import to_device
from pipeline.models.base import ForwardOptions, LanguageModel

# Logits that a model holds outside its blocks get two gradients of their size.
OUTSIDE_COPIES = 3


@dataclass(frozen=True)
class Activations:
    """In bytes, without the weights."""

    fixed: float
    """What doesn't grow with the batch: the copies of the weights that autocast makes."""
    per_token: float
    per_token_checkpointed: float
    """Under gradient checkpointing. A pass without gradients needs no more than this."""


def _kept_bytes(model: LanguageModel, runtime: Runtime, batch: Batch, options: ForwardOptions) -> list[int]:
    """The bytes saved for the backward pass: outside the blocks, then in each block. It only counts them."""
    seen = weakref.WeakSet(weight.untyped_storage() for weight in model.parameters())
    parts = [0]
    current = [0]

    def count(tensor: torch.Tensor) -> None:
        storage = tensor.untyped_storage()
        if storage not in seen:
            seen.add(storage)
            parts[current[-1]] += storage.nbytes()

    def enter_block(*_: object) -> None:
        current.append(len(parts))
        parts.append(0)

    def leave_block(*_: object) -> None:
        current.pop()

    documents = None if batch.documents is None else to_device(batch.documents, model.device)
    with ExitStack() as hooks, torch.enable_grad(), runtime.autocast():
        hooks.enter_context(torch.autograd.graph.saved_tensors_hooks(count, lambda _: torch.empty(0)))
        for block in model.blocks:
            hooks.enter_context(block.register_forward_pre_hook(enter_block))
            hooks.enter_context(block.register_forward_hook(leave_block))
        model(to_device(batch.inputs, model.device), documents, torch.tensor(batch.targets), options)
    return parts


def measure(model: LanguageModel, runtime: Runtime, row: Batch, options: ForwardOptions) -> Activations:
    """Compares a pass over this one row with a pass over two copies of it, on the device that the model is on."""
    was_training = model.training
    model.train()
    one = _kept_bytes(model, runtime, row, options)
    two = _kept_bytes(model, runtime, row[[0, 0]], options)
    model.train(was_training)

    length = row.inputs.shape[1]
    outside = (two[0] - one[0]) / length
    blocks = (sum(two[1:]) - sum(one[1:])) / length
    largest_block = (max(two[1:], default=0) - max(one[1:], default=0)) / length
    settings = model.settings
    if settings.depth > settings.layers:  # A family that draws its depth was measured at its usual one.
        blocks *= 1.5
    block_inputs = 4 * settings.width * settings.depth
    return Activations(
        fixed=max(0, 2 * sum(one) - sum(two)),
        per_token=OUTSIDE_COPIES * outside + blocks,
        per_token_checkpointed=OUTSIDE_COPIES * outside + min(blocks, block_inputs + 2 * largest_block),
    )
