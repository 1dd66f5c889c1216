"""Checkpoints: one safetensors file each, with its checksum in its name, so one rename commits both.

A checkpoint holds the weights, the optimiser state and the `History`. The learning rate, the position in the data and
the random state need no saving, as they are functions of the seed, the step and `History.plans`.
"""

import json
import logging
import signal
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from pipeline.devices.distributed import ONE_PROCESS, Distributed
from pipeline.store.atomic import read_json, remove, replacing, sync, write_json
from pipeline.store.entries import RUN_NOTE, STATE, has_valid_checksum, run_note
from pipeline.store.hashing import hash_file
from pipeline.store.manifests import FORMAT_VERSION, check_version

KEYED = False

log = logging.getLogger(__name__)

KEPT = 2
ORIGIN = "origin.safetensors"
STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


@dataclass
class History:
    """The trainer's own state."""

    step: int = 0
    seconds: float = 0.0
    records: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] = field(default_factory=dict)
    """The record of the best validation so far."""
    plans: list[tuple[int, int]] = field(default_factory=list)
    """The plans of `StepBudget`, once a time budget has changed them."""
    best_weights: dict[str, Tensor] = field(default_factory=dict)


@dataclass(frozen=True)
class RunNote:
    """What `continue_from` must know of a run besides its checkpoint. It is stored next to the checkpoint."""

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
    trained_token_ids: list[int] | None = None
    """See `token_rows.py`. None in a note from before release 0.3.0."""
    induction_head: bool = False

    @classmethod
    def beside(cls, checkpoint: Path) -> "RunNote":
        return cls(**read_json(run_note(checkpoint)))


class Checkpoints:
    """The checkpoints of one run. Only the main process writes them, and all processes read them."""

    def __init__(
        self, folder: Path, distributed: Distributed = ONE_PROCESS, note: Callable[[], RunNote] | None = None
    ) -> None:
        self._note = lambda: asdict(note()) if note else {}
        self._folder = folder
        self._best_file = folder.parent / "best.safetensors"
        self._distributed = distributed

    def save_best(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Writes the best weights so far, and returns them mapped from that file, so that they take no memory."""
        if not self._distributed.is_main:
            return {}
        self._folder.mkdir(parents=True, exist_ok=True)
        remove(self._best_file)  # Tensors that are mapped from the old file must keep their values.
        save_file(dict(weights), self._best_file)
        return self.load_best()

    def load_best(self) -> dict[str, Tensor]:
        return load_file(self._best_file)

    def _newest_first(self) -> list[Path]:
        return sorted(self._folder.glob("step-*.safetensors"), reverse=True)

    def save(self, history: History, state: Mapping[str, Tensor]) -> None:
        if self._distributed.is_main:
            write_json(self._folder.with_name(RUN_NOTE), self._note())
            _write(self._folder, history, state)
            for old in self._newest_first()[KEPT:]:
                remove(old)

    def save_before_decay(self, history: History, state: Mapping[str, Tensor]) -> None:
        """Saves the one checkpoint that outlives the run, for `continue_from`. It leaves out the best weights."""
        if self._distributed.is_main:
            with replacing(self._folder.with_name(STATE)) as scratch:
                _write(scratch, replace(history, best_weights={}), state)
                write_json(scratch / RUN_NOTE, self._note())

    def origin(self) -> tuple[History, dict[str, Tensor]] | None:
        """The checkpoint of another run that this one continues from."""
        path = self._folder.with_name(ORIGIN)
        return read_checkpoint(path) if self._distributed.broadcast(path.exists()) else None

    def latest(self) -> tuple[History, dict[str, Tensor]] | None:
        name = self._distributed.broadcast(self._newest_sound() if self._distributed.is_main else None)
        return read_checkpoint(self._folder / name) if name else None

    def _newest_sound(self) -> str | None:
        for leftover in self._folder.glob("*tmp*"):  # Left by a save that was killed.
            remove(leftover)
        for path in self._newest_first():
            if has_valid_checksum(path):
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
    """Reads only the history, and leaves its `best_weights` empty."""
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


@contextmanager
def stop_requests() -> Iterator[list[str]]:
    """Defers `STOP_SIGNALS`, so that the step can finish and be saved. Yields a list that collects their names."""
    received: list[str] = []

    def note(number: int, frame: object) -> None:
        received.append(signal.Signals(number).name)

    earlier = {number: signal.signal(number, note) for number in STOP_SIGNALS}
    try:
        yield received
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
