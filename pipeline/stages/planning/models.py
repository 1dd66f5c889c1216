"""Where the models of a run come from, and what a job that loads one needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipeline.config.foreign import ADAPTER_CONFIG, adapter_base, is_adapter, layout_of
from pipeline.config.jobs import RowLimitSettings
from pipeline.config.keys import split_values
from pipeline.config.model import ModelSettings
from pipeline.config.own_code import SAVED_CODE
from pipeline.config.setup import Setup
from pipeline.config.training_stages import STAGES, TRAINING_STAGES
from pipeline.data.sources.listing import visible_files
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.store.jobs import STORE, Job, Ref
from pipeline.store.publishing import Part

START = "start"
"""The name of the model that `init` names, among the names of the stages' models."""
TOKENIZER_STAGES = ("tokenizer", "fetch_tokenizer")
MODEL_STAGES = ("adopt", *STAGES)


def parent_stages(stage: str) -> tuple[str, ...]:
    """The stages that can make the model which a training stage starts from. `adopt` imports an `init` model."""
    return ("adopt", *TRAINING_STAGES[stage].predecessors)


def model_folder(setup: Setup, name: str, *, whole: bool = True) -> list[str]:
    """The folder and its files, for a `Result`. Only a `whole` one is sure to have `model.safetensors`."""
    weights = ["model.safetensors"] * whole
    files = ("config.json", "generation_config.json", *weights, "README.md", *setup.tokenizer.files)
    return [f"{name}/", *(f"{name}/{file}" for file in files)]


def _model_files(folder: Path) -> dict[str, Path]:
    files = visible_files(folder)
    names = (name for name in files if name != "README.md" and ("/" not in name or name.startswith(f"{SAVED_CODE}/")))
    return {name: files[name] for name in names}


def _refuse_published(base: Path, adapter: Path) -> None:
    """The next run would find the merged model there, and apply the adapter a second time."""
    if base.resolve() in {(STORE.parent / name / "model").resolve() for name in (START, *MODEL_STAGES)}:
        raise UserError(
            f"{adapter}: its base, {base}, is among the results that this run replaces. Copy the base elsewhere, "
            f"and put that path into base_model_name_or_path in {ADAPTER_CONFIG}."
        )


def start_files(variant: Variant) -> dict[str, Path]:
    """The files of the local folder that `init` names. For an adapter, also those of its local base model."""
    start = variant.setup.start
    if start is None or start.folder is None:
        return {}
    if layout := layout_of(start.folder):
        return layout.inputs(start.folder)
    files = _model_files(start.folder)
    base = adapter_base(start.folder) if is_adapter(start.folder) else None
    if isinstance(base, Path) and base != start.folder:
        _refuse_published(base, start.folder)
        files |= {f"base/{name}": path for name, path in _model_files(base).items()}
    return files


def models_before(variant: Variant, stage: str | None = None) -> dict[str, Ref | None]:
    """The models that the run has before `stage` trains, in order and by stage name. Without `stage`, all of them.

    The `init` model comes first, as `START`. Its value is None if it is a local folder that no job has to import.
    """
    models: dict[str, Ref | None] = {}
    if variant.setup.start:
        adopted = variant.job("adopt")
        models[START] = adopted.ref("model/") if adopted else None
    for name in variant.config.stages:
        if name == stage:
            break
        models[name] = variant.jobs(name)[0].ref("model/")
    return models


def scored_models(variant: Variant) -> dict[str, Ref | None]:
    """All models of the run, and the snapshots that `eval.models` names."""
    config = variant.config
    models: dict[str, Ref | None] = {}
    for name, model in models_before(variant).items():
        models[name] = model
        snapshots = config.stages[name].snapshot_names if name in config.stages else {}
        for snapshot in snapshots:
            if {"snapshots", f"{name}/{snapshot}"} & set(config.eval.models):
                models[f"{name}/{snapshot}"] = variant.jobs(name)[0].ref(f"{snapshot}/")
    return models


def with_model_input(variant: Variant, name: str, model: Ref | None, inputs: Mapping[str, Ref]) -> dict[str, Any]:
    """The arguments `inputs` and `files` of `Variant.add`, for a job that loads a model besides its other `inputs`.

    A stored model becomes the input `name`. None stands for the local folder that `init` names, which becomes `files`.
    """
    if model:
        return {"inputs": {**inputs, name: model}}
    return {"inputs": inputs, "files": start_files(variant)}


def loading_modules(setup: Setup) -> list[str]:
    """The modules that loading the run's model imports by name. A job that loads it has them in its key."""
    return [type(setup.model).__module__, *setup.model.portable().modules(), setup.tokenizer.module]


def generation_keys(model: ModelSettings) -> dict[str, Any]:
    """The model's decoding settings. Training ignores them, so they are added when a model is used or published."""
    return {key: value for key, value in split_values(model)[1].items() if key != "size"}


def model_parts(variant: Variant, stage: str) -> list[Part]:
    """A published folder also names its preset, so that a run which starts from it gets the preset's defaults."""
    model = variant.setup.model
    preset = {"size": model.size} if model.size in model.presets else {}
    return [Part(job.entry_name, model_keys=generation_keys(model) | preset) for job in variant.jobs(stage)]


def tokenizer_job(variant: Variant) -> Job:
    return variant.jobs("tokenizer")[0]


def rendering(variant: Variant) -> tuple[RowLimitSettings | None, dict[str, Ref]]:
    """The limits and the inputs of a job that turns chats into rows."""
    inputs = {"tokenizer": tokenizer_job(variant).ref()}
    if adopted := variant.job("adopt"):
        return None, inputs | {"model": adopted.ref("model/config.json")}
    model = variant.setup.model
    return RowLimitSettings(max_seq_len=model.max_seq_len, can_pack=model.packs), inputs
