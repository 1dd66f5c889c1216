"""Moth's mask for FlexAttention, which skips fully masked blocks. It is fast only inside a compiled block."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.devices.transfer import to_device
from pipeline.models.packing import Array, Packing

BLOCK = 128
HEAD_SIZES = (16, 32, 64, 128)


def is_supported(device: torch.device, length: int, head_dim: int) -> bool:
    """FlexAttention has no backward pass on a CPU, and cards before Ampere have too little shared memory for it."""
    has_kernel = device.type == "xpu" or (device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= 8)
    return has_kernel and length >= BLOCK and head_dim in HEAD_SIZES


def _listed(blocks_BQK: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    counts = blocks_BQK.sum(-1, dtype=np.int32)
    indices = np.argsort(~blocks_BQK, axis=-1, kind="stable").astype(np.int32)
    return to_device(counts[:, None], device), to_device(indices[:, None], device)


def _block_mask(positions_BT: Array, window: int, device: torch.device) -> Any:
    """Builds the `BlockMask` from the blocks' corners. `create_block_mask` would first fill in the dense mask."""
    from torch.nn.attention.flex_attention import BlockMask

    length = positions_BT.shape[1]
    oldest_BT = np.arange(length) - positions_BT
    first_Q1 = np.arange(0, length, BLOCK)[:, None]
    last_Q1 = np.minimum(first_Q1 + BLOCK, length) - 1
    first_K = np.arange(0, 2 * length, BLOCK)
    last_K = first_K + BLOCK - 1
    oldest_BQ1 = oldest_BT[:, first_Q1]
    far = (first_K <= last_Q1) & (last_K >= oldest_BQ1)
    near = (first_K <= length + last_Q1) & (last_K >= length + np.maximum(oldest_BQ1, first_Q1 - window + 1))
    full = (last_K <= first_Q1) & (first_K >= oldest_BT[:, last_Q1]) & (first_Q1 + BLOCK <= length)
    oldest = to_device(oldest_BT, device)

    def sees(row: Tensor, head: Tensor, query: Tensor, slot: Tensor) -> Tensor:
        key = slot % length
        return (key <= query) & (key >= oldest[row, query]) & ((slot < length) | (query - key < window))

    partly = _listed((far | near) & ~full, device)
    return BlockMask.from_kv_blocks(*partly, *_listed(full, device), BLOCK, sees, (length, 2 * length))


@lru_cache(maxsize=16)
def _unpacked_mask(rows: int, length: int, window: int, device: torch.device) -> Any:
    return _block_mask(np.tile(np.arange(length), (rows, 1)), window, device)


def block_mask(tokens_BT: Tensor, packing: Packing | None, window: int) -> Any:
    if packing:
        return _block_mask(packing.host_positions_BT, window, tokens_BT.device)
    return _unpacked_mask(*tokens_BT.shape, window, tokens_BT.device)
