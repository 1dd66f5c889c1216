"""The native forward pass with a key-value cache. The decoding loop runs it in place of a model that has a `Network`.

It reads the model's own tensors, so it follows them as they are trained. Only integer products use a copy.
"""

import copy
import ctypes
import logging
import weakref
from ctypes import c_int32, c_void_p
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from pipeline.config.model import ModelSettings
from pipeline.devices.native.library import Library, load_library
from pipeline.errors import UnavailableError
from pipeline.models.base import LanguageModel
from pipeline.models.flat_batch import Array, FlatBatch, Sequences
from pipeline.models.native.cache import NativeCache, Slots
from pipeline.models.native.kernels import DECODING_SOURCE, KernelSet
from pipeline.models.native.network import Network
from pipeline.models.native.program import Needs, Program, Purpose, padded, require
from pipeline.models.native.step import check_token_ids
from pipeline.models.native.trial import is_close, network_of
from pipeline.models.native.weights import Matmul, Weights
from pipeline.models.trials import TRIAL_IDS

log = logging.getLogger(__name__)

LONGEST_TRIAL = 1024
TRIAL_FLOPS = 4e9


class _Pass(ctypes.Structure):
    """It mirrors kernels/pass.h."""

    _fields_ = [
        *((name, c_void_p) for name in ("ids", "positions", "slots", "rows", "parents", "cos_sin")),
        *((name, c_void_p) for name in ("cache", "states", "hidden", "logits")),
        *((name, c_int32) for name in ("size", "capacity", "plane_size", "state_size", "threads")),
    ]


