"""The native forward pass with a key-value cache. The decoding loop runs it in place of a model that has a `Network`.

It reads the model's own tensors, so it follows them as they are trained. Only 8-bit products use a copy.
"""

import ctypes
import logging
import weakref
from ctypes import c_int32, c_void_p
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pipeline.config.model import ModelSettings
from pipeline.devices.native.library import Library, load_library
from pipeline.errors import UnavailableError
from pipeline.models.base import LanguageModel
from pipeline.models.flat_batch import Array, FlatBatch, Sequences
from pipeline.models.native.cache import NativeCache, Slots
from pipeline.models.native.kernels import DECODING_SOURCE
from pipeline.models.native.operations import Attention, Network
from pipeline.models.native.program import ProgramWriter
from pipeline.models.native.step import check_token_ids
from pipeline.models.native.trial import is_close, network_of
from pipeline.models.native.weights import Matmul, Weights
from pipeline.models.trials import TRIAL_IDS

log = logging.getLogger(__name__)

HEAD_ALIGNMENT = 32
LONGEST_TRIAL = 1024
TRIAL_FLOPS = 4e9


class _Pass(ctypes.Structure):
    """It mirrors kernels/decoding.cpp."""

    _fields_ = [
        *((name, c_void_p) for name in ("tokens", "positions", "parents", "cos_sin", "cache", "states", "logits")),
        *((name, c_int32) for name in ("first_slot", "size", "capacity", "threads")),
    ]


class NativeForward:
    """It has the methods of a `LanguageModel` that decoding calls."""

    device = torch.device("cpu")
    reuses_last_prompt = False
    """Whether a prompt starts from what it has in common with the last sequence, as each turn of a chat does."""

    def __init__(self, network: Network, settings: ModelSettings, library: Library, matmul: Matmul) -> None:
        self.settings = settings
        self._network = network
        self._library = library
        self._weights = weights = Weights(library, matmul, threads=torch.get_num_threads())
        attentions = [one for one in network.flat() if isinstance(one, Attention)]
        if len({(one.kv_heads, one.head_dim) for one in attentions}) != 1:
            raise UnavailableError("the model's layers differ in their heads")
        head_dim = attentions[0].head_dim
        self._cache_shape = (len(attentions) * attentions[0].kv_heads, 2 * (head_dim + -head_dim % HEAD_ALIGNMENT))
        self._cos_sin = network.cos_sin(1)
        self._last_cache = self.new_cache()

        body = ProgramWriter(weights)
        body.call("write_states", network.hidden_states(body)[0])
        self._body = body.finish()
        head = ProgramWriter(weights)
        matrix = weights.matrix([network.head.weight])
        trained_logits = head.new(len(network.head.trained_ids))
        head.call("head", trained_logits, weight=matrix, trained_rows=weights.trained_rows(network.head))
        self._head = head.finish()
        self._head_shape = (network.head.weight.columns, network.head.weight.rows)

    @property
    def cache_bytes_per_token(self) -> int:
        return 4 * self._cache_shape[0] * self._cache_shape[1]

    def new_cache(self) -> NativeCache:
        return self.padded_cache(torch.zeros(1, dtype=torch.int64))

    def padded_cache(self, padding_B: Tensor) -> NativeCache:
        return NativeCache(Slots(*self._cache_shape), padding_B.numpy())

    def keep_rows(self, cache: NativeCache, rows: Tensor) -> None:
        assert cache.last_slots_B is not None and cache.lengths_B is not None, "the prompts have been read"
        cache.last_slots_B = cache.last_slots_B[rows.numpy()]
        cache.lengths_B = cache.lengths_B[rows.numpy()]

    def prefill(self, prompt_BT: Tensor) -> tuple[NativeCache, Tensor, dict[str, float]]:
        cache = self.new_cache()
        if not self.reuses_last_prompt:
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
        states_ND = self._run(tokens_BT.numpy().ravel(), positions_BT.ravel(), parents_BT.ravel(), cache.slots)
        cache.last_slots_B = slots_BT[:, -1]
        cache.lengths_B = cache.lengths_B + length
        return states_ND.view(rows, length, -1)

    def _read_prompts(self, tokens_BT: Array, cache: NativeCache) -> Tensor:
        """It computes each prefix that they share only once."""
        rows, length = tokens_BT.shape
        lengths_B = length - cache.padding_B
        starts_B = length * np.arange(rows) + cache.padding_B
        flat = FlatBatch(Sequences.sorted_by_prefix(tokens_BT, starts_B, lengths_B, lengths_B), tokens_BT.size)
        indices_BT = flat.indices.reshape(rows, length)
        first = cache.slots.count
        parents = np.where(flat.positions > 0, first + flat.indices[flat.places - 1], -1)
        states_ND = self._run(tokens_BT.ravel()[flat.places], flat.positions, parents, cache.slots)
        cache.last_slots_B = first + indices_BT[:, -1]
        cache.lengths_B = lengths_B
        return states_ND[torch.from_numpy(indices_BT)]

    def _cos_sin_for(self, length: int) -> Tensor:
        """A row that has ended may stay in its batch past the model's last position, where any angles will do."""
        if length > len(self._cos_sin):
            table = self._network.cos_sin(2 * length)
            self._cos_sin = torch.cat([table, table.new_zeros(max(0, 2 * length - len(table)), *table.shape[1:])])
        return self._cos_sin

    def _run(self, tokens: Array, positions: Array, parents: Array, slots: Slots) -> Tensor:
        tokens = tokens.astype(np.int64, copy=False)
        check_token_ids(tokens, self._network.embedding.weight.rows)
        first_slot = slots.append(tokens, parents)
        states_ND = torch.empty(len(tokens), self._head_shape[0])
        work = _Pass(
            tokens=tokens.ctypes.data,
            positions=positions.ctypes.data,
            parents=slots.parents.ctypes.data,
            cos_sin=self._cos_sin_for(int(positions.max()) + 1).data_ptr(),
            cache=slots.memory.data_ptr(),
            states=states_ND.data_ptr(),
            first_slot=first_slot,
            size=len(tokens),
            capacity=len(slots.parents),
            threads=torch.get_num_threads(),
        )
        self._library.call("run_pass", ctypes.byref(self._body), ctypes.byref(work), *self._head_shape)
        return states_ND

    def state_logits(self, states_BD: Tensor) -> Tensor:
        states_BD = states_BD.contiguous()
        logits_BV = torch.empty(len(states_BD), self._head_shape[1])
        work = _Pass(
            states=states_BD.data_ptr(),
            logits=logits_BV.data_ptr(),
            size=len(states_BD),
            threads=torch.get_num_threads(),
        )
        self._library.call("run_pass", ctypes.byref(self._head), ctypes.byref(work), *self._head_shape)
        return logits_BV


@torch.no_grad()
def _check(model: LanguageModel, network: Network, library: Library) -> None:
    """The network would not follow an edit to the model's Python code, so its logits are compared with the model's."""
    affordable = int(TRIAL_FLOPS / 2 / model.parameter_counts()["parameters"])
    length = min(network.trial_length or max(8, affordable), LONGEST_TRIAL, model.settings.max_seq_len)
    token_ids = min(TRIAL_IDS, network.embedding.weight.rows)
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
    if any(own_decoding):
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
        choice.forward.reuses_last_prompt = choice.is_final
    return choice.forward
