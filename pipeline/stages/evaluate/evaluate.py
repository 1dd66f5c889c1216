"""Scores and samples each model, in float32 on every device."""

import gc
import itertools
import json
import logging
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pipeline.config.data_roles import CHAT_TEST, DATA_ROLES, PROBLEMS
from pipeline.config.jobs import OnDeviceSettings
from pipeline.config.metrics import metric_modules
from pipeline.config.outputs import ScoringSettings
from pipeline.config.rl import AnsweringSettings
from pipeline.config.scores import headline_scores
from pipeline.config.training_stages import TRAINING_STAGES, is_chat_stage
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.report import caveats
from pipeline.stages.planning import estimates
from pipeline.stages.planning.models import (
    MODEL_STAGES,
    START,
    generation_keys,
    loading_modules,
    scored_models,
    start_files,
)
from pipeline.stages.planning.rewards import reward_modules, rl_settings
from pipeline.stages.planning.sources import (
    SOURCE_STAGES,
    PlannedSource,
    plan_sources,
    ranked_on,
    source_inputs,
    source_parts,
    validation_sources,
)
from pipeline.store.atomic import read_json, write_readable_json
from pipeline.store.jobs import Job, Ref
from pipeline.store.manifests import read_versioned
from pipeline.store.publishing import Part

log = logging.getLogger("pipeline.stages")


HELD_OUT_FILES = {
    "documents": "val.parquet",
    "tokens": "tokens.bin",
    "chats": "",
    "pairs": "",
    "reference": "",
    "problems": "val.jsonl",
}
"""For each field of `HeldOut`, its file in the input of that name. An empty name stands for the whole folder."""


class EvaluateSettings(OnDeviceSettings):
    eval: ScoringSettings
    seed: int
    model: dict[str, Any]
    """The keys under `model:` that change generation."""
    rl: AnsweringSettings | None = None
    named: tuple[str, ...] = ()
    """The data roles whose validation records the user named, such as `chats`."""


def _window(variant: Variant) -> int | str:
    """The value of `eval.seq_len`. It stays `auto` only if this run was pretrained with the base run's length."""
    config = variant.config
    base = (variant.base or variant).config
    alike = config.init == base.init and config.pretrain.seq_len == base.pretrain.seq_len and not config.pretrain.init
    if config.eval.seq_len != "auto" or alike:
        return config.eval.seq_len
    if base.pretrain.seq_len > variant.setup.model.max_seq_len:
        raise UserError(
            f"its model cannot take the base run's windows of {base.pretrain.seq_len} tokens. Set a lower eval.seq_len."
        )
    return base.pretrain.seq_len


def _general_text(variant: Variant) -> list[PlannedSource]:
    """The sources of `data.validation`, in a run without pretraining text. An experiment takes the base run's."""
    if ranked_on(variant):
        return []
    return validation_sources(variant.base or variant) or validation_sources(variant)


def _held_out(variant: Variant) -> dict[str, Ref]:
    edges = {"chats": "chats", "pairs": "preferences", "reference": "reference", "problems": "problems"}
    inputs = {edge: job.ref() for edge, stage in edges.items() if (job := variant.job(stage))}
    inputs |= source_inputs("test", plan_sources(variant, CHAT_TEST))
    if documents := ranked_on(variant):
        inputs["documents"] = documents
    elif general := _general_text(variant):
        inputs |= source_inputs("validation", general)
    elif tokens := variant.jobs("tokens"):
        inputs["tokens"] = tokens[-1].ref()
    return inputs


def plan(variant: Variant) -> list[Job]:
    config = variant.config
    models = scored_models(variant)
    inputs = {f"model/{name}": model for name, model in models.items() if model} | _held_out(variant)
    inputs |= {f"tasks/{name}": job.ref() for name, job in zip(models, variant.jobs("benchmark"), strict=False)}
    settings = EvaluateSettings(
        device=config.device,
        eval=config.eval.narrowed(ScoringSettings).model_copy(update={"seq_len": _window(variant)}),
        seed=config.seed,
        model=generation_keys(variant.setup.model),
        rl=rl_settings(variant).narrowed(AnsweringSettings) if "problems" in inputs else None,
        named=tuple(name for name, role in DATA_ROLES.items() if role.validation and role.validation.sources(config)),
    )
    files = start_files(variant) if None in models.values() else {}
    modules = loading_modules(variant.setup) + metric_modules() + (reward_modules(variant) if settings.rl else [])
    return [variant.add("evaluate", settings, inputs=inputs, files=files, modules=modules)]


def _parts(variant: Variant) -> list[Part]:
    sources = _general_text(variant) + plan_sources(variant, CHAT_TEST)
    return [*source_parts(sources), *(Part(job.entry_name) for job in variant.jobs("evaluate"))]


def _joined(files: list[Path], target: Path) -> Path:
    from pipeline.data.documents import read_documents, write_documents

    write_documents(target, itertools.chain.from_iterable(map(read_documents, files)))
    return target


