"""The interface of a native step: a family's forward and backward pass in C++, for training on a CPU."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pipeline.devices.native.library import Library
from pipeline.models.base import LanguageModel

TokenIds = NDArray[np.int64]


@dataclass(frozen=True)
class BackwardOptions:
    """Asks a native step for a training pass, with dropout and gradients."""

    weight: float
    """The weight of each target's loss in the gradient."""
    seed: int = 0
    draw_rates_V: Tensor | None = None
    """As in `ForwardOptions`."""


class NativeStep(ABC):
    """A step reads the model's parameters and writes their `grad` in place, so neither may be reallocated."""

    source: ClassVar[Path]

    @classmethod
    @abstractmethod
    def check_parts(cls, model: LanguageModel) -> None:
        """Raises `UnavailableError` if the model's parameters or modules differ from those that the C++ implements."""

    @abstractmethod
    def __init__(self, model: LanguageModel, library: Library, *, workers: int, threads: int, bf16: bool) -> None:
        """Each of the `workers` takes some of the rows, and has activations and gradients of its own."""

    @abstractmethod
    def run(
        self,
        tokens_BT: TokenIds,
        documents_BT: TokenIds | None,
        targets_BT: TokenIds,
        learning: BackwardOptions | None = None,
    ) -> NDArray[np.float32]:
        """Returns the loss of each target, and 0 where there is none. A training pass overwrites every gradient."""
