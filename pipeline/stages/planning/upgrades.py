"""Converts the settings in an earlier release's job files to today's form, so that `keep` can compare them."""

from typing import Any

from pipeline.config.base import merged
from pipeline.config.families import model_settings
from pipeline.config.keys import without_unkeyed
from pipeline.config.model import ModelSettings
from pipeline.config.training_stages import STAGES
from pipeline.store.jobs import FIRST_VERSION, Job


def _training_from_first_version(job: Job, values: dict[str, Any]) -> None:
    values["global_batch"] = values[job.stage].pop("global_batch")
    if values[job.stage].get("lora"):
        values[job.stage].setdefault("save_precision", "start")  # In 0.1.0, the start model was in float32 too.
    model = values.pop("model", None)
    if model is None:
        return
    if "parent" in job.inputs or job.files:
        values["model_changes"] = without_unkeyed(model, ModelSettings)
        return
    values["model"] = model
    if model.get("size") == "auto":
        values["fixed_keys"] = without_unkeyed(model, type(model_settings(model)))


def _from_first_version(job: Job, planned: Job, values: dict[str, Any]) -> dict[str, Any]:
    values = {key: dict(value) if isinstance(value, dict) else value for key, value in values.items()}
    for key in ("run", "extras"):
        values.pop(key, None)
    if job.stage in ("ingest", "download"):
        values["source"] |= {key: job.options[key] for key in ("path", "hub", "streaming")}
        values["hub"] = job.settings.get("hub")
        values["include_reasoning"] = planned.settings["include_reasoning"]  # 0.1.0 stored it only for chats.
        del values["path"], values["streaming"]
    elif job.stage in ("tokenizer", "fetch_tokenizer"):
        values["path"] = values.pop("name", None)
        values["most_ids"] = planned.settings["most_ids"]  # In 0.1.0, `size: auto` didn't cap the vocabulary.
    elif job.stage in ("chats", "preferences"):
        values["model"] = values["model"] or None
        if job.stage == "preferences":
            del values["weights"]
    elif job.stage in STAGES:
        _training_from_first_version(job, values)
    return values


def _with_open_shape(planned: Job, values: dict[str, Any]) -> dict[str, Any]:
    """Before 0.3.0, a config without a model size got the family's default size. That matches a config without one."""
    is_open = planned.settings.get("fixed_keys") is not None and planned.options["model"].get("size") is None
    if is_open and values.get("fixed_keys") is None:
        return values | {"fixed_keys": planned.settings["fixed_keys"]}
    return values


def _with_open_family(planned: Job, values: dict[str, Any]) -> dict[str, Any]:
    """Before 0.3.0, `size: auto` always took the default family. That matches a config that names none."""
    fixed_keys = planned.settings.get("fixed_keys")
    if fixed_keys is None or "arch" in fixed_keys or values.get("fixed_keys") != fixed_keys:
        return values
    return values | {"model": merged(planned.settings, planned.options)["model"]}


def _with_automatic_lr(planned: Job, values: dict[str, Any]) -> dict[str, Any]:
    """Before 0.3.0, `sft` had fixed default rates for LoRA and Hub models. They match a config without a rate."""
    section = values.get("sft")
    if planned.stage != "sft" or not section or planned.settings["sft"]["lr"] != "auto":
        return values
    had_default = section["optimizer"] == "adamw" and section["lr"] == (2e-4 if section.get("lora") else 2e-5)
    return values | {"sft": section | {"lr": "auto"}} if had_default else values


def stored_values(job: Job, planned: Job) -> dict[str, Any]:
    values = merged(job.settings, job.options)
    if job.stage == "chats":
        values.pop("ranked", None)
        values.setdefault("columns", planned.settings["columns"])  # Before 0.3.0, only the sources' jobs had them.
    if job.version == FIRST_VERSION:
        values = _from_first_version(job, planned, values)
    if job.version in (FIRST_VERSION, "0.2.0"):
        if job.stage == "reference":  # It had no settings but the device.
            return merged(planned.settings, planned.options)
        values = _with_automatic_lr(planned, _with_open_shape(planned, _with_open_family(planned, values)))
    return values
