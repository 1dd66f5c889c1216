"""Checkpoints: one safetensors file each, with its checksum in its name, so one rename commits both.

The schedule, the data position and the random state are all functions of the seed, the step and the plans.
"""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.devices.distributed import ONE_PROCESS, Distributed
from pipeline.store.atomic import read_json, remove, replacing, sync, write_json
from pipeline.store.entries import RUN_NOTE, STATE, is_sound, run_note
from pipeline.store.hashing import hash_file
from pipeline.store.manifests import FORMAT_VERSION, check_version

KEYED = False

log = logging.getLogger(__name__)

KEPT = 2
ORIGIN = "origin.safetensors"


@dataclass
class History:
    """All that the loop itself remembers."""

    step: int = 0
    seconds: float = 0.0
    records: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] = field(default_factory=dict)
    """The record with the lowest validation loss."""
    plans: list[tuple[int, int]] = field(default_factory=list)
    """Those of `StepBudget`, once a time budget has changed them."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class RunNote:
    """What a later run must know beside a checkpoint."""

    steps: int
    parameters: int
    model: dict[str, Any]
    global_batch: int
    order_seed: int
    epoch_rows: int
    row_tokens: int
    origin: tuple[int, int, int]
    count_init: bool
    eval_tokens: int
    schedule: dict[str, Any]

    @classmethod
    def beside(cls, checkpoint: Path) -> "RunNote":
        return cls(**read_json(run_note(checkpoint)))


class Checkpoints:
    """Only the main process writes, and all read."""

    def __init__(
        self, folder: Path, distributed: Distributed = ONE_PROCESS, note: Callable[[], RunNote] | None = None
    ) -> None:
        """`note` gives what another run must know, to go on from one of them."""
        self._note = lambda: asdict(note()) if note else {}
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
        if self._distributed.is_main:
            write_json(self._folder.with_name(RUN_NOTE), self._note())
            _write(self._folder, history, state)
            for old in self._newest_first()[KEPT:]:
                remove(old)

    def keep(self, history: History, state: Mapping[str, Tensor]) -> None:
        """The one state that outlasts the run. It does without the best weights."""
        if self._distributed.is_main:
            with replacing(self._folder.with_name(STATE)) as scratch:
                _write(scratch, replace(history, best_weights={}), state)
                write_json(scratch / RUN_NOTE, self._note())

    def origin(self) -> tuple[History, dict[str, Tensor]] | None:
        """The checkpoint of another run that this one goes on from."""
        path = self._folder.with_name(ORIGIN)
        return read_checkpoint(path) if self._distributed.broadcast(path.exists()) else None

    def latest(self) -> tuple[History, dict[str, Tensor]] | None:
        name = self._distributed.broadcast(self._newest_sound() if self._distributed.is_main else None)
        return read_checkpoint(self._folder / name) if name else None

    def _newest_sound(self) -> str | None:
        for leftover in self._folder.glob("*tmp*"):  # Of a save that was killed.
            remove(leftover)
        for path in self._newest_first():
            if is_sound(path):
                return path.name
            log.warning("Warning: the checkpoint %s is damaged, so the one before it is used, or else step 0", path)
            remove(path)
        return None


def _write(folder: Path, history: History, state: Mapping[str, Tensor]) -> None:
    facts = {"format_version": FORMAT_VERSION} | {k: v for k, v in vars(history).items() if k != "best_weights"}
    tensors = {f"state/{name}": tensor for name, tensor in state.items()}
    tensors |= {f"best/{name}": tensor for name, tensor in history.best_weights.items()}
    tensors["history"] = torch.frombuffer(bytearray(json.dumps(facts).encode()), dtype=torch.uint8)
    folder.mkdir(parents=True, exist_ok=True)
    scratch = folder / "saving.tmp"
    try:
        save_file(tensors, scratch)
        sync(scratch)
        scratch.replace(folder / f"step-{history.step:09d}-{hash_file(scratch)[:32]}.safetensors")
    finally:
        remove(scratch)


def read_history(path: Path) -> History:
    """Without the best weights."""
    with safe_open(path, "np") as file:
        facts = json.loads(file.get_tensor("history").tobytes())
    check_version(facts, path)
    del facts["format_version"]
    return History(**facts)


def read_checkpoint(path: Path) -> tuple[History, dict[str, Tensor]]:
    tensors = load_file(path)

    def under(prefix: str) -> dict[str, Tensor]:
        return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}

    return replace(read_history(path), best_weights=under("best/")), under("state/")
