"""The native back end: trains on a CPU with a forward pass, a backward pass and optimisers written in C++.

The C++ code reads and writes the PyTorch model's own tensors. Each worker thread takes some of a batch's rows.
"""

import copy
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.config.own_code import load_object
from pipeline.data.batch import Batch
from pipeline.data.seeding import stream_seed
from pipeline.devices.native.library import Library, load_library
from pipeline.devices.runtime import Runtime
from pipeline.errors import UnavailableError
from pipeline.models.abilities import SupportsTallies
from pipeline.models.base import ForwardOptions, LanguageModel
from pipeline.models.native import BackwardOptions, NativeStep
from pipeline.training.backends.torch_base import TorchBase
from pipeline.training.optim.native import SOURCE, GradientClipper, OptimizerKernels
from pipeline.training.optim.optimizers import build_optimizers

GRADIENT_BYTES = 2**30
"""The memory for the workers' gradients. Each worker has a float32 copy of them, so this limits their number."""
ENOUGH_WORKERS = 16
TRIAL_TOLERANCE = 1e-3
TRIAL_IDS = 32  # The comparison with PyTorch uses the token ids below this, which every tokenizer has.
ALIGNMENT = 16  # Each gradient starts at a multiple of this many floats.


def workers_for(parameters: int, threads: int) -> int:
    return max(1, min(threads, GRADIENT_BYTES // (4 * parameters)))


def native_step_class(model: LanguageModel) -> type[NativeStep]:
    return load_object(str(model.settings.native_step))


def library_of(model: LanguageModel) -> Library:
    return load_library((native_step_class(model).source, SOURCE))


def allocate_gradients(model: LanguageModel) -> Tensor:
    """Gives each trained weight a gradient that is a view of one flat tensor, and returns that tensor."""
    weights = list(model.trained_parameters().values())
    sizes = [weight.numel() + -weight.numel() % ALIGNMENT for weight in weights]
    gradients = torch.zeros(sum(sizes))
    for weight, part in zip(weights, gradients.split(sizes), strict=True):
        weight.grad = part[: weight.numel()].view_as(weight)
    return gradients


def _randomised_copy(model: LanguageModel, generator: torch.Generator) -> LanguageModel:
    """A copy with random weights and no dropout. A new model's zero weights would hide errors in earlier layers."""
    twin = copy.deepcopy(model).train()
    for module in twin.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    for weight in twin.parameters():
        is_norm_weight = weight.ndim == 1
        weight.data.normal_(is_norm_weight, 0.2 if is_norm_weight else weight.shape[-1] ** -0.5, generator=generator)
    return twin


def _matches_pytorch(model: LanguageModel, length: int) -> bool:
    """Whether the native step gives the same losses and gradients as PyTorch, on random weights and tokens."""
    generator = torch.Generator().manual_seed(0)
    twin = _randomised_copy(model, generator)
    weights = list(twin.trained_parameters().values())
    allocate_gradients(twin)
    step = native_step_class(model)(twin, library_of(model), workers=1, threads=1, bf16=False)
    # The long row tests the positions and the mask. The short one tests the borders between documents.
    short_length = min(length, 12)
    for size, documents in ((length, None), (short_length, torch.arange(short_length)[None] // 5)):
        tokens, targets = torch.randint(TRIAL_IDS, (2, 1, size), generator=generator)
        losses = twin(tokens, documents, targets, ForwardOptions("fused", seed=0))
        expected = [losses.nll_BT, *torch.autograd.grad(losses.total, weights, materialize_grads=True)]
        nll = step.run(
            tokens.numpy(), None if documents is None else documents.numpy(), targets.numpy(), BackwardOptions(1)
        )
        found: list[Any] = [torch.from_numpy(nll), *(weight.grad for weight in weights)]
        close = ((a - b).norm() <= TRIAL_TOLERANCE * b.norm() + 1e-6 for a, b in zip(found, expected, strict=True))
        if losses.extras or not all(close):
            return False
    return True


class NativeBackend(TorchBase):
    """Runs the whole batch in one call to C++.

    It needs no micro-batches, as a worker holds only the activations of a few hundred tokens, or of one document.
    """

    samples_softmax = True
    holds_micro_batch = False

    @staticmethod
    def check_is_faster(model: LanguageModel, runtime: Runtime) -> None:
        """Raises `UnavailableError` if PyTorch would be faster: if too few threads can have their own gradients."""
        parameters = model.parameter_counts()["parameters"]
        if GRADIENT_BYTES // (4 * parameters) < max(2, min(0.75 * runtime.threads, ENOUGH_WORKERS)):
            raise UnavailableError(f"each thread would need its own gradient of {parameters:,} parameters")

    @staticmethod
    def check(model: LanguageModel, length: int) -> str:
        """Returns the instruction set that the step will use, or raises `UnavailableError`.

        The step implements the model a second time, in C++, and would not follow an edit to the Python code. So it is
        compared with the model's own loss and gradients.
        """
        native_step_class(model).check_parts(model)
        instructions = library_of(model).instructions
        if isinstance(model, SupportsTallies) or not _matches_pytorch(model, length):
            raise UnavailableError("the model's code was changed, and computes something else than the native step")
        return instructions

    def _prepare(self) -> None:
        model = self._model
        threads = self._runtime.threads
        library = library_of(model)
        self._gradients = allocate_gradients(model)
        workers = workers_for(len(self._gradients), threads)
        bf16 = self._runtime.precision == "bf16"
        self._native_step = native_step_class(model)(model, library, workers=workers, threads=threads, bf16=bf16)
        kernels = OptimizerKernels(library, threads)
        self._clip_gradients = GradientClipper(kernels, self._gradients, self._grad_clip)
        self._optimizers = build_optimizers(model, self._param_groups, self._runtime, kernels.optimizer)

    def _local_loss(self, batch: Batch, backward: BackwardOptions | None = None) -> float:
        """The loss summed over this process's rows. With `backward`, it also computes the gradients."""
        nll_BT = self._native_step.run(batch.inputs, batch.documents, batch.targets, backward)
        return float(nll_BT.sum(dtype=np.float64))

    def _sum_over_processes(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        self._runtime.distributed.all_reduce([total])
        return float(total)

    @torch.no_grad()
    def update(self, step: int, batch: Batch, lr_scale: float) -> dict[str, float]:
        distributed = self._runtime.distributed
        (count,) = distributed.sums([batch.count])
        count = max(1, count)
        seed = stream_seed(self._seed, "native", step, distributed.rank) % 2**32
        backward = BackwardOptions(weight=1 / count, seed=seed, draw_rates_V=self._draw_rates(step))
        loss = self._sum_over_processes(self._local_loss(batch, backward))
        distributed.all_reduce([self._gradients])
        grad_norm = self._clip_gradients()
        for optimizer in self._optimizers:
            optimizer.step(lr_scale)
        return {"loss": loss / count, "grad_norm": grad_norm}

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        sums, counts = zip(*((self._local_loss(batch), batch.count) for batch in batches), strict=True)
        return {"loss": self._sum_over_processes(sum(sums)) / self._sum_over_processes(sum(counts))}

    def _optimizer_state(self) -> dict[str, Tensor]:
        return {name: tensor for optimizer in self._optimizers for name, tensor in optimizer.state.items()}
