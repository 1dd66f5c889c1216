"""The native back end: trains on a CPU with the native step, and with optimisers written in C++."""

import ctypes
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.data.seeding import stream_seed
from pipeline.devices.native.library import Library, load_library
from pipeline.devices.runtime import Runtime
from pipeline.machine import host_memory
from pipeline.models.abilities import Looped
from pipeline.models.base import ForwardOptions, LanguageModel, Losses
from pipeline.models.native.kernels import STEP_SOURCE
from pipeline.models.native.step import NativeStep, Rows, SoftTargets
from pipeline.models.native.trial import allocate_gradients, check_step, network_of, sparse_tables, tally_losses
from pipeline.models.native.weights import Matmul
from pipeline.training.backends.parallel import average_rows
from pipeline.training.backends.torch_base import TorchBase
from pipeline.training.objectives import ModelWithLoss, Sums
from pipeline.training.optim.native import SOURCE, GradientClipper, OptimizerKernels
from pipeline.training.optim.optimizers import build_optimizers

WORKER_PARAMETERS = 20_000_000
"""Up to this size, each thread takes its own tiles. Above it the weights fit no cache, and the threads share a tile."""
GRADIENT_BYTES = 2**30
"""The most memory for the workers' gradients. Each worker has a float32 copy of them."""
INT8_PARAMETERS = 100_000_000
"""`matmul: auto` takes 8 bits from this size on. No smaller model was shown to learn as well in them."""
ACTIVATION_SHARE = 0.5
"""Of the memory that the weights leave."""
TRAINED_BYTES = 12  # A gradient and two moments.


def step_library() -> Library:
    return load_library((STEP_SOURCE, SOURCE))


def _cpu_has(feature: str) -> bool:
    answer = ctypes.c_int()
    step_library().call(f"has_{feature}", ctypes.byref(answer))
    return bool(answer)


def dense_parameters(model: LanguageModel) -> int:
    return model.parameter_counts()["parameters"] - sum(map(torch.numel, sparse_tables(model)))


def workers_for(parameters: int, threads: int) -> int:
    is_small = parameters <= WORKER_PARAMETERS and 4 * parameters * threads <= GRADIENT_BYTES
    return threads if is_small else 1


def _rows(batch: Batch) -> Rows:
    return Rows(batch.inputs, batch.documents, batch.targets)


def _soft_targets(batch: Batch, temperature: float) -> SoftTargets | None:
    extras = batch.extras
    return SoftTargets(extras["soft_ids"], extras["soft_probabilities"], temperature) if "soft_ids" in extras else None


class _TokenLosses(torch.autograd.Function):
    """Gives the losses of the step's forward pass its backward pass, whose gradients go to the step."""

    @staticmethod
    def forward(ctx: Any, nll_BT: Tensor, step: NativeStep) -> Tensor:
        ctx.step = step
        return nll_BT.clone()

    @staticmethod
    def backward(ctx: Any, weights_BT: Tensor) -> tuple[None, ...]:
        ctx.step.backward(weights_BT.numpy())
        return None, None


class NativeModel:
    """What an objective calls in place of the model."""

    def __init__(self, model: LanguageModel, step: NativeStep) -> None:
        self._model = model
        self._step = step

    def __call__(
        self, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor, options: ForwardOptions
    ) -> Losses:
        rows = Rows.of(tokens_BT, documents_BT, targets_BT)
        loops = self._model.loops_for(options.seed) if isinstance(self._model, Looped) else None
        if torch.is_grad_enabled():
            own = self._step.forward(rows, options.seed or 0, options.temperature, loops)
            nll_BT = _TokenLosses.apply(own.nll_BT.requires_grad_(), self._step)
            losses = Losses(nll_BT.sum(), nll_BT, own.extras)
        else:
            losses = self._step.score(rows, options.temperature, loops, tally=options.tally)
        if options.tally:
            tally_losses(self._model, rows, losses, loops)
        return losses