def _forgetting(name: str, scores: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """How much a chat model's loss on the validation text rose since the last model before fine-tuning."""
    earlier = [model for model in scores if "/" not in model and model != name.partition("/")[0]]
    since = next((model for model in reversed(earlier) if not is_chat_stage(model)), None)
    if not (since and is_chat_stage(name) and "bits_per_byte" in scores[name]):
        return {}
    before = scores[since]["loss"]
    after = scores[name]["loss"]
    if not before:
        return {}
    forgetting = {"since": since, "loss_before": before, "loss_after": after, "rise": after / before - 1}
    if earlier[-1] != since:
        forgetting["rise_in_stage"] = after / scores[earlier[-1]]["loss"] - 1
    return {"forgetting": forgetting}


def _log_scores(name: str, scores: dict[str, Any], *, has_init: bool) -> None:
    parts = [score.described for score in headline_scores(scores, name)]
    if has_init and "forgetting" in scores:
        parts.append(f"loss on general text {scores['forgetting']['rise']:+.1%}")
    log.info(f"{name}: {', '.join(parts)}" + (f"; {scores['note']}" if "note" in scores else ""))
    if "/" in name:  # A snapshot would repeat its stage's warnings.
        return
    of_tuning = caveats.of_tuning(name, scores, has_init=has_init) if is_chat_stage(name) else ()
    for caveat in (*of_tuning, *caveats.of_benchmarks(scores)):
        log.warning(f"Warning: {name}: {caveat}")


def _rollout_settings(task: Task[EvaluateSettings], models: Iterable[str]) -> AnsweringSettings | None:
    """Answers to problems get the same limit as in the last stage that trained on problems."""
    if task.settings.rl is None:
        return None
    stages = [name for name in models if name in TRAINING_STAGES and TRAINING_STAGES[name].role == PROBLEMS.name]
    return task.settings.rl.model_copy(update={"max_tokens": task.manifest(f"model/{stages[-1]}")["max_tokens"]})


def run(task: Task[EvaluateSettings]) -> dict[str, Any]:
    from pipeline.devices.runtime import Runtime
    from pipeline.evaluation.evaluator import Evaluator
    from pipeline.evaluation.held_out import HeldOut
    from pipeline.models.folders import TrainingInfo, load_model

    settings = task.settings
    inputs = task.job.inputs
    runtime = Runtime.start(settings.device, "fp32", task.threads)
    folders = {START: task.model(START)} if task.files else {}
    folders |= {name.removeprefix("model/"): task.model(name) for name in inputs if name.startswith("model/")}
    paths = {name: task.input(name) / file for name, file in HELD_OUT_FILES.items() if name in inputs}
    if general := task.input_files("validation", "documents.parquet"):
        paths["documents"] = _joined(general, task.work / "val.parquet")
    if tests := task.input_files("test", "documents.parquet"):
        paths["tests"] = _joined(tests, task.work / "test.parquet")
    last = [name for name in folders if "/" not in name][-1]
    evaluator = Evaluator(
        HeldOut(**paths),
        settings.eval,
        settings.seed,
        TrainingInfo.read(read_versioned(folders[last] / "config.json", "snakelm")["training"]),
        _rollout_settings(task, folders),
        named=settings.named,
        chat_count=task.manifest("chats")["counts"]["validation_chats"] if "chats" in inputs else 0,
    )
    scores: dict[str, dict[str, Any]] = {}
    samples = {}
    for name, folder in folders.items():
        saved = load_model(folder, settings.model)
        saved.model.to(runtime.device)
        scores[name], samples[name], answers = evaluator.evaluate(
            saved, is_base=name != START and not is_chat_stage(name)
        )
        if answers and name == last:
            lines = (json.dumps(answer.as_prediction(), ensure_ascii=False) + "\n" for answer in answers)
            (task.out / "predictions.jsonl").write_text("".join(lines), encoding="utf-8")
        del saved, answers  # Or two models would be in memory while the next one loads.
        gc.collect()
        scores[name] |= _forgetting(name, scores)
        if f"tasks/{name}" in inputs:
            scores[name]["tasks"] = read_json(task.input(f"tasks/{name}") / "scores.json")
        _log_scores(name, scores[name], has_init=START in folders)
    write_readable_json(task.out / "metrics.json", scores)
    write_readable_json(task.out / "samples.json", samples)
    return {"device": runtime.name}


STAGE = Stage(
    name="evaluate",
    title="Evaluation",
    settings=EvaluateSettings,
    plan=plan,
    run=run,
    reads=(
        *MODEL_STAGES,
        *SOURCE_STAGES,
        "split",
        "tokens",
        "chats",
        "preferences",
        "reference",
        "problems",
        "benchmark",
    ),
    publishes=Result(
        "eval",
        ("metrics.json", "samples.json"),
        further_files=r"predictions\.jsonl",
        captions={"metrics.json": ("Scores", "scores")},
        parts=_parts,
        per_experiment=True,
        concludes=True,
    ),
    gpu=True,
    threads=None,
    estimate=estimates.evaluating,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
