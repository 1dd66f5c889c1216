"""Checkpoints: one safetensors file each, with its checksum in its name, so one rename commits both.

The schedule, the data position and the random state are all functions of the seed, the step and the plans.
"""

import json
import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.devices.distributed import ONE_PROCESS, Distributed
from pipeline.store.atomic import remove, sync
from pipeline.store.hashing import hash_file
from pipeline.store.manifests import FORMAT_VERSION, check_version

KEYED = False

log = logging.getLogger(__name__)

KEPT = 2


@dataclass
class History:
    """All that the loop itself remembers."""

    step: int = 0
    seconds: float = 0.0
    records: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] = field(default_factory=dict)
    """The record with the lowest validation loss."""
    plans: list[tuple[int, int]] = field(default_factory=list)
    """Those of `Pace`, once a time budget has changed them."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)


class Checkpoints:
    """Only the main process writes, and all read."""

    def __init__(self, folder: Path, distributed: Distributed = ONE_PROCESS) -> None:
        self._folder = folder
        self._aside = folder.parent / "best.safetensors"
        self._distributed = distributed

    def set_aside(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A copy that is mapped from the disk, so that the best weights take no memory."""
        if not self._distributed.is_main:
            return {}
        self._folder.mkdir(parents=True, exist_ok=True)
        remove(self._aside)  # The copy before keeps its own bytes.
        save_file(dict(weights), self._aside)
        return self.last_set_aside()

    def last_set_aside(self) -> dict[str, Tensor]:
        return load_file(self._aside)

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-*.safetensors"), reverse=True)

    def save(self, history: History, state: Mapping[str, Tensor]) -> None:
        if not self._distributed.is_main:
            return
        facts = {"format_version": FORMAT_VERSION} | {k: v for k, v in vars(history).items() if k != "best_weights"}
        tensors = {f"state/{name}": tensor for name, tensor in state.items()}
        tensors |= {f"best/{name}": tensor for name, tensor in history.best_weights.items()}
        tensors["history"] = torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8)
        self._folder.mkdir(parents=True, exist_ok=True)
        scratch = self._folder / "saving.tmp"
        try:
            save_file(tensors, scratch)
            sync(scratch)
            scratch.replace(self._folder / f"step-{history.step:09d}-{hash_file(scratch)[:32]}.safetensors")
        finally:
            remove(scratch)
        for old in self._newest_first()[KEPT:]:
            remove(old)

    def latest(self) -> tuple[History, dict[str, Tensor]] | None:
        name = self._distributed.broadcast(self._newest_sound() if self._distributed.is_main else None)
        return read_checkpoint(self._folder / name) if name else None

    def _newest_sound(self) -> str | None:
        for leftover in self._folder.glob("*tmp*"):  # Of a save that was killed.
            remove(leftover)
        for path in self._newest_first():
            if hash_file(path)[:32] == path.stem.rpartition("-")[2]:
                return path.name
            log.warning("Warning: the checkpoint %s is damaged, so the one before it is used, or else step 0", path)
            remove(path)
        return None


def read_checkpoint(path: Path) -> tuple[History, dict[str, Tensor]]:
    tensors = load_file(path)
    facts = json.loads(tensors["history"].numpy().tobytes())
    check_version(facts, path)
    del facts["format_version"]

    def under(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    return History(**facts, best_weights=under("best/")), under("state/")
