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
from pipeline.models.base import ForwardOptions, LanguageModel
from pipeline.models.loss import ACCELERATOR_CHUNK, CPU_CHUNK
from pipeline.models.sizes import vocab_size_of
from pipeline.training.backends.base import Backend
from pipeline.training.objectives import ROW_NLLS, Objective
from pipeline.training.plan.activations import Activations, measure
from pipeline.training.plan.memory import check_room, host_memory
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
    span: int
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
            span=spec.settings.span,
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


def _weight_bytes(model: LanguageModel, runtime: Runtime, work: Workload, state_bytes: int) -> float:
    """The weights and their training state. Weights that are already on the accelerator take no further memory."""
    weights = sum(weight.nbytes for weight in model.parameters() if weight.is_cpu)
    trained = sum(weight.numel() for weight in model.trained_parameters().values()) if work.has_gradients else 0
    held = weights + state_bytes * trained
    return held / runtime.distributed.world_size if work.sharded else held


def _room(model: LanguageModel, runtime: Runtime, work: Workload, free: int, tokens: int) -> float:
    """The bytes that are left for activations."""
    logits = min(CPU_CHUNK if runtime.on_cpu else ACCELERATOR_CHUNK, tokens * work.vocab_size)
    gathered = FSDP_GATHERED_BYTES * model.parameter_counts()["parameters"] if work.sharded else 0
    return USED_SHARE * free - _weight_bytes(model, runtime, work, STATE_BYTES) - gathered - LOSS_BYTES * logits


def _unfused_bytes(shape: ModelSettings, work: Workload, layers: int) -> float:
    """The bytes per token for all its logits, and for its attention scores in this many layers."""
    return PLAIN_BYTES * (work.vocab_size + work.longest * layers * shape.width / USUAL_HEAD)


def _activations(model: LanguageModel, runtime: Runtime, work: Workload) -> Activations:
    """Measures them. A model to be sharded may not fit on one device, so it runs on the host with a short row."""
    length = min(work.length, HOST_TRIAL_TOKENS) if work.sharded else work.length
    tokens = np.zeros((1, length, *work.features), dtype=np.int64)
    # A second document of one token makes attention use its code for packed rows, at nearly the full length.
    documents = 1 + (np.arange(length)[None] == length - 1) if work.packed and model.settings.packs else None
    options = ForwardOptions(work.objective.loss_form, few_shapes=not runtime.on_cpu)
    if not work.sharded:
        model.to(runtime.device)
    found = measure(model, runtime, Batch(tokens, tokens, documents), options)
    if work.backend.fuses:
        return found
    return replace(
        found,
        per_token=found.per_token + _unfused_bytes(model.settings, work, model.settings.depth),
        per_token_checkpointed=found.per_token_checkpointed + _unfused_bytes(model.settings, work, 1),
    )


def fit_micro_batch(model: LanguageModel, runtime: Runtime, work: Workload, asked: MicroBatch) -> MicroBatch:
    """What was asked for if it fits, and else a power of two of rows. All processes call this together.

    Where not even the longest row fits alone, it turns gradient checkpointing on.
    """
    free = _free_memory(runtime)
    if free is None:
        return asked
    least = _weight_bytes(model, runtime, work, LEAST_STATE_BYTES)
    remedy = "Use a smaller model, LoRA on a trained one, or several GPUs with sharding: fsdp."
    check_room(work.stage, "the model's weights and training state", least, free, remedy)
    if not work.backend.holds_micro_batch:
        return asked

    shape = model.settings
    longest = work.span * work.longest
    tokens = max(asked.rows * work.span * work.length, longest)
    room = _room(model, runtime, work, free, tokens)
    if tokens * (MOST_BYTES_PER_WIDTH * shape.width * shape.depth + _unfused_bytes(shape, work, shape.depth)) < room:
        return asked

    kept = runtime.distributed.broadcast(_activations(model, runtime, work))
    needs_checkpointing = work.has_gradients and kept.fixed + longest * kept.per_token > room
    grad_checkpoint = asked.grad_checkpoint or needs_checkpointing
    per_token = kept.per_token if work.has_gradients and not grad_checkpoint else kept.per_token_checkpointed
    # Only half counts, because the estimate is high, and only a run that cannot work should be refused.
    least += longest * per_token / 2
    remedy = f"Use a smaller model, or set a shorter {work.stage}.seq_len."
    check_room(work.stage, f"the model and one row of {work.longest:,} tokens", least, free, remedy)
    most = (room - kept.fixed) / max(1, per_token * work.span * work.length)
    rows = asked.rows if most >= asked.rows else 2 ** math.floor(math.log2(max(1, most)))
    return MicroBatch(rows, grad_checkpoint)


def scoring_rows(
    stage: str, model: LanguageModel, runtime: Runtime, backend: type[Backend], rows: RowDataset, asked: int
) -> int:
    """How many of these stored rows can be scored at once, without gradients."""
    work = Workload(
        stage=stage,
        backend=backend,
        objective=ROW_NLLS,
        vocab_size=vocab_size_of(model),
        length=rows.length,
        longest=rows.longest,
        span=rows.span,
        features=rows.fetch([0], [0], 1).inputs.shape[2:],
        packed=True,
        has_gradients=False,
    )
    return fit_micro_batch(model, runtime, work, MicroBatch(asked)).rows
