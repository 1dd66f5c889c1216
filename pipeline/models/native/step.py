"""The native step: scores a batch, or computes its gradients. It reads the model's tensors, and writes their `grad`.

It returns each target's loss, and takes a weight for each. So every objective is written once, in PyTorch, above it.
"""

import ctypes
import math
import weakref
from collections.abc import Sequence
from ctypes import c_float, c_int32, c_uint32, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pipeline.devices.native.library import Library
from pipeline.models.attention import check_length
from pipeline.models.flat_batch import Array, FlatBatch, Sequences
from pipeline.models.loss import IGNORE
from pipeline.models.native.operations import Network
from pipeline.models.native.program import Program, ProgramWriter
from pipeline.models.native.weights import Matmul, Weight, Weights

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


class SoftTargets(NamedTuple):
    """For each target, K token ids and their probabilities, which sum to 1."""

    ids_BTK: Array
    probabilities_BTK: Floats
    temperature: float
    """Divides the logits."""


class _Tile(ctypes.Structure):
    """It mirrors kernels/tile.h."""

    _fields_ = [
        *((name, c_void_p) for name in ("tokens", "targets", "positions", "ends", "places")),
        *((name, c_void_p) for name in ("loss_weights", "losses", "draw_rates", "cos_sin")),
        *((name, c_void_p) for name in ("soft_ids", "soft_probabilities", "needed")),
        *((name, c_int32) for name in ("soft_count", "needed_count", "first", "size", "worker", "workspace")),
        ("seed", c_uint32),
        ("temperature", c_float),
    ]


@dataclass(frozen=True)
class _Tiles:
    """A batch that is ready to run, with the arrays that its tiles point into."""

    tiles: ctypes.Array[_Tile]
    arrays: dict[str, Any]
    shape: tuple[int, ...]

    def set_loss_weights(self, weights_N: Floats) -> None:
        self.arrays["loss_weights"] = weights_N
        for tile in self.tiles:
            tile.loss_weights = weights_N.ctypes.data + tile.first * weights_N.itemsize

    def set_needed(self, is_needed_N: NDArray[np.bool_]) -> None:
        """The last block then works only on these tokens."""
        self.arrays["needed"] = [
            np.flatnonzero(is_needed_N[tile.first : tile.first + tile.size]) for tile in self.tiles
        ]
        for tile, columns in zip(self.tiles, self.arrays["needed"], strict=True):
            tile.needed = columns.ctypes.data
            tile.needed_count = len(columns)

    def losses(self) -> Floats:
        losses_BT = np.zeros(self.shape, np.float32)
        losses_BT.reshape(-1)[self.arrays["places"]] = self.arrays["losses"]
        return losses_BT


