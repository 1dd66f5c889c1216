"""Turns an entry of `TRAINING_STAGES` into a stage of the pipeline, and plans its job."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pipeline.config.base import merged
from pipeline.config.data_roles import DATA_ROLES, TEXT
from pipeline.config.families import LORA_MODULE
from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.keys import without_unkeyed
from pipeline.config.own_code import module_of
from pipeline.config.setup import Setup
from pipeline.config.training import TrainSettings
from pipeline.config.training_stages import TRAINING_STAGES, TrainingStage
from pipeline.engine.planning.declarations import Resources, Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.continuing import check_continuation
from pipeline.stages.planning.models import (
    START,
    loading_modules,
    model_folder,
    model_parts,
    models_before,
    parent_stages,
    tokenizer_job,
    with_model_input,
)
from pipeline.store.jobs import Job, Ref
from pipeline.training.backends.registry import BACKENDS, NATIVE, compile_native_step


def training_stage(
    name: str,
    settings: type[TrainingJobSettings],
    run: Callable[[Task[Any]], dict[str, Any]],
    *,
    plan: Callable[[Variant], Job] | None = None,
    reads: tuple[str, ...] = (),
    side_edges: tuple[str, ...] = (),
    estimate: Callable[[Job, Variant, bool], Resources] = estimates.training,
) -> Stage:
    """Declares the entry `name` of `TRAINING_STAGES` as a stage of the pipeline.

    By default its job has two inputs: `parent`, the model that it starts from, and the prepared data, named after its
    data role. A stage that needs more adds its job in its own `plan`, and lists the further stages under `reads`.
    """
    entry = TRAINING_STAGES[name]
    role = DATA_ROLES[entry.role]
    data_stage = "tokens" if role is TEXT else role.stage  # Text is tokenised by a stage of its own.
    assert data_stage, f"no stage prepares {role.key}"

    def plan_if_it_runs(variant: Variant) -> list[Job]:
        if name not in variant.config.stages:
            return []
        if plan:
            return [plan(variant)]
        return [add_training(variant, name, {entry.role: variant.jobs(data_stage)[0].ref()})]

    return Stage(
        name=name,
        title=entry.title,
        settings=settings,
        plan=plan_if_it_runs,
        run=run,
        reads=(*parent_stages(name), data_stage, *reads),
        side_edges=side_edges,
        publishes=_result(entry),
        check=check_continuation,
        warm_up=compile_native_step,
        trains=True,
        gpu=True,
        threads=None,
        estimate=estimate,
    )


def _result(entry: TrainingStage) -> Result:
    """What the stage publishes: its model, its snapshots, a LoRA adapter and the training metrics."""
    stage = entry.name
    section = f"the section {stage} and " if entry.optional else ""
    needs = f"needs {section}data.{entry.role} in the config, and no init under a later stage"

    def files(setup: Setup) -> list[str]:
        settings = getattr(setup.config, stage)
        names = model_folder(setup, "model")
        if settings is None:  # An optional stage that the config leaves out.
            return names
        for snapshot in settings.snapshot_names:
            names += model_folder(setup, snapshot, whole=not settings.lora)
        if settings.lora:
            names += ["adapter/", "adapter/adapter_config.json", "adapter/adapter_model.safetensors"]
        return [*names, "metrics.jsonl"]

    def lacks(setup: Setup) -> dict[str, str]:
        settings = getattr(setup.config, stage)
        return {} if settings and settings.lora else {"adapter": f"needs {stage}.lora in the config"}

    parts = partial(model_parts, stage=stage)
    captions = {"metrics.jsonl": ("Training", "metrics")}
    return Result(stage, files, lacks=lacks, needs=needs, parts=parts, captions=captions, per_experiment=True)


def backend_requirements(variant: Variant, settings: TrainSettings) -> tuple[list[str], dict[str, str]]:
    """What a job needs to run the model on its training back end: the `modules` and `extras` of `Variant.add`."""
    setup = variant.setup
    backend = settings.backend(setup.config.device)
    modules = [*setup.model.modules(), *loading_modules(setup), module_of(BACKENDS[backend])]
    # The native code is in the key even under `kernels: torch`, so that a resumed run may change that setting.
    if setup.model.native_step and backend in NATIVE:
        modules.append(module_of(NATIVE[backend]))
    if settings.lora:
        modules.append(LORA_MODULE)
    extras = {setup.model.extra: "model.arch"} if setup.model.extra else {}
    if backend == "jax":
        extras["jax"] = "device"
    return modules, extras


def changes_to_parent(variant: Variant, stage: str) -> dict[str, Any]:
    """The config's changes to the `init` model. Only the first stage applies them: its model folder then has them."""
    start = variant.setup.start
    if start is None or list(models_before(variant, stage)) != [START]:
        return {}
    return without_unkeyed(start.changes, type(variant.setup.model))


def _sets_batch(variant: Variant, stage: str) -> bool:
    return bool({"batch_size", "grad_accum"} & set(variant.raw.values.get(stage) or ()))


def _new_model(variant: Variant, stage: str) -> dict[str, Any]:
    """The job settings for a model with random weights. Under `size: auto`, they say which values the run chooses."""
    model = variant.setup.model
    written = {key: value for key, value in (variant.raw.values.get("model") or {}).items() if value is not None}
    if model.size != "auto" and not model.sizes_itself(written):
        return {"model": model}
    given = merged(model.defaults_for(variant.config.pretrain.seq_len), written)
    values = {"model": model, "fixed_keys": without_unkeyed(given, type(model))}
    if model.size != "auto":
        return values
    if not _sets_batch(variant, stage):
        values["global_batch"] = "auto"
    values["free_vocabulary"] = tokenizer_job(variant).settings.get("most_ids") is not None
    return values


def _hub_datasets(variant: Variant, stage: str) -> tuple[str, ...]:
    names = (source.hub for source in getattr(variant.config.data, TRAINING_STAGES[stage].role))
    return tuple(name for name in names if name and not Path(name).expanduser().is_dir())


def add_training(
    variant: Variant, stage: str, inputs: Mapping[str, Ref], own_modules: Iterable[str] = (), **stage_settings: Any
) -> Job:
    """Adds a training stage's job, with its `parent` model beside these `inputs`.

    `stage_settings` are the job settings that only this stage has. `own_modules` are the user's modules that it needs.
    """
    config = variant.config
    settings = config.stages[stage]
    values = {
        "seed": config.seed,
        "backend": settings.backend(config.device),
        "global_batch": settings.rows * config.world,
        **config.dump(only={"device", "processes", "nodes", "sharding"}),
        "datasets": _hub_datasets(variant, stage),
        stage: settings,
        **stage_settings,
    }
    sources: dict[str, Any] = {"inputs": inputs}
    if earlier := models_before(variant, stage):
        name, parent = earlier.popitem()  # The last one.
        sources = with_model_input(variant, "parent", parent, inputs)
        values["model_changes"] = changes_to_parent(variant, stage)
        if settings.lora and parent:
            values["base"] = f"results/{name}/model"
    else:
        values |= _new_model(variant, stage)
        values["free_batch"] = not (config.data.text or config.data.tokens or _sets_batch(variant, stage))
        sources["inputs"] = {**inputs, "tokenizer": tokenizer_job(variant).ref()}
    modules, extras = backend_requirements(variant, settings)
    if settings.objective:
        modules.append(module_of(settings.objective))
    if settings.tensorboard:
        extras["tensorboard"] = f"{stage}.tensorboard"
    job_settings = variant.graph.job_types[stage].settings(**values)
    return variant.add(stage, job_settings, modules=[*modules, *own_modules], extras=extras, **sources)
