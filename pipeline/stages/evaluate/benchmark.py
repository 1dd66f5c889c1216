"""Scores one model on the benchmark tasks, through lm-evaluation-harness."""

import logging
import os
import sys
from typing import Any

from pipeline.config.jobs import OnDeviceSettings
from pipeline.config.outputs import LEAST_ANSWER_TOKENS, TaskSettings
from pipeline.config.scores import prompt_format, task_score
from pipeline.engine.jobs.runner import main
from pipeline.engine.planning.declarations import Stage, Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.models import (
    MODEL_STAGES,
    generation_keys,
    loading_modules,
    scored_models,
    with_model_input,
)
from pipeline.stages.planning.sources import SOURCE_STAGES, source_inputs
from pipeline.stages.planning.tasks import EVAL_EXTRA, harness_names, task_sources
from pipeline.store.atomic import write_readable_json
from pipeline.store.jobs import Job

log = logging.getLogger("pipeline.stages")

CHAT_ANSWER_TOKENS = 256
"""A chat model may explain before it answers. The higher limit costs nothing if it ends its turn sooner."""
REASONED_ANSWER_TOKENS = 1024


class HarnessSettings(TaskSettings):
    tasks: tuple[str, ...]
    max_tokens: int = LEAST_ANSWER_TOKENS
    """The most tokens of an answer to a question in one of the user's files."""


class BenchmarkSettings(OnDeviceSettings):
    eval: HarnessSettings
    model: dict[str, Any]
    """The keys under `model:` that change generation."""


def plan(variant: Variant) -> list[Job]:
    """One job per model, so that experiments that share a model share its scores."""
    config = variant.config
    if not config.eval.tasks:
        return []
    names = harness_names(config.eval)
    own = task_sources(variant)
    inputs = source_inputs("items", own)
    if fetched := variant.job("fetch_tasks"):
        inputs["data"] = fetched.ref()
    max_tokens = max(config.eval.max_tokens, LEAST_ANSWER_TOKENS) if own else LEAST_ANSWER_TOKENS
    settings = BenchmarkSettings(
        device=config.device,
        eval=HarnessSettings(tasks=names, max_tokens=max_tokens, **dict(config.eval.narrowed(TaskSettings))),
        model=generation_keys(variant.setup.model),
    )
    return [
        variant.add(
            "benchmark",
            settings,
            slot=f"benchmark {name}",
            modules=loading_modules(variant.setup),
            extras=EVAL_EXTRA,
            **with_model_input(variant, "model", model, inputs),
        )
        for name, model in scored_models(variant).items()
    ]


def run(task: Task[BenchmarkSettings]) -> dict[str, Any]:
    os.environ.setdefault("TQDM_DISABLE", "1")  # tqdm reads it when it is imported.
    from pipeline.data.documents import read_documents
    from pipeline.devices.runtime import Runtime
    from pipeline.evaluation.adapter import Adapter
    from pipeline.evaluation.tasks import file_tasks, harness_tasks, run_tasks
    from pipeline.models.folders import load_model

    settings = task.settings.eval
    runtime = Runtime.start(task.settings.device, "fp32", task.threads)
    saved = load_model(task.model("model"), task.settings.model)
    saved.model.to(runtime.device)
    trained = task.manifest("model").get("resolved", {}) if "model" in task.job.inputs else {}
    adapter = Adapter(saved, settings.task_seq_len, trained.get("seq_len", 0))
    style = saved.training.chat if settings.apply_chat_template else None
    chat = style is not None
    max_tokens = settings.max_tokens
    if style:
        max_tokens = max(max_tokens, REASONED_ANSWER_TOKENS if style.include_reasoning else CHAT_ANSWER_TOKENS)
    tasks = harness_tasks(settings.tasks, task.input("data")) if settings.tasks else {"tasks": {}, "groups": {}}
    items = map(read_documents, task.input_files("items", "documents.parquet"))
    tasks["tasks"] |= file_tasks(items, {*tasks["tasks"], *tasks["groups"]}, max_tokens, chat=chat)
    scores = run_tasks(adapter, tasks, settings.task_limit, settings.shots, chat=chat)
    for name, own in scores.items():
        log.info(f"{saved.training.stage}: {name} {own['metric']} {task_score(name, own)} ({prompt_format(own)})")
    write_readable_json(task.out / "scores.json", scores)
    return {"device": runtime.name}


STAGE = Stage(
    name="benchmark",
    title="Benchmarks",
    settings=BenchmarkSettings,
    plan=plan,
    run=run,
    reads=(*MODEL_STAGES, *SOURCE_STAGES, "fetch_tasks"),
    gpu=True,
    threads=None,
    estimate=estimates.benchmarking,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
