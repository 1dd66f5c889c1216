"""The native step: scores a batch, or computes its gradients. It reads the model's tensors, and writes their `grad`.

It returns each target's loss, and takes a weight for each. So every objective is written once, in PyTorch, above it.
"""

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_uint32, c_void_p
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.devices.native.library import Library
from pipeline.models.attention import check_length
from pipeline.models.flat_batch import Array, FlatBatch, Sequences
from pipeline.models.loss import IGNORE, Losses
from pipeline.models.native.kernels import KernelSet
from pipeline.models.native.network import Network
from pipeline.models.native.program import Needs, Program, Purpose
from pipeline.models.native.weights import Matmul, Weight, Weights
from pipeline.models.packing import rounded_up
from pipeline.tokenization.base import token_ids_of

Floats = NDArray[np.float32]
WORKER_TILE = 256
"""The most tokens in a tile when each thread has its own: their activations should stay in its cache."""
SHARED_TILE = 512
"""The same when the threads share a tile. Each tile reads all weights from memory once."""
PANEL = 32
NARROW_BELOW = 0.7
"""If a smaller share of its tokens has a target, a batch leaves the others out of most of the last block."""


class Rows(NamedTuple):
    tokens_BT: Array
    documents_BT: Array | None
    targets_BT: Array

    @classmethod
    def of(cls, tokens_BT: Tensor, documents_BT: Tensor | None, targets_BT: Tensor) -> "Rows":
        return cls(tokens_BT.numpy(), None if documents_BT is None else documents_BT.numpy(), targets_BT.numpy())


class SoftTargets(NamedTuple):
    """For each target, K token ids and their probabilities, which sum to 1."""

    ids_BTK: Array
    probabilities_BTK: Floats
    temperature: float
    """Divides the logits."""


class _Tile(ctypes.Structure):
    """It mirrors kernels/tile.h."""

    _fields_ = [
        *((name, c_void_p) for name in ("positions", "ends", "parents", "places")),
        *((name, c_void_p) for name in ("ids", "targets", "loss_weights", "losses", "draw_rates", "cos_sin")),
        *((name, c_void_p) for name in ("soft_ids", "soft_probabilities", "is_needed")),
        *((name, c_int32) for name in ("soft_count", "stride", "first", "size", "worker", "workspace")),
        ("seed", c_uint32),
        ("temperature", c_float),
    ]


@dataclass(frozen=True)
class _Tiles:
    """A batch that is ready to run, with the arrays that its tiles point into."""

    tiles: ctypes.Array[_Tile]
    flat: FlatBatch
    shape: tuple[int, ...]
    segments: int
    arrays: dict[str, Any] = field(default_factory=dict)

    def set(self, name: str, array: NDArray[Any], token_axis: int = -1) -> None:
        self.arrays[name] = array = np.ascontiguousarray(array)
        stride = array.itemsize * math.prod(array.shape[token_axis % array.ndim + 1 :])
        for tile in self.tiles:
            setattr(tile, name, array.ctypes.data + tile.first * stride)

    def of_tokens(self, array_BT: NDArray[Any]) -> NDArray[Any]:
        """The entries of the flat list's tokens. Any further axes become one."""
        return array_BT.reshape(math.prod(self.shape), math.prod(array_BT.shape[2:]))[self.flat.places]


class _Written(NamedTuple):
    program: Program
    forward_length: int
    needs: Needs


def check_token_ids(token_ids: Array, vocab_size: int) -> None:
    if token_ids.size and not 0 <= token_ids.min() <= token_ids.max() < vocab_size:
        raise IndexError("a token id is outside the vocabulary")


def _handles(weights: Sequence[Weight]) -> tuple[Any, int]:
    return (c_void_p * len(weights))(*(weight.handle for weight in weights)), len(weights)


class _Workspaces:
    def __init__(self, library: Library) -> None:
        self.handle = c_void_p()
        library.call("workspaces_new", ctypes.byref(self.handle))
        weakref.finalize(self, library.call, "workspaces_delete", self.handle)


