"""The back-end seam: all that the loop knows of a device and its library."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import ClassVar, SupportsFloat

from torch import Tensor

from pipeline.data.batches import Batch
from pipeline.models.base import LanguageModel, Role
from pipeline.runtime import Runtime
from pipeline.team import Team
from pipeline.training.objectives import Objective, Scorer, cross_entropy
from pipeline.training.rules import Rule


class Backend(ABC):
    """In a team, all processes call each method together, with the same global batches."""

    compiles: ClassVar[bool] = False
    """Whether `compile` means anything to it."""
    many_shapes: ClassVar[bool] = True
    """Whether a batch of a new shape costs it nothing."""
    samples_softmax: ClassVar[bool] = False
    relative_work: ClassVar[float] = 1.0
    """The FLOPs of its step, over those of a forward and a backward pass."""

    @staticmethod
    def start(device: str, precision: str, threads: int, team: Team) -> Runtime:
        return Runtime.start(device, precision, threads, team)

    def __init__(
        self,
        model: LanguageModel,
        rules: Mapping[Role, Rule],
        runtime: Runtime,
        *,
        micro_tokens: int,
        grad_clip: float,
        seed: int,
        compiled: bool = False,
        objective: Objective = cross_entropy,
        sharded: bool = False,
    ) -> None:
        self._model, self._scorer, self._rules, self._runtime = model, Scorer(model, objective), rules, runtime
        self._micro_tokens, self._grad_clip, self._seed = micro_tokens, grad_clip, seed
        self._compiled, self._sharded = compiled, sharded
        self._draw_rates: Tensor | None = None
        self._sampled_steps = 0
        self._prepare()

    @abstractmethod
    def _prepare(self) -> None:
        """Puts the model on the device, and builds the optimisers."""

    def sample_softmax(self, draw_rates_V: Tensor, steps: int) -> None:
        """For the first `steps` updates."""
        self._draw_rates, self._sampled_steps = draw_rates_V.to(self._runtime.device), steps

    @abstractmethod
    def update(self, step: int, batch: Batch, scale: float) -> Mapping[str, SupportsFloat]:
        """One optimiser step at `scale` times the peak rates. Returns `loss`, `grad_norm` and the model's own figures.

        Its randomness depends on the seed and `step` alone. Reading a figure waits until the weights are updated.
        """

    @abstractmethod
    def evaluate(self, batches: Iterable[Batch]) -> dict[str, float]:
        """The means of the objective's figures."""

    @abstractmethod
    def weights(self) -> dict[str, Tensor]:
        """The model's `trained_state` on the host. The next update may change it."""

    @abstractmethod
    def save(self) -> dict[str, Tensor]:
        """The weights and the optimiser state, on the host."""

    @abstractmethod
    def restore(self, state: Mapping[str, Tensor]) -> None: ...
