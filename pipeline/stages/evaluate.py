"""Scores and samples each model, in float32 on every device."""

import logging
import sys
from typing import Any

from pipeline.config.jobs import OnDeviceSettings
from pipeline.config.outputs import ScoringSettings
from pipeline.errors import UserError
from pipeline.stages.planning import estimates
from pipeline.stages.planning.models import MODEL_STAGES, generation_keys, loading_modules, scored_models, start_files
from pipeline.stages.planning.sources import ranked_on
from pipeline.store.atomic import read_json, write_json
from pipeline.store.jobs import Job, Ref
from pipeline.workflow.declarations import Result, Stage, Task
from pipeline.workflow.runner import main
from pipeline.workflow.variant import Variant

log = logging.getLogger("pipeline.stages")


_HEADLINES = ("bits_per_byte", "chat_loss", "exact_match", "token_f1", "preference_accuracy")


class EvaluateSettings(OnDeviceSettings):
    eval: ScoringSettings
    seed: int
    model: dict[str, Any]
    """Its keys for generation."""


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


def _held_out(variant: Variant) -> dict[str, Ref]:
    edges = {"chats": "chats", "pairs": "preferences", "reference": "reference"}
    inputs = {edge: job.ref() for edge, stage in edges.items() if (job := variant.job(stage))}
    if documents := ranked_on(variant):
        inputs["documents"] = documents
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
    )
    files = start_files(variant) if None in models.values() else {}
    return [variant.add("evaluate", settings, inputs=inputs, files=files, modules=loading_modules(variant.setup))]


def _headlines(scores: dict[str, Any]) -> str:
    if "note" in scores:
        return f"loss {scores['loss']:.3f}; {scores['note']}"
    return ", ".join(f"{key} {scores[key]:.3f}" for key in _HEADLINES if key in scores)


def run(task: Task[EvaluateSettings]) -> dict[str, Any]:
    from pipeline.devices.runtime import Runtime
    from pipeline.evaluation.suite import HeldOut, evaluate
    from pipeline.models.folders import load_model

    settings = task.settings
    inputs = task.job.inputs
    runtime = Runtime.start(settings.device, "fp32", task.threads)
    folders = {"start": task.model("start")} if task.files else {}
    folders |= {name.removeprefix("model/"): task.model(name) for name in inputs if name.startswith("model/")}
    files = {"documents": "val.parquet", "tokens": "tokens.bin", "chats": "", "pairs": "", "reference": ""}
    held_out = HeldOut(**{name: task.input(name) / file if name in inputs else None for name, file in files.items()})
    scores = {}
    samples = {}
    for name, folder in folders.items():
        saved = load_model(folder, settings.model)
        saved.model.to(runtime.device)
        scores[name], samples[name] = evaluate(saved, held_out, settings.eval, settings.seed)
        if f"tasks/{name}" in inputs:
            scores[name]["tasks"] = read_json(task.input(f"tasks/{name}") / "scores.json")
        log.info(f"{name}: {_headlines(scores[name])}")
    write_json(task.out / "metrics.json", scores)
    write_json(task.out / "samples.json", samples)
    return {"device": runtime.name}


STAGE = Stage(
    name="evaluate",
    title="Evaluation",
    settings=EvaluateSettings,
    plan=plan,
    run=run,
    reads=(*MODEL_STAGES, "split", "tokens", "chats", "preferences", "reference", "benchmark"),
    publishes=Result(
        "eval",
        ("metrics.json", "samples.json"),
        captions={"metrics.json": ("Scores", "scores")},
        per_experiment=True,
        concludes=True,
    ),
    gpu=True,
    threads=None,
    estimate=estimates.evaluating,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