class NativeForward:
    """It has the methods of a `LanguageModel` that decoding calls."""

    device = torch.device("cpu")
    is_final = False
    """As in `decode_in`. A prompt then starts from what it has in common with the last sequence, as in a chat."""

    def __init__(self, network: Network, settings: ModelSettings, library: Library, matmul: Matmul) -> None:
        self.settings = settings
        self._network = network
        self._library = library
        self._weights = weights = Weights(KernelSet(library, is_decoding=True), matmul, threads=torch.get_num_threads())
        self._cos_sin = network.cos_sin(1)
        self._plane_size = 2 * padded(2 * self._cos_sin.shape[1])
        self._bodies: dict[int | None, tuple[Program, Needs]] = {}
        self._body, self._needs = self._written(None)
        self._last_cache = self.new_cache()

        table = network.heads[0].table
        head = network.writer(weights, Purpose(decoding=True))
        trained_logits = head.new(len(table.trained_ids))
        head.call(
            "head", trained_logits, weight=weights.matrix([table.weight]), trained_rows=weights.trained_rows(table)
        )
        self._head = head.finish()
        self._head_shape = (table.weight.columns, table.weight.rows)
        weights.round_ternary()

    def _written(self, loops: int | None) -> tuple[Program, Needs]:
        if loops not in self._bodies:
            body = self._network.writer(self._weights, Purpose(decoding=True, loops=loops))
            hidden = self._network.hidden_states(body)
            require(hidden.size == self._network.heads[0].table.weight.columns, "head")
            body.call("write_hidden", hidden.value)
            self._bodies[loops] = body.finish(), body.needs
        return self._bodies[loops]

    def follow_weights(self) -> None:
        """Brings the codes of ternary matrices up to date, unless the weights are final."""
        if not self.is_final:
            self._weights.round_ternary()

    def with_loops(self, loops: int) -> Self:
        """As in `Looped`."""
        other = copy.copy(self)
        other._body, other._needs = self._written(loops)
        other.is_final = False
        return other

    @property
    def cache_bytes_per_token(self) -> int:
        return 4 * max(1, self._needs.planes) * self._plane_size

    @property
    def cache_bytes_per_row(self) -> int:
        return 4 * self._needs.state_size

    def new_cache(self) -> NativeCache:
        return self.padded_cache(torch.zeros(1, dtype=torch.int64))

    def padded_cache(self, padding_B: Tensor) -> NativeCache:
        return NativeCache(Slots(self._needs.planes, self._plane_size), padding_B.numpy())

    def keep_rows(self, cache: NativeCache, rows: Tensor) -> None:
        cache.keep_rows(rows.numpy())

    def prefill(self, prompt_BT: Tensor) -> tuple[NativeCache, Tensor, dict[str, float]]:
        cache = self.new_cache()
        if self._needs.state_size or not self.is_final:
            return cache, prompt_BT, {}
        known = cache.take_prefix(self._last_cache, prompt_BT[0, :-1].numpy())
        self._last_cache = cache
        return cache, prompt_BT[:, known:], {}

    def states(self, tokens_BT: Tensor, cache: NativeCache) -> Tensor:
        if cache.last_slots_B is None or cache.lengths_B is None:
            return self._read_prompts(tokens_BT.numpy(), cache)
        rows, length = tokens_BT.shape
        slots_BT = np.arange(cache.slots.count, cache.slots.count + rows * length).reshape(rows, length)
        parents_BT = slots_BT - 1
        parents_BT[:, 0] = cache.last_slots_B
        positions_BT = cache.lengths_B[:, None] + np.arange(length)
        rows_N = np.arange(rows).repeat(length)
        states_ND = self._run(tokens_BT.numpy().ravel(), positions_BT.ravel(), parents_BT.ravel(), rows_N, cache)
        cache.last_slots_B = slots_BT[:, -1]
        cache.lengths_B = cache.lengths_B + length
        return states_ND.view(rows, length, -1)

    def _read_prompts(self, tokens_BT: Array, cache: NativeCache) -> Tensor:
        """It computes each prefix that they share only once, unless each row needs a recurrent state of its own."""
        rows, length = tokens_BT.shape
        lengths_B = length - cache.padding_B
        starts_B = length * np.arange(rows) + cache.padding_B
        shareable_B = lengths_B * (not self._needs.state_size)
        flat = FlatBatch(Sequences.sorted_by_prefix(tokens_BT, starts_B, lengths_B, shareable_B), tokens_BT.size)
        indices_BT = flat.indices.reshape(rows, length)
        first = cache.slots.count
        parents = np.where(flat.parents < 0, -1, first + flat.parents)
        cache.states_BS = torch.empty(rows, self._needs.state_size)
        states_ND = self._run(tokens_BT.ravel()[flat.places], flat.positions, parents, flat.places // length, cache)
        cache.last_slots_B = first + indices_BT[:, -1]
        cache.lengths_B = lengths_B
        return states_ND[torch.from_numpy(indices_BT)]

    def _cos_sin_for(self, length: int) -> Tensor:
        """A row that has ended may stay in its batch past the model's last position, where any angles will do."""
        if length > len(self._cos_sin):
            table = self._network.cos_sin(2 * length)
            self._cos_sin = torch.cat([table, table.new_zeros(max(0, 2 * length - len(table)), *table.shape[1:])])
        return self._cos_sin

    def _run(self, tokens: Array, positions: Array, parents: Array, rows: Array, cache: NativeCache) -> Tensor:
        """Adds tokens to the cache. A network with segments takes those of one segment at a time."""
        tokens = tokens.astype(np.int64, copy=False)
        check_token_ids(tokens, self._needs.id_limits[0])
        slots = cache.slots.append(tokens, parents) + np.arange(len(tokens))
        if not self._needs.segment_length or len(tokens) == len(cache.states_BS):
            return self._run_pass(tokens, positions, slots, rows, cache)
        states_ND = torch.empty(len(tokens), self._head_shape[0])
        segments = positions // self._needs.segment_length
        for segment in np.unique(segments):
            own = np.flatnonzero(segments == segment)
            states_ND[own] = self._run_pass(tokens[own], positions[own], slots[own], rows[own], cache)
        return states_ND

    def _run_pass(self, tokens: Array, positions: Array, slots: Array, rows: Array, cache: NativeCache) -> Tensor:
        states_ND = torch.empty(len(tokens), self._head_shape[0])
        work = _Pass(
            ids=tokens.ctypes.data,
            positions=positions.ctypes.data,
            slots=slots.ctypes.data,
            rows=rows.ctypes.data,
            parents=cache.slots.parents.ctypes.data,
            cos_sin=self._cos_sin_for(int(positions.max()) + 1).data_ptr(),
            cache=cache.slots.memory.data_ptr(),
            states=cache.states_BS.data_ptr(),
            hidden=states_ND.data_ptr(),
            size=len(tokens),
            capacity=len(cache.slots.parents),
            plane_size=self._plane_size,
            state_size=self._needs.state_size,
            threads=torch.get_num_threads(),
        )
        self._library.call("run_pass", ctypes.byref(self._body), ctypes.byref(work), *self._head_shape)
        return states_ND

    def state_logits(self, states_BD: Tensor) -> Tensor:
        states_BD = states_BD.contiguous()
        logits_BV = torch.empty(len(states_BD), self._head_shape[1])
        work = _Pass(
            hidden=states_BD.data_ptr(),
            logits=logits_BV.data_ptr(),
            size=len(states_BD),
            threads=torch.get_num_threads(),
        )
        self._library.call("run_pass", ctypes.byref(self._head), ctypes.byref(work), *self._head_shape)
        cap = self._network.heads[0].soft_cap
        return logits_BV.div_(cap).tanh_().mul_(cap) if cap else logits_BV


@torch.no_grad()
def _check(model: LanguageModel, network: Network, library: Library) -> None:
    """The network would not follow an edit to the model's Python code, so its logits are compared with the model's."""
    affordable = int(TRIAL_FLOPS / 2 / model.parameter_counts()["parameters"])
    length = min(network.trial_length or max(8, affordable), LONGEST_TRIAL, model.settings.max_seq_len)
    token_ids = min(TRIAL_IDS, network.heads[0].table.weight.rows)
    tokens_1T = torch.randint(token_ids, (1, length), generator=torch.Generator().manual_seed(0))
    forward = NativeForward(network, model.settings, library, Matmul())
    found = forward.state_logits(forward.states(tokens_1T, forward.new_cache())[:, -1])
    with torch.autocast("cpu", enabled=False):
        expected = model.state_logits(model.states(tokens_1T, model.new_cache())[:, -1])
    if not is_close(found, expected):
        raise UnavailableError("the model's code was changed, and computes something else than the native kernels")


@dataclass
class _Choice:
    matmul: Matmul | None
    is_final: bool = False
    addresses: tuple[int, ...] = ()
    """Of the weights for which `forward` was built."""
    forward: NativeForward | None = None


_CHOICES: weakref.WeakKeyDictionary[LanguageModel, _Choice] = weakref.WeakKeyDictionary()


def decode_in(model: LanguageModel, matmul: Matmul | None, *, is_final: bool = False) -> None:
    """Sets the numbers in which this model decodes. The default is float32. None leaves the model to PyTorch.

    `is_final` promises that its weights won't change, so that keys and values can be kept from one prompt to the next.
    """
    if model not in _CHOICES or _CHOICES[model].matmul != matmul:
        _CHOICES[model] = _Choice(matmul)
    _CHOICES[model].is_final = is_final


def build_forward(model: LanguageModel, matmul: Matmul) -> NativeForward:
    """Raises `UnavailableError` with the reason if this model or this machine cannot decode natively."""
    network = network_of(model)
    own_decoding = (
        getattr(type(model), name) is not getattr(LanguageModel, name) for name in ("prefill", "next_tokens")
    )
    if any(own_decoding) or network.ids_and_targets:
        raise UnavailableError(f"{model.settings.arch} models decode in a way of their own")
    library = load_library([DECODING_SOURCE])
    if network.trial_length != 0:
        _check(model, network, library)
    return NativeForward(network, model.settings, library, matmul)


def native_forward(model: LanguageModel) -> NativeForward | None:
    """The model's native forward pass, or None if it must decode in PyTorch."""
    choice = _CHOICES.setdefault(model, _Choice(Matmul()))
    if not (choice.matmul and model.device.type == "cpu") or model.training:
        return None
    addresses = tuple(weight.data_ptr() for weight in model.parameters())
    if addresses != choice.addresses:
        choice.addresses = addresses
        try:
            choice.forward = build_forward(model, choice.matmul)
        except UnavailableError as error:
            choice.forward = None
            level = logging.WARNING if choice.matmul.int8 else logging.DEBUG
            log.log(level, f"decoding runs in PyTorch and in floats, because {error}")
    if choice.forward:
        choice.forward.settings = model.settings
        choice.forward.is_final = choice.is_final
    return choice.forward
