"""A weight as PyTorch holds it, which the kernels read in place."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Stored:
    values: Tensor
    """Floats, or the codes of a quantised matrix: int8, or two of 4 bits in each uint8."""
    rows: int
    columns: int
    scales: Tensor | None = None
    """Of a quantised matrix: one for each 64 numbers."""
    codebook: Tensor | None = None
    """The 16 numbers that codes of 4 bits stand for."""
    ternary_scales: Callable[[Tensor], Tensor] | None = None
    """For floats that count as the nearest of 0 and ± a scale: finds each row's scale. The gradient passes through."""
    first_row: int = 0
    """Where it begins, if it is only some rows of a matrix of floats."""

    @classmethod
    def of(cls, weight: Tensor) -> "Stored":
        """A vector counts as one row."""
        return cls(weight, weight.numel() // weight.shape[-1], weight.shape[-1])

    @property
    def is_trained(self) -> bool:
        return self.values.requires_grad


@dataclass(frozen=True)
class Table:
    """An embedding or an output head, with a row for each token id."""

    weight: Stored
    trained_rows: Stored | None = None
    """Rows that stand in for some of a frozen table's, as those of new special tokens do under LoRA."""
    trained_ids: tuple[int, ...] = ()
    """Their token ids, in rising order."""
    padding_id: int | None = None
    """As in `nn.Embedding`: looking this token up gives its row no gradient."""
    is_sparse: bool = False
    """As in `nn.Embedding`: its gradient has only the rows that were read."""
