"""What the report knows of each run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from pipeline.config.data_roles import TEXT
from pipeline.config.jobs import RunOutlineSettings
from pipeline.config.scores import Score, headline_scores, main_score
from pipeline.config.training_stages import TRAINING_STAGES, is_chat_stage
from pipeline.engine.planning.declarations import Task
from pipeline.report.sharing import shareable_text
from pipeline.store.atomic import read_json
from pipeline.store.jobs import Ref
from pipeline.store.manifests import add_counts, counts_by_source
from pipeline.store.runs import run_id

UNEQUAL_BUDGET = 1.1
"""Runs whose FLOPs or training text differ by more than this factor are not compared fairly."""


@dataclass
class Run:
    name: str
    settings: dict[str, Any]
    """The settings in which it differs from other runs."""
    failure: str | None = None
    """Why it has no result. All the fields below are then empty."""
    counts: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The counts in the manifests of each data result, such as `tokens`."""
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)
    manifests: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The manifest of each training stage."""
    records: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    """The `metrics.jsonl` of each training stage."""
    scores: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Its `eval/metrics.json`."""
    samples: dict[str, dict[str, Any]] = field(default_factory=dict)
    predictions: list[dict[str, Any]] = field(default_factory=list)
    """Its `eval/predictions.jsonl`."""
    evaluated: datetime | None = None
    jobs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By key: each job's manifest, with its `usage` and its stage's `position` in the pipeline."""

    @property
    def stages(self) -> list[str]:
        """The models that were scored, without the snapshots."""
        return [name for name in self.scores if "/" not in name]

    @property
    def tuned(self) -> list[str]:
        """The stages that made chat models."""
        return list(filter(is_chat_stage, self.stages))

    @property
    def has_init(self) -> bool:
        """Whether it started from a model that `init` names."""
        return "start" in self.scores

    @property
    def first(self) -> dict[str, Any]:
        """The manifest of the first training stage."""
        return next(iter(self.manifests.values()))

    @property
    def final(self) -> dict[str, Any]:
        """The stored scores of the last model."""
        return self.scores[self.stages[-1]]

    @property
    def breakdown(self) -> dict[str, list[dict[str, Any]]]:
        """The last model's results by label, field and confidence. It is empty for free text."""
        return dict(self.samples[self.stages[-1]].get("breakdown", {}))

    @property
    def chat_scores(self) -> list[Score]:
        """The last model's main and headline scores, without those on pretraining text."""
        if not self.tuned:
            return []
        main = [score for stage in self.tuned if (score := main_score(self.final, stage))]
        by_metric = {score.metric: score for score in main + headline_scores(self.final, self.tuned[-1])}
        return [score for metric, score in by_metric.items() if metric.outputs.role != TEXT.name]

    @property
    def headline_scores(self) -> list[Score]:
        """The scores that sum the run up. Those on text are the pretrained model's, before any fine-tuning."""
        pretrained = [stage for stage in self.stages if stage in TRAINING_STAGES and not is_chat_stage(stage)]
        on_text = headline_scores(self.scores[pretrained[-1]], pretrained[-1]) if pretrained else []
        return on_text + self.chat_scores

    @property
    def flops(self) -> float:
        return float(sum(manifest["flops"] for manifest in self.manifests.values()))

    @property
    def bytes_seen(self) -> float | None:
        """How much text it was pretrained on, if that is known."""
        if "pretrain" not in self.manifests or "train" not in self.bytes_per_token:
            return None
        return float(self.manifests["pretrain"]["tokens"] * self.bytes_per_token["train"])

    @property
    def baselines(self) -> dict[str, float]:
        return dict(self.final.get("baselines", {}))

    def id(self, stage: str) -> str:
        """The id of a stage's run, as `snakelm runs` lists it."""
        return run_id(Ref(stage, self.manifests[stage]["key"]))

    @staticmethod
    def title(model: str) -> str:
        """The title of a scored model: `start`, a stage, or a snapshot such as `sft/ckpt_60`."""
        stage, _, snapshot = model.partition("/ckpt_")
        title = TRAINING_STAGES[stage].title if stage in TRAINING_STAGES else "Starting model"
        return f"{title} at {snapshot}%" if snapshot else title

    def keys(self, *stages: str) -> tuple[str, ...]:
        """The store keys of its jobs in these stages."""
        return tuple(key for key, job in self.jobs.items() if job["stage"] in stages)

    @property
    def bytes_per_token(self) -> dict[str, float]:
        """For the `train` and the `val` text, each if its size is known."""
        jobs = [job for job in self.jobs.values() if job["stage"] == "tokens"]
        sides = {
            side: add_counts(job["counts"] for job in jobs if job["settings"]["side"] == side)
            for side in ("train", "val")
        }
        return {side: counts["bytes"] / counts["tokens"] for side, counts in sides.items() if counts.get("bytes")}


def read_run(task: Task[Any], prefix: str, outline: RunOutlineSettings, stages: Sequence[str]) -> Run:
    """Reads one run from the task's inputs whose names start with `prefix`."""
    run = Run(outline.name, outline.settings, outline.failure and shareable_text(outline.failure))
    manifests = {name: task.manifest(name) for name in task.job.inputs if name.startswith(prefix)}
    for name, manifest in manifests.items():
        result = name.split("/")[1]
        run.jobs[manifest["key"]] = manifest | {"usage": task.usage(name), "position": stages.index(manifest["stage"])}
        run.counts[result] = add_counts([run.counts.get(result, {}), manifest.get("counts", {})])
        if "best_step" in manifest:
            run.manifests[result] = manifest
            lines = (task.input(name) / "metrics.jsonl").read_bytes().splitlines()
            run.records[result] = [json.loads(line) for line in lines]
        elif manifest["stage"] == "evaluate":
            run.scores, run.samples = (read_json(task.input(name) / file) for file in ("metrics.json", "samples.json"))
            if (predictions := task.input(name) / "predictions.jsonl").exists():
                run.predictions = list(map(json.loads, predictions.read_bytes().splitlines()))
            run.evaluated = datetime.fromtimestamp((task.input(name) / "metrics.json").stat().st_mtime).astimezone()
    sources = counts_by_source((outline.sources.get(name), manifest) for name, manifest in manifests.items())
    run.sources = {shareable_text(source): own for source, own in sources.items() if "read" in own}
    return run