class NativeStep:
    """The model's parameters and their gradients must stay where they are for as long as the step is used."""

    def __init__(
        self,
        network: Network,
        library: Library,
        matmul: Matmul,
        *,
        threads: int = 1,
        workers: int = 1,
        activation_bytes: float = math.inf,
    ) -> None:
        """Several `workers` each take some tiles, and have gradients of their own. With one, the threads share a tile.

        A batch whose activations would exceed `activation_bytes` runs with gradient checkpointing, to the same result.
        """
        self._network = network
        self._library = library
        self._threads = threads
        self._workers = workers
        self._activation_bytes = activation_bytes
        self._weights = Weights(KernelSet(library, is_decoding=False), matmul, threads=threads, workers=workers)
        self._workspaces = _Workspaces(library)
        self._is_checkpointing = False
        self._packed_for: tuple[bool, bool] | None = None
        self._programs: dict[Purpose, _Written] = {}
        self._needs = self._written(Purpose()).needs
        first_head = self._weights.plain(network.heads[0].table.weight)
        packed = [weight for weight in self._weights.all if weight.stack.stays_packed]
        self._packed = _handles(packed)
        self._packed_without_head = _handles([weight for weight in packed if weight is not first_head])
        trained = [weight for weight in self._weights.all if weight.is_trained]
        self._dense = _handles([weight for weight in trained if not weight.stack.is_sparse])
        self._sparse = [weight for weight in trained if weight.stack.is_sparse]
        auxiliary = [head.auxiliary_weight for head in network.heads]
        self._in_likelihood_H = np.array([weight is None for weight in auxiliary], np.float32)
        self._in_total_H = np.array([1 if weight is None else weight for weight in auxiliary], np.float32)

    def _written(self, purpose: Purpose) -> _Written:
        if purpose not in self._programs:
            program = self._network.writer(self._weights, purpose)
            tape = self._network.write_losses(program)
            forward_length = len(program)
            if purpose.training:
                tape.backward()
            self._programs[purpose] = _Written(program.finish(), forward_length, program.needs)
        return self._programs[purpose]

    @property
    def parameters(self) -> list[Tensor]:
        return [part.values for weight in self._weights.all for part in weight.parts]

    @property
    def tokens_at_once(self) -> int:
        """How many tokens keep all threads busy. Shared prefixes count once."""
        return SHARED_TILE if self._workers == 1 else self._workers * WORKER_TILE

    def sequences(self, rows: Rows, *, training: bool) -> Sequences:
        """Dropout has another mask for each copy of a prefix, so then none is shared."""
        share = self._needs.shares_prefixes and not (training and self._needs.has_dropout)
        share &= not self._network.ids_and_targets
        is_target_BT = token_ids_of(rows.targets_BT, 2) != IGNORE
        return Sequences.with_targets(rows.tokens_BT, rows.documents_BT, is_target_BT, share=share)

    def _ids_and_targets(self, rows: Rows) -> Sequence[Array]:
        if not self._network.ids_and_targets:
            return rows.tokens_BT, rows.targets_BT
        tensors: Any = (None if array is None else torch.tensor(array, dtype=torch.int64) for array in rows)
        return [tensor.numpy() for tensor in self._network.ids_and_targets(*tensors)]

    def _tiles(self, rows: Rows, *, training: bool, keeps: bool = False, **fields: Any) -> _Tiles:
        """With `keeps`, each tile has a workspace of its own. Else a worker's tiles use one in turn."""
        sequences = self.sequences(rows, training=training)
        even_share = PANEL * math.ceil(sequences.token_count / self._workers / PANEL)
        sequences, sizes = sequences.in_tiles(SHARED_TILE if self._workers == 1 else min(WORKER_TILE, even_share))
        longest = int(sequences.lengths.max(initial=1))
        cos_sin = self._network.cos_sin(longest)
        check_length(longest, len(cos_sin))

        # Tiles are assigned by size, and not as threads come free, so that the order of summation is always the same.
        fields |= {"cos_sin": cos_sin.data_ptr(), "stride": sum(sizes)}
        tiles = (_Tile * len(sizes))()
        loads = [0] * self._workers
        for index, size in enumerate(sizes):
            worker = loads.index(min(loads))
            workspace = index if keeps else worker
            tiles[index] = _Tile(first=sum(loads), size=size, worker=worker, workspace=workspace, **fields)
            loads[worker] += size

        shape = rows.tokens_BT.shape[:2]
        segments = int(rounded_up(math.ceil(longest / (self._needs.segment_length or longest))))
        batch = _Tiles(tiles, FlatBatch(sequences, math.prod(shape)), shape, segments, {"cos_sin": cos_sin})
        for name in ("positions", "ends", "parents", "places"):
            batch.set(name, getattr(batch.flat, name))
        ids_KN, targets_HN = (batch.of_tokens(array).T.astype(np.int64) for array in self._ids_and_targets(rows))
        for kind, limit in self._needs.id_limits.items():
            check_token_ids(ids_KN[kind], limit)
        for head, targets_N in zip(self._network.heads, targets_HN, strict=True):
            check_token_ids(targets_N[targets_N != IGNORE], head.table.weight.rows)
        batch.set("ids", ids_KN)
        batch.set("targets", targets_HN)
        batch.set("losses", np.zeros(targets_HN.shape, np.float32))
        return batch

    def _losses(self, batch: _Tiles) -> Losses:
        losses_HN = batch.arrays["losses"]
        nll_BT = np.zeros(batch.shape, np.float32)
        nll_BT.reshape(-1)[batch.flat.places] = (self._in_likelihood_H[:, None] * losses_HN).sum(0)
        sums_H = losses_HN.sum(1, dtype=np.float64)
        named = zip(self._network.heads, sums_H, strict=True)
        extras = {f"loss_{head.name}": torch.tensor(total) for head, total in named if head.name}
        return Losses(torch.tensor((self._in_total_H * sums_H).sum()), torch.from_numpy(nll_BT), extras)

    def _training_program(self, batch: _Tiles, loops: int | None) -> _Written:
        largest: dict[int, int] = {}
        for tile in batch.tiles:
            largest[tile.workspace] = max(tile.size, largest.get(tile.workspace, 0))
        narrows = "is_needed" in batch.arrays
        purpose = Purpose(training=True, narrows=narrows, tallies=True, loops=loops, segments=batch.segments)
        needs_checkpoints = (
            sum(largest.values()) * self._written(purpose).program.bytes_per_token > self._activation_bytes
        )
        if needs_checkpoints != self._is_checkpointing:
            self._is_checkpointing = needs_checkpoints
            self._workspaces = _Workspaces(self._library)  # Frees the buffers of the other program.
        return self._written(replace(purpose, checkpoints=needs_checkpoints))

    def _run(self, batch: _Tiles, program: Program, first: int, end: int) -> None:
        tiles = (batch.tiles, len(batch.tiles), self._workers, self._threads)
        self._library.call("run_tiles", self._workspaces.handle, ctypes.byref(program), first, end, *tiles)

    def _pack(self, *, training: bool, with_head: bool = True) -> None:
        """The weights cannot change while a gradient adds up, so they are packed only once for it."""
        if self._packed_for != (training, with_head):
            self._weights.round_ternary()
            weights = self._packed if with_head else self._packed_without_head
            self._library.call("pack_weights", *weights, training, self._threads)
        self._packed_for = (training, with_head) if training else None

    def score(self, rows: Rows, temperature: float = 1.0, loops: int | None = None, *, tally: bool = False) -> Losses:
        """There is no dropout. `loops` is for a `Looped` model, and `tally` is as in `ForwardOptions`."""
        batch = self._tiles(rows, training=False, temperature=temperature)
        written = self._written(Purpose(tallies=tally, loops=loops, segments=batch.segments))
        self._pack(training=False)
        self._run(batch, written.program, 0, written.forward_length)
        return self._losses(batch)

    def train(
        self,
        rows: Rows,
        weight: float,
        seed: int = 0,
        draw_rates_V: Tensor | None = None,
        soft: SoftTargets | None = None,
        early_exits_BT: NDArray[np.bool_] | None = None,
        loops: int | None = None,
    ) -> Losses:
        """Returns the losses, and adds the gradient of `weight` times their total.

        `draw_rates_V` samples the softmax. Or else `soft` makes the gradient that of the cross-entropy with them.
        `early_exits_BT` is as in `ForwardOptions`.
        """
        assert draw_rates_V is None or soft is None, "a sampled softmax may lack the ids of soft targets"
        draw_rates = None if draw_rates_V is None else draw_rates_V.data_ptr()
        fields = {"temperature": soft.temperature, "soft_count": soft.ids_BTK.shape[2]} if soft else {"temperature": 1}
        batch = self._tiles(rows, training=True, seed=seed, draw_rates=draw_rates, **fields)
        if soft:
            batch.set("soft_ids", batch.of_tokens(soft.ids_BTK).astype(np.int64), token_axis=0)
            batch.set("soft_probabilities", batch.of_tokens(soft.probabilities_BTK).astype(np.float32), token_axis=0)
            check_token_ids(batch.arrays["soft_ids"], self._network.heads[0].table.weight.rows)
        is_needed_N = batch.arrays["targets"][0] != IGNORE
        batch.set("loss_weights", np.outer(self._in_total_H, np.full(len(is_needed_N), weight, np.float32)))
        if early_exits_BT is not None:
            batch.set("is_needed", is_needed_N & ~batch.of_tokens(early_exits_BT)[:, 0])
        elif is_needed_N.sum() < NARROW_BELOW * len(is_needed_N):
            batch.set("is_needed", is_needed_N)
        program = self._training_program(batch, loops).program
        self._pack(training=True, with_head=draw_rates is None)
        self._run(batch, program, 0, program.length)
        return self._losses(batch)

    def forward(self, rows: Rows, seed: int = 0, temperature: float = 1.0, loops: int | None = None) -> Losses:
        """Returns the losses, and keeps all activations for `backward`, which must be the next call."""
        batch = self._tiles(rows, training=True, keeps=True, seed=seed, temperature=temperature)
        written = self._training_program(batch, loops)
        self._pack(training=True)
        self._run(batch, written.program, 0, written.forward_length)
        self._unfinished = batch, written
        return self._losses(batch)

    def backward(self, weights_BT: Floats) -> None:
        """Adds the gradient of the weighted sum of the `nll_BT` that `forward` returned."""
        batch, written = self._unfinished
        del self._unfinished
        batch.set("loss_weights", np.outer(self._in_likelihood_H, batch.of_tokens(weights_BT).astype(np.float32)))
        self._run(batch, written.program, written.forward_length, written.program.length)

    def collect_gradients(self) -> None:
        """Writes all that was added since the last call into the parameters' `grad`."""
        self._packed_for = None
        self._library.call("collect_gradients", *self._dense, self._threads)
        for weight in self._sparse:
            weight.collect_sparse_gradient()
