"""The native back end: a family's compiled step and the compiled optimisers, on the memory of the PyTorch model."""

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
from pipeline.training.optim.native import SOURCE, Clipping, Updates
from pipeline.training.optim.optimizers import build_optimizers

GRADIENT_BYTES = 2**30
"""The most that the workers' own gradients may take."""
ENOUGH_WORKERS = 16
TRIAL_TOLERANCE = 1e-3
TRIAL_IDS = 32  # Every tokenizer has that many.
ALIGNMENT = 16


def workers_for(parameters: int, threads: int) -> int:
    return max(1, min(threads, GRADIENT_BYTES // (4 * parameters)))


def step_of(model: LanguageModel) -> type[NativeStep]:
    return load_object(str(model.settings.native_step))


def library_of(model: LanguageModel) -> Library:
    return load_library((step_of(model).source, SOURCE))


def allocate_gradients(model: LanguageModel) -> Tensor:
    """Gives each trained weight a gradient that is a view of one flat tensor, and returns that tensor."""
    weights = list(model.trained_parameters().values())
    sizes = [weight.numel() + -weight.numel() % ALIGNMENT for weight in weights]
    gradients = torch.zeros(sum(sizes))
    for weight, part in zip(weights, gradients.split(sizes), strict=True):
        weight.grad = part[: weight.numel()].view_as(weight)
    return gradients


def _scrambled_copy(model: LanguageModel, generator: torch.Generator) -> LanguageModel:
    """A copy with random weights and no dropout. A new model's zero weights would hide errors in earlier layers."""
    twin = copy.deepcopy(model).train()
    for module in twin.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0
    for weight in twin.parameters():
        is_norm_weight = weight.ndim == 1
        weight.data.normal_(is_norm_weight, 0.2 if is_norm_weight else weight.shape[-1] ** -0.5, generator=generator)
    return twin


def _agrees(model: LanguageModel, length: int) -> bool:
    """Whether the native step gives the model's own losses and gradients."""
    generator = torch.Generator().manual_seed(0)
    twin = _scrambled_copy(model, generator)
    weights = list(twin.trained_parameters().values())
    allocate_gradients(twin)
    step = step_of(model)(twin, library_of(model), workers=1, threads=1, bf16=False)
    # The long row tests the positions and the mask. The short one tests the borders between documents.
    for size, documents in ((length, None), (min(length, 12), torch.arange(min(length, 12))[None] // 5)):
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
    """It needs no micro-batches: a worker holds the activations of a few hundred tokens, or of one document."""

    samples_softmax = True
    holds_micro_batch = False

    @staticmethod
    def check_that_it_wins(model: LanguageModel, runtime: Runtime) -> None:
        """The native step is faster than PyTorch as long as most threads can have a gradient of their own."""
        parameters = model.parameter_counts()["parameters"]
        if GRADIENT_BYTES // (4 * parameters) < max(2, min(0.75 * runtime.threads, ENOUGH_WORKERS)):
            raise UnavailableError(f"each thread would need its own gradient of {parameters:,} parameters")

    @staticmethod
    def check(model: LanguageModel, length: int) -> str:
        """Returns the instruction set that the step will use, or raises `UnavailableError`.

        The step implements the model a second time, in C++, and would not follow an edit to the Python code. So it is
        compared with the model's own loss and gradients.
        """
        step_of(model).check_parts(model)
        instructions = library_of(model).instructions
        if isinstance(model, SupportsTallies) or not _agrees(model, length):
            raise UnavailableError("the model's code was changed, and computes something else than the native step")
        return instructions

    def _prepare(self) -> None:
        model = self._model
        threads = self._runtime.threads
        library = library_of(model)
        self._gradients = allocate_gradients(model)
        workers = workers_for(len(self._gradients), threads)
        bf16 = self._runtime.precision == "bf16"
        self._step = step_of(model)(model, library, workers=workers, threads=threads, bf16=bf16)
        updates = Updates(library, threads)
        self._clip = Clipping(updates, self._gradients, self._grad_clip)
        self._optimizers = build_optimizers(model, self._param_groups, self._runtime, updates.optimizer)

    def _own_loss(self, batch: Batch, backward: BackwardOptions | None = None) -> float:
        """The loss summed over this process's rows. With `backward`, it also computes the gradients."""
        return float(self._step.run(batch.inputs, batch.documents, batch.targets, backward).sum(dtype=np.float64))

    def _over_processes(self, value: float) -> float:
        total = torch.tensor(value, dtype=torch.float64)
        self._runtime.distributed.all_reduce([total])
        return float(total)

    @torch.no_grad()
    def update(self, step: int, batch: Batch, lr_scale: float) -> dict[str, float]:
        distributed = self._runtime.distributed
        count = max(1, *distributed.sums([batch.count]))
        seed = stream_seed(self._seed, "native", step, distributed.rank) % 2**32
        loss = self._over_processes(self._own_loss(batch, BackwardOptions(1 / count, seed, self._draw_rates(step))))
        distributed.all_reduce([self._gradients])
        norm = self._clip()
        for optimizer in self._optimizers:
            optimizer.step(lr_scale)
        return {"loss": loss / count, "grad_norm": norm}

    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        sums, counts = zip(*((self._own_loss(batch), batch.count) for batch in batches), strict=True)
        return {"loss": self._over_processes(sum(sums)) / self._over_processes(sum(counts))}

    def _optimizer_state(self) -> dict[str, Tensor]:
        return {name: tensor for optimizer in self._optimizers for name, tensor in optimizer.state.items()}
