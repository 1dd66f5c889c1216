"""The cache of the native forward pass. It is a tree, in which each token knows the one before it."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.models.flat_batch import Array

FIRST_CAPACITY = 256


class Slots:
    """The keys and values of tokens, in the order in which they were computed. Nothing is ever overwritten."""

    def __init__(self, planes: int, plane_size: int) -> None:
        self.count = 0
        self.tokens = np.empty(0, np.int64)
        self.parents = np.empty(0, np.int64)
        """The slot of the token before each, or −1."""
        self.memory = torch.empty(planes, 0, plane_size)

    def append(self, tokens: Array, parents: Array) -> int:
        """Returns the first of the new slots."""
        first = self.count
        self.count += len(tokens)
        if self.count > len(self.parents):
            capacity = max(FIRST_CAPACITY, 2 * self.count) | 1  # Planes a power of two apart would share cache sets.
            self.tokens = np.resize(self.tokens, capacity)
            self.parents = np.resize(self.parents, capacity)
            grown = torch.empty(len(self.memory), capacity, self.memory.shape[2])
            grown[:, :first] = self.memory[:, :first]
            self.memory = grown
        self.tokens[first : self.count] = tokens
        self.parents[first : self.count] = parents
        return first

    def path_to(self, slot: int) -> Array:
        """The slots of the sequence that ends in this one."""
        path = []
        while slot >= 0:
            path.append(slot)
            slot = int(self.parents[slot])
        return np.array(path[::-1], dtype=np.int64)


@dataclass
class NativeCache:
    """A row is its last slot and its recurrent states. So rows that fork, or that share a prefix, share its slots."""

    slots: Slots
    padding_B: Array
    """Of the first tokens that it is given."""
    last_slots_B: Array | None = None
    lengths_B: Array | None = None
    states_BS: Tensor = field(default_factory=lambda: torch.empty(0, 0))

    def __deepcopy__(self, _: Any) -> "NativeCache":
        return replace(self, states_BS=self.states_BS.clone())

    def keep_rows(self, rows: Array) -> None:
        assert self.last_slots_B is not None and self.lengths_B is not None, "the prompts have been read"
        self.last_slots_B = self.last_slots_B[rows]
        self.lengths_B = self.lengths_B[rows]
        self.states_BS = self.states_BS[rows]

    def add_rows(self, other: "NativeCache") -> None:
        """Appends the rows of a cache that has the same `slots`."""
        assert other.last_slots_B is not None and other.lengths_B is not None, "its prompts have been read"
        if self.last_slots_B is None or self.lengths_B is None:
            self.last_slots_B = other.last_slots_B
            self.lengths_B = other.lengths_B
            self.states_BS = other.states_BS
        else:
            self.last_slots_B = np.append(self.last_slots_B, other.last_slots_B)
            self.lengths_B = np.append(self.lengths_B, other.lengths_B)
            self.states_BS = torch.cat([self.states_BS, other.states_BS])

    def take_prefix(self, earlier: "NativeCache", tokens: Array) -> int:
        """Copies as many of these tokens as the one row of an earlier cache begins with. Returns their number."""
        if earlier.last_slots_B is None:
            return 0
        path = earlier.slots.path_to(int(earlier.last_slots_B[0]))[: len(tokens)]
        count = int(np.append(earlier.slots.tokens[path] != tokens[: len(path)], True).argmax())
        if count:
            self.slots.append(tokens[:count], np.arange(count) - 1)
            self.slots.memory[:, :count] = earlier.slots.memory[:, torch.from_numpy(path[:count])]
            self.last_slots_B = np.array([count - 1])
            self.lengths_B = np.array([count])
            self.states_BS = earlier.states_BS
        return count
