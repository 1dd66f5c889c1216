"""Fits the micro-batch to the device's memory. The global batch never depends on the memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from pipeline.config.model import ModelSettings
from pipeline.data.batch import Batch
from pipeline.data.batches import RowDataset
from pipeline.devices.runtime import Runtime
from pipeline.machine import host_memory
from pipeline.models.base import ForwardOptions, LanguageModel
from pipeline.models.loss import ACCELERATOR_CHUNK, CPU_CHUNK
from pipeline.models.sizes import vocab_size_of
from pipeline.training.backends.base import Backend
from pipeline.training.objectives import ROW_NLLS, Objective
from pipeline.training.plan.activations import Activations, measure
from pipeline.training.plan.memory import check_room
from pipeline.training.spec import TrainingSpec

# Further bytes for each trained weight: its gradient, two moments, and the optimiser's temporary tensors.
STATE_BYTES = 16
LEAST_STATE_BYTES = 8  # The gradient and one moment.
FSDP_GATHERED_BYTES = 8  # Between micro-batches, FSDP holds all weights and their gradients.
LOSS_BYTES = 12  # For each logit that the loss holds at once.
PLAIN_BYTES = 10  # Kept for each logit and each attention score, where nothing is fused.
USUAL_HEAD = 64
MOST_BYTES_PER_WIDTH = 1000  # For each token and block. Where even that much would fit, nothing is measured.
USED_SHARE = 0.7  # The rest is for the backward pass's own tensors, and for fragmentation.
HOST_TRIAL_TOKENS = 128
LAUNCH_SECONDS = 1e-5  # About what Python takes to start a kernel.


@dataclass(frozen=True)
class MicroBatch:
    rows: int
    grad_checkpoint: bool = False


@dataclass(frozen=True)
class Workload:
    """What the memory of a stage's step depends on, besides the model."""

    stage: str
    backend: type[Backend]
    objective: Objective
    vocab_size: int
    length: int
    longest: int
    """The length of the longest row. The few chats that exceed `length` run alone."""
    rows_per_example: int
    """The sequences that count as one row: 2 for a preference pair."""
    features: Sequence[int]
    """The shape of one token: empty for an id."""
    packed: bool
    has_gradients: bool
    sharded: bool = False

    @classmethod
    def of(cls, spec: TrainingSpec, backend: type[Backend]) -> "Workload":
        # A stage that writes its own rows stores none, and token files may have come without their tokenizer.
        tokens = spec.tokenizer.encode("a") if spec.supervision else spec.train.fetch([0], [0], 1).inputs[0]
        return cls(
            stage=spec.stage,
            backend=backend,
            objective=spec.objective,
            vocab_size=spec.tokenizer.vocab_size,
            length=spec.train.length,
            longest=spec.train.longest,
            rows_per_example=spec.settings.rows_per_example,
            features=tokens.shape[1:],
            packed=spec.chat is not None and not spec.supervision,
            has_gradients=spec.settings.optimizer != "mezo",
            sharded=spec.sharded,
        )


def fewest_rows(spec: TrainingSpec, shape: ModelSettings, rate: float) -> float:
    """The smallest batch that keeps a device with `rate` FLOP per second from waiting for Python."""
    row_flops = shape.flops_per_token(spec.tokenizer.vocab_size, spec.train.length) * spec.train.length
    return rate * LAUNCH_SECONDS * shape.operations_per_block * shape.depth / row_flops


def room_beside(spec: TrainingSpec, shape: ModelSettings, free: int) -> float:
    """The bytes that a new model of this shape would leave for activations."""
    each = 4 + STATE_BYTES + 2  # The weight, its state, and autocast's copy.
    held = each / spec.distributed.world_size + FSDP_GATHERED_BYTES if spec.sharded else each
    return USED_SHARE * free - LOSS_BYTES * ACCELERATOR_CHUNK - held * shape.parameters(spec.tokenizer.vocab_size)


def _free_memory(runtime: Runtime) -> int | None:
    """The minimum over the processes. A CPU counts all its memory, so that a rerun splits its batches the same way."""
    distributed = runtime.distributed
    free = host_memory() // distributed.local_world_size if runtime.on_cpu else runtime.free_memory()
    return None if free is None else int(distributed.all_gather(torch.tensor([free])).min())


def _weight_bytes(model: LanguageModel, runtime: Runtime, workload: Workload, state_bytes: int) -> float:
    """The weights and their training state. Weights that are already on the accelerator take no further memory."""
    weights = sum(weight.nbytes for weight in model.parameters() if weight.is_cpu)
    trained = sum(weight.numel() for weight in model.trained_parameters().values()) if workload.has_gradients else 0
    held = weights + state_bytes * trained
    return held / runtime.distributed.world_size if workload.sharded else held


