"""How many rows of a new model an accelerator takes at once, by its memory and its speed."""

import math

import torch
from torch import Tensor

from pipeline.config.model import ModelSettings
from pipeline.devices.runtime import Runtime
from pipeline.models.base import ForwardOptions, LanguageModel, build_model
from pipeline.models.loss import ACCELERATOR_CHUNK
from pipeline.training.plan.spec import TrainingSpec

# The weights, their gradients, two moments, the half-precision copies and the optimiser's work.
BYTES_PER_PARAMETER = 22
HELD_WHOLE = 8  # By FSDP between micro-batches: the weights and their gradients.
LOSS_BYTES = 12 * ACCELERATOR_CHUNK
PLAIN_BYTES, USUAL_HEAD = 10, 64  # Kept for each logit and score of attention, where nothing is fused.
USED_SHARE = 0.7  # The rest is for the backward pass's own tensors, and for fragmentation.
LAUNCH_SECONDS = 1e-5  # About what Python takes to start a kernel.


def room_beside(spec: TrainingSpec, shape: ModelSettings, free: int) -> float:
    """The bytes that are left for activations."""
    each = BYTES_PER_PARAMETER / spec.distributed.world_size + HELD_WHOLE if spec.sharded else BYTES_PER_PARAMETER
    return USED_SHARE * free - LOSS_BYTES - each * shape.parameters(spec.tokenizer.vocab_size)


def fewest_rows(spec: TrainingSpec, shape: ModelSettings, rate: float) -> float:
    """With fewer, a device of this many FLOP per second would wait for Python."""
    row_flops = shape.flops_per_token(spec.tokenizer.vocab_size, spec.train.length) * spec.train.length
    return rate * LAUNCH_SECONDS * shape.operations_per_block * shape.depth / row_flops


def _kept_bytes(spec: TrainingSpec, model: LanguageModel, runtime: Runtime, rows: int) -> int:
    kept: dict[int, int] = {}

    def count(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    batch = spec.train.fetch([0] * rows, [0] * rows, rows)
    tokens = torch.tensor(batch.inputs, device=runtime.device)
    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor), runtime.autocast():
        model(tokens, None, torch.tensor(batch.targets), ForwardOptions(spec.objective.loss_form))
    return sum(kept.values())


def most_rows(spec: TrainingSpec, shape: ModelSettings, runtime: Runtime, free: int) -> int:
    """A power of two. What a row keeps for the backward pass is measured, since the families differ severalfold."""
    model = build_model(shape, spec.tokenizer).to(runtime.device).train()
    one, two = (_kept_bytes(spec, model, runtime, rows) for rows in (1, 2))
    # A family that draws its depth was measured at its usual one.
    per_row = (two - one) * (1.5 if shape.depth > shape.layers else 1)
    if not spec.backend.fuses:
        length = spec.train.length
        per_row += PLAIN_BYTES * length * (spec.tokenizer.vocab_size + length * shape.depth * shape.width / USUAL_HEAD)
    return 2 ** math.floor(math.log2(max(1, room_beside(spec, shape, free) / per_row)))