class NativeBackend(TorchBase):
    """The step cuts a batch into tiles of a few hundred tokens, so its memory doesn't grow with the batch."""

    samples_softmax = True
    holds_micro_batch = False

    @staticmethod
    def check(model: LanguageModel, length: int, threads: int = 1) -> str:
        """Returns the instruction set that the step will use, or raises `UnavailableError`."""
        network_of(model)  # It may refuse the model, which then need not wait for the compiler.
        library = step_library()
        check_step(model, library, length, threads)
        return library.instructions

    @staticmethod
    def int8_pays(model: LanguageModel) -> bool:
        return _cpu_has("byte_products") and model.parameter_counts()["parameters"] >= INT8_PARAMETERS

    @staticmethod
    def int16_pays() -> bool:
        return _cpu_has("int16_products")

    def _prepare(self) -> None:
        model = self._model
        runtime = self._runtime
        self.matmul = Matmul(
            bf16=runtime.precision == "bf16", int16=self._matmul == "int16", int8=self._matmul == "int8"
        )
        self._gradients = allocate_gradients(model)
        self._sparse_tables = sparse_tables(model)
        self._looped = model if isinstance(model, Looped) else None
        self._set_train_mode()
        self._step = self._step_for(model)
        self._model_with_loss = ModelWithLoss(NativeModel(model, self._step), self._objective)
        kernels = OptimizerKernels(step_library(), runtime.threads)
        self._clip_gradients = GradientClipper(kernels, self._gradients, self._grad_clip)
        self._optimizers = build_optimizers(model, self._param_groups, runtime, kernels.optimizer)

    def _activation_bytes(self, runtime: Runtime) -> float:
        if self._grad_checkpoint:
            return 0
        held = sum(weight.nbytes for weight in self._model.parameters()) + TRAINED_BYTES * len(self._gradients)
        held += 2 * self._model.parameter_counts()["parameters"] if self._matmul == "int8" else 0
        return ACTIVATION_SHARE * (host_memory() / runtime.distributed.local_world_size - held)

    def _step_for(self, model: LanguageModel) -> NativeStep:
        runtime = self._runtime
        return NativeStep(
            network_of(model),
            step_library(),
            self.matmul or Matmul(),
            threads=runtime.threads,
            workers=workers_for(dense_parameters(model), runtime.threads),
            activation_bytes=self._activation_bytes(runtime),
        )

    def scorer_for(self, model: LanguageModel) -> NativeModel:
        return NativeModel(model, self._step_for(model))

    def _split_batch(self, batch: Batch) -> tuple[dict[int, Batch], int]:
        """Scoring takes a batch of any size."""
        (count,) = self._runtime.distributed.sums([batch.count])
        return {0: batch} if count else {}, count

    def _forward(self, micro: Batch, options: ForwardOptions, model_with_loss: torch.nn.Module | None = None) -> Sums:
        return self._model_with_loss({name: torch.tensor(array) for name, array in micro.arrays().items()}, options)

    def _micro_batches(self, batch: Batch) -> list[Batch]:
        """Cuts a batch into whole examples of about `tokens_at_once`. Those that share a prefix stay together."""
        starts, lengths, shared = self._step.sequences(_rows(batch), training=True)
        examples = starts // (batch.inputs.shape[1] * batch.rows_per_example)
        tokens = np.bincount(examples, lengths - shared)
        parts: list[list[int]] = []
        room = 0
        for index in np.sort(np.unique(examples, return_index=True)[1]):
            example = examples[index]
            if tokens[example] > room:
                parts.append([])
                room = max(self._step.tokens_at_once, 2 * shared[index]) - shared[index]
            room -= tokens[example]
            parts[-1] += range(example * batch.rows_per_example, (example + 1) * batch.rows_per_example)
        return [batch[rows] for rows in parts] or [batch]

    def _by_loops(self, step: int, batch: Batch) -> dict[int | None, Batch]:
        """Each micro-batch gets the number of loops that it has in PyTorch. Those with the same number run together."""
        if not self._looped:
            return {None: batch}
        sizes = [len(micro) for micro in batch.split(self._micro_tokens)]
        first = self._runtime.distributed.rank * len(sizes)
        seeds = (self._train_options(step, first + index).seed for index in range(len(sizes)))
        loops_B = np.repeat([self._looped.loops_for(seed) for seed in seeds], sizes)
        return {loops: batch[np.flatnonzero(loops_B == loops).tolist()] for loops in np.unique(loops_B).tolist()}

    def _passes(self, step: int, batch: Batch, weight: float) -> Iterator[Sums]:
        """Adds the gradient of `weight` times the objective's total. Yields the other sums of each pass."""
        rank = self._runtime.distributed.rank
        if self._objective.is_cross_entropy:  # The weights are known, so a tile takes both passes at once.
            seed = stream_seed(self._seed, "native", step, rank) % 2**32
            for loops, part in self._by_loops(step, batch).items():
                soft = _soft_targets(part, self._objective.soft_temperature)
                exits_BT = part.extras.get("early_exits")
                losses = self._step.train(_rows(part), weight, seed, self._draw_rates(step), soft, exits_BT, loops)
                tally_losses(self._model, _rows(part), losses, loops)
                yield {"loss": losses.nll_BT.sum(dtype=torch.float64), **losses.extras}
            return
        has_fixed_loops = self._objective.has_reference and self._looped
        for index, micro in enumerate(self._micro_batches(batch)):
            seed = stream_seed(self._seed, "native", step, rank, index) % 2**32
            sums = self._forward(micro, replace(self._eval_options, seed=None if has_fixed_loops else seed, tally=True))
            (weight * sums.pop("total")).backward()
            yield sums

    def _sum_sparse_gradients(self) -> list[Tensor]:
        """Sums them over the processes, and returns their values."""
        distributed = self._runtime.distributed
        tables: list[Any] = self._sparse_tables
        if distributed.world_size > 1:
            for table in tables:
                average_rows(table, distributed)
                table.grad = (table.grad * distributed.world_size).coalesce()
        return [table.grad.values() for table in tables]

    def update(self, step: int, batch: Batch, lr_scale: float) -> dict[str, float]:
        distributed = self._runtime.distributed
        (count,) = distributed.sums([batch.count])
        count = max(1, count)
        sums: dict[str, float] = defaultdict(float)
        for own in self._passes(step, batch, 1 / count):
            for name, value in own.items():
                sums[name] += float(value.detach())
        self._step.collect_gradients()
        totals = torch.tensor(list(sums.values()), dtype=torch.float64)
        distributed.all_reduce([totals])
        distributed.all_reduce([self._gradients])
        with torch.no_grad():
            grad_norm = self._clip_gradients(*self._sum_sparse_gradients())
            for optimizer in self._optimizers:
                optimizer.step(lr_scale)
            own_metrics = self._after_update()
        means = {name: total / count for name, total in zip(sums, totals.tolist(), strict=True)}
        return means | {"grad_norm": grad_norm} | {name: float(value) for name, value in own_metrics.items()}

    def _optimizer_state(self) -> dict[str, Tensor]:
        return {name: tensor for optimizer in self._optimizers for name, tensor in optimizer.state.items()}
