"""The seam for a family's native step: its forward and backward pass as compiled code, on a CPU."""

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
    """What makes a pass one of training."""

    weight: float
    """Of each target's loss in the gradient."""
    seed: int = 0
    draw_rates_V: Tensor | None = None
    """As in `ForwardOptions`."""


class NativeStep(ABC):
    """It works on the memory of the model's parameters and of their `grad`, which must stay where they are."""

    source: ClassVar[Path]

    @classmethod
    @abstractmethod
    def check_parts(cls, model: LanguageModel) -> None:
        """Raises `UnavailableError` for a model that has other parts than the step expects."""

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
        """The loss of each target, and 0 where there is none. In training it overwrites every gradient."""