class _Written(NamedTuple):
    program: Program
    forward_length: int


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
        self._weights = Weights(library, matmul, threads=threads, workers=workers, packs=True)
        self._workspaces = _Workspaces(library)
        self._is_checkpointing = False
        self._has_dropout = network.has_dropout
        self._scoring = self._write(training=False)
        self._training: dict[tuple[bool, bool], _Written] = {}
        head = self._weights.plain(network.head.weight)
        packed = [weight for weight in self._weights.all if weight.stack.stays_packed]
        self._packed = _handles(packed)
        self._packed_without_head = _handles([weight for weight in packed if weight is not head])
        self._trained = _handles([weight for weight in self._weights.all if weight.is_trained])

    def _write(self, **options: bool) -> _Written:
        program = ProgramWriter(self._weights, **options)
        hidden, backward = self._network.hidden_states(program)
        table = self._network.head
        trained_rows = self._weights.trained_rows(table)
        program.call("head", hidden, weight=self._weights.matrix([table.weight]), trained_rows=trained_rows)
        forward_length = len(program)
        if program.training:
            head = self._weights.matrix([table.weight], transposed=True)
            backward(program.call("head_backward", hidden, hidden, weight=head, trained_rows=trained_rows))
        return _Written(program.finish(), forward_length)

    def _written_for_training(self, *, checkpoints: bool, narrows: bool) -> _Written:
        if (checkpoints, narrows) not in self._training:
            self._training[checkpoints, narrows] = self._write(training=True, checkpoints=checkpoints, narrows=narrows)
        return self._training[checkpoints, narrows]

    @property
    def parameters(self) -> list[Tensor]:
        return [part.values for weight in self._weights.all for part in weight.parts]

    @property
    def tokens_at_once(self) -> int:
        """How many tokens keep all threads busy. Shared prefixes count once."""
        return SHARED_TILE if self._workers == 1 else self._workers * WORKER_TILE

    def sequences(self, rows: Rows, *, training: bool) -> Sequences:
        """Dropout has another mask for each copy of a prefix, so then none is shared."""
        share = not (training and self._has_dropout)
        return Sequences.with_targets(rows.tokens_BT, rows.documents_BT, rows.targets_BT != IGNORE, share=share)

    def _tiles(
        self, rows: Rows, *, training: bool, keeps: bool = False, soft: SoftTargets | None = None, **fields: Any
    ) -> _Tiles:
        """With `keeps`, each tile has a workspace of its own. Else a worker's tiles use one in turn."""
        sequences = self.sequences(rows, training=training)
        even_share = PANEL * math.ceil(sequences.token_count / self._workers / PANEL)
        sequences, sizes = sequences.in_tiles(SHARED_TILE if self._workers == 1 else min(WORKER_TILE, even_share))
        flat = FlatBatch(sequences, rows.tokens_BT.size)
        arrays: dict[str, Any] = {
            "tokens": rows.tokens_BT.reshape(-1)[flat.places].astype(np.int64),
            "targets": rows.targets_BT.reshape(-1)[flat.places].astype(np.int64),
            "positions": flat.positions,
            "ends": flat.ends,
            "places": flat.places,
            "losses": np.zeros(len(flat.places), np.float32),
        }
        if soft:
            count = fields["soft_count"] = soft.ids_BTK.shape[2]
            arrays["soft_ids"] = soft.ids_BTK.reshape(-1, count)[flat.places].astype(np.int64)
            arrays["soft_probabilities"] = soft.probabilities_BTK.reshape(-1, count)[flat.places].astype(np.float32)
            check_token_ids(arrays["soft_ids"], self._network.head.weight.rows)
        check_token_ids(arrays["tokens"], self._network.embedding.weight.rows)
        check_token_ids(arrays["targets"][arrays["targets"] != IGNORE], self._network.head.weight.rows)
        longest = int(sequences.lengths.max(initial=1))
        cos_sin = self._network.cos_sin(longest)
        check_length(longest, len(cos_sin))

        # Tiles are assigned by size, and not as threads come free, so that the order of summation is always the same.
        addresses = [(name, array.ctypes.data, array.strides[0]) for name, array in arrays.items()]
        tiles = (_Tile * len(sizes))()
        loads = [0] * self._workers
        for index, size in enumerate(sizes):
            first = sum(loads)
            worker = loads.index(min(loads))
            loads[worker] += size
            tiles[index] = _Tile(
                **{name: address + first * stride for name, address, stride in addresses},
                cos_sin=cos_sin.data_ptr(),
                first=first,
                size=size,
                worker=worker,
                workspace=index if keeps else worker,
                **fields,
            )
        return _Tiles(tiles, arrays | {"cos_sin": cos_sin}, rows.tokens_BT.shape)

    def _training_program(self, batch: _Tiles) -> _Written:
        largest: dict[int, int] = {}
        for tile in batch.tiles:
            largest[tile.workspace] = max(tile.size, largest.get(tile.workspace, 0))
        narrows = "needed" in batch.arrays
        keeping = self._written_for_training(checkpoints=False, narrows=narrows)
        needs_checkpoints = sum(largest.values()) * keeping.program.bytes_per_token > self._activation_bytes
        if needs_checkpoints != self._is_checkpointing:
            self._is_checkpointing = needs_checkpoints
            self._workspaces = _Workspaces(self._library)  # Frees the buffers of the other program.
        return self._written_for_training(checkpoints=needs_checkpoints, narrows=narrows)

    def _run(self, batch: _Tiles, program: Program, first: int, end: int) -> None:
        tiles = (batch.tiles, len(batch.tiles), self._workers, self._threads)
        self._library.call("run_tiles", self._workspaces.handle, ctypes.byref(program), first, end, *tiles)

    def _pack(self, *, training: bool, with_head: bool = True) -> None:
        weights = self._packed if with_head else self._packed_without_head
        self._library.call("pack_weights", *weights, training, self._threads)

    def score(self, rows: Rows, temperature: float = 1.0) -> Floats:
        """The loss of each target, and 0 where there is none. There is no dropout."""
        batch = self._tiles(rows, training=False, temperature=temperature)
        self._pack(training=False)
        self._run(batch, self._scoring.program, 0, self._scoring.forward_length)
        return batch.losses()

    def train(
        self,
        rows: Rows,
        weight: float,
        seed: int = 0,
        draw_rates_V: Tensor | None = None,
        soft: SoftTargets | None = None,
        early_exits_BT: NDArray[np.bool_] | None = None,
    ) -> Floats:
        """Returns the losses, and adds the gradient of `weight` times their sum.

        `draw_rates_V` samples the softmax. Or else `soft` makes the gradient that of the cross-entropy with them.
        `early_exits_BT` is as in `ForwardOptions`.
        """
        assert draw_rates_V is None or soft is None, "a sampled softmax may lack the ids of soft targets"
        draw_rates = None if draw_rates_V is None else draw_rates_V.data_ptr()
        temperature = soft.temperature if soft else 1
        batch = self._tiles(rows, training=True, soft=soft, seed=seed, temperature=temperature, draw_rates=draw_rates)
        batch.set_loss_weights(np.full(len(batch.arrays["places"]), weight, np.float32))
        is_needed_N = batch.arrays["targets"] != IGNORE
        if early_exits_BT is not None:
            batch.set_needed(is_needed_N & ~early_exits_BT.reshape(-1)[batch.arrays["places"]])
        elif is_needed_N.sum() < NARROW_BELOW * len(is_needed_N):
            batch.set_needed(is_needed_N)
        program = self._training_program(batch).program
        self._pack(training=True, with_head=draw_rates is None)
        self._run(batch, program, 0, program.length)
        return batch.losses()

    def forward(self, rows: Rows, seed: int = 0, temperature: float = 1.0) -> Floats:
        """Returns the losses, and keeps all activations for `backward`, which must be the next call."""
        batch = self._tiles(rows, training=True, keeps=True, seed=seed, temperature=temperature)
        written = self._training_program(batch)
        self._pack(training=True)
        self._run(batch, written.program, 0, written.forward_length)
        self._unfinished = batch, written
        return batch.losses()

    def backward(self, weights_BT: Floats) -> None:
        """Adds the gradient of the weighted sum of the losses that `forward` returned."""
        batch, written = self._unfinished
        del self._unfinished
        batch.set_loss_weights(weights_BT.reshape(-1)[batch.arrays["places"]].astype(np.float32))
        self._run(batch, written.program, written.forward_length, written.program.length)

    def collect_gradients(self) -> None:
        """Writes all that was added since the last call into the parameters' `grad`."""
        self._library.call("collect_gradients", *self._trained, self._threads)
