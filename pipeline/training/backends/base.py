"""The interface through which the trainer computes. A back end owns the model on its device, and the optimisers.

`torch_backend.py` is the usual one, and the one to read first. On a CPU, `native.py` replaces it where it can.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, SupportsFloat

from torch import Tensor

from pipeline.data.batch import Batch
from pipeline.devices.distributed import Distributed
from pipeline.devices.runtime import Runtime
from pipeline.models.base import LanguageModel, Losses, Role
from pipeline.models.native.weights import Matmul
from pipeline.training.backends.shapes import Shapes
from pipeline.training.objectives import CROSS_ENTROPY, ModelWithLoss, Objective
from pipeline.training.optim.param_groups import ParamGroupConfig


class Backend(ABC):
    """Runs the training steps and the evaluation of one model.

    All processes call each method together, each with its own shard of the batch. All shards have the same shape.
    """

    compiles: ClassVar[bool] = False
    """Whether the back end supports `torch.compile`."""
    dynamic_shapes: ClassVar[bool] = True
    """Whether the batch's shape may change from step to step, as it does with short rows and packed pairs."""
    flattens: ClassVar[bool] = False
    """Whether it can give a PyTorch model a flat list of tokens in place of rows."""
    has_fused_kernels: ClassVar[bool] = True
    """Whether its attention and its loss are fused, and so never hold all attention scores or logits at once."""
    holds_micro_batch: ClassVar[bool] = True
    """Whether its memory grows with the rows of a micro-batch."""
    updates_model: ClassVar[bool] = True
    """Whether it updates the weights in the model that it was given, and not in a copy."""
    samples_softmax: ClassVar[bool] = False
    """Whether it supports `sample_softmax`."""
    relative_work: ClassVar[float] = 1.0
    """The FLOPs of its step, relative to those of a forward and a backward pass."""
    matmul: Matmul | None = None
    """The numbers in which its native kernels multiply. None if it has none."""

    @staticmethod
    def start(device: str, precision: str, threads: int, distributed: Distributed) -> Runtime:
        return Runtime.start(device, precision, threads, distributed)

    def __init__(
        self,
        model: LanguageModel,
        param_groups: Mapping[Role, ParamGroupConfig],
        runtime: Runtime,
        *,
        micro_tokens: int,
        grad_clip: float,
        seed: int,
        compiled: bool = False,
        objective: Objective = CROSS_ENTROPY,
        grad_checkpoint: bool = False,
        sharded: bool = False,
        shapes: Shapes | None = None,
        matmul: str = "float",
    ) -> None:
        self._model = model
        self._objective = objective
        self._model_with_loss = ModelWithLoss(model, objective)
        self._param_groups = param_groups
        self._runtime = runtime
        self._micro_tokens = micro_tokens
        self._grad_clip = grad_clip
        self._seed = seed
        self._compiled = compiled
        self._grad_checkpoint = grad_checkpoint
        self._sharded = sharded
        self._matmul = matmul
        any_shape_is_cheap = self.dynamic_shapes and runtime.on_cpu and not compiled
        self._shapes = shapes or Shapes("trimmed" if any_shape_is_cheap else "whole")
        self._draw_rates: Callable[[int], Tensor | None] = lambda step: None
        self._prepare()

    @property
    def micro_tokens(self) -> int:
        """The most tokens in one micro-batch."""
        return self._micro_tokens

    @abstractmethod
    def _prepare(self) -> None:
        """Puts the model on the device, and builds the optimisers."""

    def sample_softmax(self, draw_rates_V: Tensor, is_sampled: Callable[[int], bool]) -> None:
        """Turns on the sampled softmax where `is_sampled(step)`. `draw_rates_V` is each token's chance to be in it."""
        rates_V = draw_rates_V.to(self._runtime.device)
        self._draw_rates = lambda step: rates_V if is_sampled(step) else None

    def scorer_for(self, model: LanguageModel) -> Callable[..., Losses]:
        """What to call in place of a copy of the model, so that its losses are rounded as this back end's are."""
        return model

    def _set_train_mode(self) -> None:
        if self._objective.has_reference:
            self._model.without_dropout()
        else:
            self._model.train()

    @abstractmethod
    def update(self, step: int, batch: Batch, lr_scale: float) -> Mapping[str, SupportsFloat]:
        """Runs the forward pass, the backward pass and one optimiser step at `lr_scale` times the peak learning rates.

        Returns `loss`, `grad_norm` and any other metrics. Reading one waits until the weights are updated. The
        randomness of a step depends on the seed and on `step` alone.
        """

    @abstractmethod
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The means of the objective's metrics over these batches."""

    @abstractmethod
    def per_row_metric(self, batch: Batch, name: str) -> Tensor:
        """A metric of the objective that has a value for each row, on the host. It is computed as in `evaluate`."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """The model's `trained_state` on the host. The next update may change it."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """The weights and the optimiser state, on the host."""

    @abstractmethod
    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        """Loads what `state_dict` returned."""
