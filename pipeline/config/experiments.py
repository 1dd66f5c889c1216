"""Expands `experiments:`, `sweep:` and the target `smoke` into the whole config of each variant."""

import itertools
import re
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from pipeline.config.base import flattened, merged, nested
from pipeline.config.data import as_list
from pipeline.config.data_roles import SOURCE_KEYS
from pipeline.config.loading import WHOLE_VALUES, RawConfig
from pipeline.config.urls import without_secrets
from pipeline.errors import UserError

KEYED = False

BASE = "base"
SHARED_KEYS = ("experiments", "sweep", "report", "cluster", "keep", "trust_remote_code", "custom", "smoke")
MOST_VARIANTS = 1000


@dataclass(frozen=True)
class Experiment:
    name: str
    raw: RawConfig
    changes: dict[str, Any]
    """How it differs from the base config, by dotted key."""


def _word(value: Any) -> str:
    if isinstance(value, dict | list):
        return "-".join(map(_word, value.values() if isinstance(value, dict) else value))
    text = without_secrets(str(value))
    if text.startswith(("/", "~")):  # A run's name is in the report, which shows no path of this machine.
        text = "/".join(PurePath(text).parts[1:][-2:])
    return re.sub(r"[^A-Za-z0-9.]+", "-", text.lower().replace("+", "")).strip("-.")[-40:]


def _grid(raw: RawConfig) -> dict[str, RawConfig]:
    """Each combination of the sweep by its name, such as `lr-0.01_seed-1`. Its keys are dotted."""
    axes = _axes(raw.values.get("sweep") or {})
    for key, values in axes.items():
        if not isinstance(values, list) or not values:
            raise UserError(f"{raw.place(f'sweep.{key}')}: sweep.{key}: expected a list of values, found {values!r}")
    ends = [key.rpartition(".")[2] for key in axes]
    labels = [end if ends.count(end) == 1 else key for key, end in zip(axes, ends, strict=True)]
    places = {key: raw.place(f"sweep.{key}") for key in axes}
    points: dict[str, RawConfig] = {}
    for values in itertools.product(*axes.values()):
        name = "_".join(f"{_word(label)}-{_word(value)}" for label, value in zip(labels, values, strict=True))
        if name in points or len(points) == MOST_VARIANTS:
            problem = f"two combinations would be called {name}" if name in points else f"has over {MOST_VARIANTS} runs"
            raise UserError(f"{raw.place('sweep')}: sweep: {problem}")
        points[name] = RawConfig(dict(zip(axes, values, strict=True)), places)
    return points


def _axes(sweep: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """A sweep may nest its keys, or join them with dots."""
    axes: dict[str, Any] = {}
    for key, value in sweep.items():
        axes |= _axes(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return axes


def _entries(raw: RawConfig) -> dict[str, RawConfig]:
    entries = {}
    for key, changes in (raw.values.get("experiments") or {}).items():
        name = str(key)
        prefix = f"experiments.{key}."
        if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name) or name == BASE:
            raise UserError(
                f"{raw.place(prefix[:-1])}: experiments: '{name}' cannot name a folder here. "
                f"Use letters, digits, '-', '_' and '.', and not '{BASE}'."
            )
        places = {key.removeprefix(prefix): place for key, place in raw.places.items() if key.startswith(prefix)}
        entries[name] = RawConfig({str(key): value for key, value in (changes or {}).items()}, places)
    return entries


def _capped(sources: Any, most: int) -> list[dict[str, Any]]:
    sections = [source if isinstance(source, dict) else {"path": source} for source in as_list(sources)]
    return [source | {"max_documents": min(most, int(source.get("max_documents") or most))} for source in sections]


def smoke(raw: RawConfig) -> RawConfig:
    """The same config with two steps per stage, and few scores."""
    config = raw.validate()
    stage = {"steps": 2, "grad_accum": 1, "warmup": 0, "eval_tokens": 1024, "snapshots": [], "compile": False}
    stage |= {"must_improve": False, "replans": [], "continue_from": None, "keep_state": False}
    if config.smoke.rows:
        stage["batch_size"] = config.smoke.rows
    changes: dict[str, Any] = dict.fromkeys(config.stages, stage)
    changes["eval"] = {
        "max_documents": 2,
        "max_chats": 2,
        "max_problems": 2,
        "max_tokens": 8,
        "models": [],
        "task_limit": 2,
    }
    if config.model.size == "auto":
        changes["model"] = raw.values["model"] | {"arch": config.model.arch, "size": None}
    if config.smoke.device:
        device = "jax:cpu" if config.device.startswith("jax:") else "cpu"
        changes |= {"device": device, "processes": 1, "nodes": 1, "sharding": "ddp"}
    if most := config.smoke.documents:
        lists = [name for name in SOURCE_KEYS if getattr(config.data, name)]
        changes["data"] = {name: _capped(raw.values["data"][name], most) for name in lists}
    return raw.merged(RawConfig(changes, {}))


def _changed(base: RawConfig, dotted: RawConfig) -> RawConfig:
    """A key such as `rl.reward.number` changes one entry of a value that `rl.reward` would replace whole."""
    entries = {key: value for key, value in dotted.values.items() if set(key.split(".")[:-1]) & set(WHOLE_VALUES)}
    others = {key: value for key, value in dotted.values.items() if key not in entries}
    changed = base.merged(RawConfig(nested(others), dotted.places))
    return RawConfig(merged(changed.values, nested(entries)), changed.places)


def expand(raw: RawConfig) -> list[Experiment]:
    """A sweep applies to the base and to each experiment."""
    base = RawConfig({key: value for key, value in raw.values.items() if key not in SHARED_KEYS[:2]}, raw.places)
    found: dict[str, Experiment] = {}
    for (entry, own), (point, swept) in itertools.product(
        ({"": RawConfig({}, {})} | _entries(raw)).items(), _grid(raw).items()
    ):
        name = "_".join(filter(None, (entry, point)))
        changes = _changed(_changed(RawConfig({}, {}), own), swept)
        for key in set(changes.values) & set(SHARED_KEYS):
            raise UserError(f"{changes.place(key)}: {key}: holds for all runs, so '{name}' cannot change it")
        if name.lower() in map(str.lower, found):
            raise UserError(f"{raw.place('experiments')}: experiments: two runs would share the folder {name}")
        if name:
            found[name] = Experiment(name, _changed(_changed(base, own), swept), flattened(changes.values))
    return list(found.values())
