"""What only some families can do. A model has an ability by having its methods."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol, runtime_checkable

from torch import Tensor

from pipeline.config.model import ModelSettings

Figures = dict[str, dict[str, dict[str, float]]]
"""Small tables: title, row, column."""


@runtime_checkable
class SupportsTallies(Protocol):
    """It counts something during a step, such as the load of its experts, and acts on that afterwards."""

    def tallies(self) -> list[Tensor]:
        """A back end sums these over its processes."""

    def after_update(self) -> dict[str, Tensor]:
        """Called once per optimiser step. Returns figures to log."""


@runtime_checkable
class SupportsBatchedDecoding(Protocol):
    """It decodes prompts of different lengths together. They are padded at their start, so that they end together."""

    def padded_cache(self, padding_B: Tensor) -> Any:
        """An empty cache for rows with so much padding. None where this model has none after all."""

    def keep_rows(self, cache: Any, rows: Tensor) -> None:
        """Leaves these rows in the cache, in this order. One may come several times."""


@runtime_checkable
class Ternary(Protocol):
    """Some of its matrices act through a rounding to −1, 0 and +1."""

    def nonzero_codes(self) -> dict[str, Tensor]:
        """For each such matrix: where that is not 0."""

    def packed_weights(self) -> dict[str, Tensor]:
        """The tensors of the `packed` export. `import_weights` reads them."""


@runtime_checkable
class SupportsCalibration(Protocol):
    def calibrated(self, weights: Mapping[str, Tensor], rows: Iterable[tuple[Tensor, Tensor]]) -> ModelSettings:
        """The settings to save with these weights. `rows` are tokens and targets of the validation data."""


@runtime_checkable
class SupportsDiagnostics(Protocol):
    def diagnose(self, loss: Callable[[], float]) -> Figures:
        """Tables of its own for the report. `loss` scores some held-out data with the model as it is."""
