"""Scores and samples each model, in float32 on every device."""

import itertools
import logging
import sys
from pathlib import Path
from typing import Any

from pipeline.config.jobs import OnDeviceSettings
from pipeline.config.measures import estimate
from pipeline.config.outputs import ScoringSettings
from pipeline.config.rl import AnsweringSettings
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Result, Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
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


_HEADLINES = ("bits_per_byte", "chat_loss", "exact_match", "token_f1", "preference_accuracy", "reward")
_BASELINES = {"bits_per_byte": ("xz", "untrained"), "exact_match": ("commonest_answer",)}
_UNTUNED = (START, "pretrain")


class EvaluateSettings(OnDeviceSettings):
    eval: ScoringSettings
    seed: int
    model: dict[str, Any]
    """Its keys for generation."""
    rl: AnsweringSettings | None = None
    named: tuple[str, ...] = ()
    """Which of the held-out `chats` and `problems` the user named."""


def _window(variant: Variant) -> int | str:
    """`auto` leaves it to each model's folder, which is right only where all of them were pretrained alike."""
    config = variant.config
    base = (variant.base or variant).config
    alike = config.init == base.init and config.pretrain.seq_len == base.pretrain.seq_len and not config.pretrain.init
    if config.eval.seq_len != "auto" or alike:
        return config.eval.seq_len
    if base.pretrain.seq_len > variant.setup.model.max_seq_len:
        raise UserError(f"its model cannot take the base's {base.pretrain.seq_len} tokens. Set eval.seq_len.")
    return base.pretrain.seq_len


def _general_text(variant: Variant) -> list[PlannedSource]:
    """`data.validation` where there is no text to split. That of an experiment is its base's."""
    if ranked_on(variant):
        return []
    return validation_sources(variant.base or variant) or validation_sources(variant)


def _held_out(variant: Variant) -> dict[str, Ref]:
    edges = {"chats": "chats", "pairs": "preferences", "reference": "reference", "problems": "problems"}
    inputs = {edge: job.ref() for edge, stage in edges.items() if (job := variant.job(stage))}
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
    own_sets = {"chats": config.data.chat_validation, "problems": config.data.problem_validation}
    settings = EvaluateSettings(
        device=config.device,
        eval=config.eval.narrowed(ScoringSettings).model_copy(update={"seq_len": _window(variant)}),
        seed=config.seed,
        model=generation_keys(variant.setup.model),
        rl=rl_settings(variant).narrowed(AnsweringSettings) if "problems" in inputs else None,
        named=tuple(name for name, sources in own_sets.items() if sources),
    )
    files = start_files(variant) if None in models.values() else {}
    modules = loading_modules(variant.setup) + (reward_modules(variant) if settings.rl else [])
    return [variant.add("evaluate", settings, inputs=inputs, files=files, modules=modules)]


def _parts(variant: Variant) -> list[Part]:
    return [*source_parts(_general_text(variant)), *(Part(job.entry_name) for job in variant.jobs("evaluate"))]


def _joined(files: list[Path], target: Path) -> Path:
    from pipeline.data.documents import read_documents, write_documents

    write_documents(target, itertools.chain.from_iterable(map(read_documents, files)))
    return target


def _forgetting(name: str, scores: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Against the last model before fine-tuning, on the same tokens."""
    if name.partition("/")[0] in _UNTUNED or "bits_per_byte" not in scores[name]:
        return {}
    since = next(model for model in reversed(scores) if model in _UNTUNED)
    before, after = scores[since]["loss"], scores[name]["loss"]
    if not before:
        return {}
    found = {"since": since, "loss_before": before, "loss_after": after, "rise": after / before - 1}
    parent = next(model for model in reversed(scores) if "/" not in model and model != name.partition("/")[0])
    if parent != since:
        found["rise_in_stage"] = after / scores[parent]["loss"] - 1
    return {"forgetting": found}


def _beside(key: str, scores: dict[str, Any]) -> str:
    known = scores.get("baselines", {})
    shown = [f"{name.replace('_', ' ')} {known[name]:.3f}" for name in _BASELINES.get(key, ()) if name in known]
    return f" ({', '.join(shown)})" if shown else ""


def _headlines(scores: dict[str, Any], *, has_init: bool) -> str:
    if "note" in scores:
        return f"loss {estimate(scores, 'loss').text()}; {scores['note']}"
    headlines = [f"{key} {estimate(scores, key).text()}{_beside(key, scores)}" for key in _HEADLINES if key in scores]
    if has_init and "forgetting" in scores:
        headlines.append(f"loss on general text {scores['forgetting']['rise']:+.1%}")
    return ", ".join(headlines)


def run(task: Task[EvaluateSettings]) -> dict[str, Any]:
    from pipeline.devices.runtime import Runtime
    from pipeline.evaluation.held_out import HeldOut
    from pipeline.evaluation.suite import Suite
    from pipeline.models.folders import TrainingInfo, load_model
    from pipeline.report import caveats

    settings = task.settings
    inputs = task.job.inputs
    runtime = Runtime.start(settings.device, "fp32", task.threads)
    folders = {"start": task.model("start")} if task.files else {}
    folders |= {name.removeprefix("model/"): task.model(name) for name in inputs if name.startswith("model/")}
    files = {"documents": "val.parquet", "tokens": "tokens.bin", "chats": "", "pairs": "", "reference": ""}
    files["problems"] = "val.jsonl"
    paths = {name: task.input(name) / file if name in inputs else None for name, file in files.items()}
    if general := task.input_files("validation", "documents.parquet"):
        paths["documents"] = _joined(general, task.work / "val.parquet")
    last = [folder for name, folder in folders.items() if "/" not in name][-1]
    style = TrainingInfo.read(read_versioned(last / "config.json", "snakelm")["training"]).chat
    # Answers get the room that they had in training.
    answering = settings.rl and settings.rl.model_copy(update={"max_tokens": task.manifest("model/rl")["max_tokens"]})
    chat_count = task.manifest("chats")["counts"]["validation_chats"] if "chats" in inputs else None
    suite = Suite(
        HeldOut(**paths), settings.eval, settings.seed, style, answering, named=settings.named, chat_count=chat_count
    )
    scores: dict[str, dict[str, Any]] = {}
    samples = {}
    for name, folder in folders.items():
        saved = load_model(folder, settings.model)
        saved.model.to(runtime.device)
        scores[name], samples[name] = suite.evaluate(saved, is_base=name.partition("/")[0] == "pretrain")
        scores[name] |= _forgetting(name, scores)
        if f"tasks/{name}" in inputs:
            scores[name]["tasks"] = read_json(task.input(f"tasks/{name}") / "scores.json")
        log.info(f"{name}: {_headlines(scores[name], has_init=START in folders)}")
        if "/" not in name:
            tuning = () if name in _UNTUNED else caveats.of_tuning(name, scores[name], has_init=START in folders)
            for caveat in (*tuning, *caveats.of_benchmarks(scores[name])):
                log.warning(f"Warning: {name}: {caveat}")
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