def _room(model: LanguageModel, runtime: Runtime, workload: Workload, free: int, tokens: int) -> float:
    """The bytes that are left for activations."""
    logits = min(CPU_CHUNK if runtime.on_cpu else ACCELERATOR_CHUNK, tokens * workload.vocab_size)
    gathered = FSDP_GATHERED_BYTES * model.parameter_counts()["parameters"] if workload.sharded else 0
    return USED_SHARE * free - _weight_bytes(model, runtime, workload, STATE_BYTES) - gathered - LOSS_BYTES * logits


def _unfused_bytes(shape: ModelSettings, workload: Workload, layers: int) -> float:
    """The bytes per token for all its logits, and for its attention scores in this many layers."""
    return PLAIN_BYTES * (workload.vocab_size + workload.longest * layers * shape.width / USUAL_HEAD)


def _activations(model: LanguageModel, runtime: Runtime, workload: Workload) -> Activations:
    """Measures the activations' memory. A model for FSDP may not fit one device, so it runs a short row on the host."""
    length = min(workload.length, HOST_TRIAL_TOKENS) if workload.sharded else workload.length
    tokens = np.zeros((1, length, *workload.features), dtype=np.int64)
    # A second document of one token makes attention use its code for packed rows, at nearly the full length.
    documents = 1 + (np.arange(length)[None] == length - 1) if workload.packed and model.settings.packs else None
    options = ForwardOptions(workload.objective.loss_form, few_shapes=not runtime.on_cpu)
    if not workload.sharded:
        model.to(runtime.device)
    found = measure(model, runtime, Batch(tokens, tokens, documents), options)
    if workload.backend.has_fused_kernels:
        return found
    return replace(
        found,
        per_token=found.per_token + _unfused_bytes(model.settings, workload, model.settings.depth),
        per_token_checkpointed=found.per_token_checkpointed + _unfused_bytes(model.settings, workload, 1),
    )


def fit_micro_batch(model: LanguageModel, runtime: Runtime, workload: Workload, asked: MicroBatch) -> MicroBatch:
    """Returns `asked` if it fits the memory, and else the largest power of two of rows that does.

    If not even the longest row fits alone, it turns gradient checkpointing on. All processes call this together.
    """
    free = _free_memory(runtime)
    if free is None:
        return asked
    least_bytes = _weight_bytes(model, runtime, workload, LEAST_STATE_BYTES)
    remedy = "Use a smaller model, LoRA on a trained one, or several GPUs with sharding: fsdp."
    check_room(workload.stage, "the model's weights and training state", least_bytes, free, remedy)
    if not workload.backend.holds_micro_batch:
        return asked

    shape = model.settings
    longest = workload.rows_per_example * workload.longest
    tokens = max(asked.rows * workload.rows_per_example * workload.length, longest)
    room = _room(model, runtime, workload, free, tokens)
    most_per_token = MOST_BYTES_PER_WIDTH * shape.width * shape.depth + _unfused_bytes(shape, workload, shape.depth)
    if tokens * most_per_token < room:
        return asked

    activations = runtime.distributed.broadcast(_activations(model, runtime, workload))
    needs_checkpointing = workload.has_gradients and activations.fixed + longest * activations.per_token > room
    grad_checkpoint = asked.grad_checkpoint or needs_checkpointing
    keeps_activations = workload.has_gradients and not grad_checkpoint
    per_token = activations.per_token if keeps_activations else activations.per_token_checkpointed
    # Only half counts, because the estimate is high, and only a run that cannot work should be refused.
    least_bytes += longest * per_token / 2
    remedy = f"Use a smaller model, or set a shorter {workload.stage}.seq_len."
    check_room(workload.stage, f"the model and one sequence of {workload.longest:,} tokens", least_bytes, free, remedy)
    most_rows = (room - activations.fixed) / max(1, per_token * workload.rows_per_example * workload.length)
    rows = asked.rows if most_rows >= asked.rows else 2 ** math.floor(math.log2(max(1, most_rows)))
    return MicroBatch(rows, grad_checkpoint)


def scoring_rows(
    stage: str, model: LanguageModel, runtime: Runtime, backend: type[Backend], rows: RowDataset, asked: int
) -> int:
    """How many of these stored rows can be scored at once, without gradients."""
    workload = Workload(
        stage=stage,
        backend=backend,
        objective=ROW_NLLS,
        vocab_size=vocab_size_of(model),
        length=rows.length,
        longest=rows.longest,
        rows_per_example=rows.rows_per_example,
        features=rows.fetch([0], [0], 1).inputs.shape[2:],
        packed=True,
        has_gradients=False,
    )
    return fit_micro_batch(model, runtime, workload, MicroBatch(asked)).rows
