"""Finds the run that `continue_from` names, and refuses a config that cannot continue it, before any job starts."""

from pathlib import Path
from typing import Any

from pipeline.config.base import flattened
from pipeline.engine.planning.keeping import is_same_work
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.store.atomic import files_under, read_json
from pipeline.store.entries import Entry, run_note
from pipeline.store.jobs import STORE, Job
from pipeline.store.runs import StoredRun, checkpoint_step, find_run, job_named, run_id


def _refusal(variant: Variant, stage: str, problem: object) -> UserError:
    key = f"{stage}.continue_from"
    return UserError(f"{variant.raw.place(key)}: {key}: {problem}")


def continued(variant: Variant, stage: str) -> Job | None:
    """The stored job that the stage's `continue_from` names, if it names one."""
    settings = variant.config.stages.get(stage)
    if settings is None or settings.continue_from is None:
        return None
    try:
        job = job_named(STORE, settings.continue_from)
    except UserError as error:
        raise _refusal(variant, stage, error) from None
    if job.stage != stage:
        raise _refusal(variant, stage, f"{run_id(job)} is a run of {job.stage}. Name it under {job.stage}:.")
    return job


def _refuse_differences(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> None:
    """Compares two sets of values by dotted key. `name` is the id of the stored run."""
    for key, value in ours.items():
        if value != theirs.get(key):
            raise UserError(f"{name} has {key} = {theirs.get(key)}, and the config has {value}. Set it as it was.")


def learned_tokenizer(variant: Variant, earlier: Job, keys: dict[str, Any]) -> dict[str, Path]:
    """The files of the earlier run's tokenizer. Training it again on other text would give other tokens.

    `keys` are the config's tokenizer settings, which must be those that it was trained with.
    """
    entry = Entry.of(STORE, earlier.inputs["tokenizer"])
    stored = entry.job()
    try:
        if stored is None or not entry.out.exists():
            raise UserError(f"the tokenizer of {run_id(earlier)} is no longer stored")
        theirs = stored.settings.get("learned_with") or stored.settings["tokenizer"] or {}
        if keys.get("vocab_size") == entry.manifest()["counts"]["vocab_size"]:
            theirs = theirs | {"vocab_size": keys["vocab_size"]}
        _refuse_differences(run_id(earlier), flattened(keys, "tokenizer."), flattened(theirs, "tokenizer."))
    except UserError as error:
        raise _refusal(variant, earlier.stage, error) from None
    return files_under(entry.out)


def _lasting_settings(job: Job) -> dict[str, Any]:
    """The settings that decide which tensors a checkpoint has, and so cannot change in a continued run."""
    section = job.settings[job.stage]
    lasting = {"optimizer": section["optimizer"], "lora": bool(section["lora"])}
    return (
        flattened(lasting, f"{job.stage}.")
        | flattened(section["lora"] or {}, f"{job.stage}.lora.")
        | {"the back end": job.settings["backend"], "model": job.settings["model_changes"]}
    )


def _check_start(variant: Variant, job: Job, run: StoredRun) -> None:
    """Both runs must have the same parent model: it supplies any frozen weights, and is recorded as the origin."""
    graph = variant.graph
    ours = job.inputs.get("parent")
    theirs = run.job.inputs.get("parent")
    if (ours, job.files) != (theirs, run.job.files):
        stored = theirs and Entry.of(STORE, theirs).job()
        if ours and theirs and is_same_work(graph, graph.jobs[ours.key], Entry.of(STORE, theirs)):
            raise UserError(f"the code that made the model before {run.id} has changed. `keep: {job.stage}` keeps it.")
        began = f"from {run_id(theirs)}" if theirs and stored and stored.stage in stored.settings else "otherwise"
        raise UserError(
            f"{run.id} began {began}, and this config gives it another model. Undo that, or remove this key."
        )
    if not ours and not job.files and not variant.setup.tokenizer.learns:
        tokenizer = graph.jobs[job.inputs["tokenizer"].key]
        if not is_same_work(graph, tokenizer, Entry.of(STORE, run.job.inputs["tokenizer"])):
            raise UserError(f"{run.id} had another tokenizer. Set it as it was.")


def check_continuation(variant: Variant, job: Job) -> None:
    earlier = continued(variant, job.stage)
    if earlier is None:
        return
    try:
        run = find_run(STORE, run_id(earlier))
        _refuse_differences(run.id, _lasting_settings(job), _lasting_settings(run.job))
        _check_start(variant, job, run)
        if Entry.of(STORE, job).checkpoints:
            return
        states = run.states()
        if model := job.settings["model"]:
            ours = model if job.settings["fixed_keys"] is None else job.settings["fixed_keys"]
            theirs = read_json(run_note(states[-1]))["model"]
            _refuse_differences(run.id, flattened(ours, "model."), flattened(theirs, "model."))
        steps = variant.config.stages[job.stage].steps
        if steps and steps <= checkpoint_step(states[0]):
            raise run.too_short()
    except UserError as error:
        raise _refusal(variant, job.stage, error) from None
