"""Plans one whole run of a config: its jobs, and what is published from them."""

import importlib.util
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.config.base import merged
from pipeline.config.loading import RawConfig
from pipeline.config.models import ModelSettings
from pipeline.config.outputs import TASK_KEYS
from pipeline.config.root import Config
from pipeline.config.training import BACKENDS, EXECUTION_KEYS, LORA_MODULE
from pipeline.errors import UserError, needing_extra
from pipeline.planning.data import (
    Documents,
    Rendering,
    numbered,
    part_of,
    plan_chats,
    plan_documents,
    plan_tokenizer,
    plan_tokens,
    tokenizer_files,
)
from pipeline.planning.graph import Graph
from pipeline.planning.sources import plan_sources
from pipeline.planning.start import plan_start
from pipeline.store.jobs import Job, Ref
from pipeline.store.publishing import Part

EXTRAS = {"jax": ("torchax", "torchtitan"), "eval": ("lm_eval",), "tensorboard": ("tensorboard",)}
TEXT_KEYS = {"text", "validation", "seed", "validation_fraction", "max_validation_mb", "shard_mb", "clean"}


@dataclass
class Variant:
    config: Config
    model: ModelSettings
    results: dict[str, list[Part]] = field(default_factory=dict)
    """The parts of each result by its name."""
    models: dict[str, Job] = field(default_factory=dict)
    """The training jobs."""
    validation: Ref | None = None
    """The documents that it is scored on."""
    changes: dict[str, Any] = field(default_factory=dict)
    """An experiment's own keys."""
    extras: dict[str, str] = field(default_factory=dict)
    """The extras that it needs, and the key that asks for each."""

    def check_extras(self) -> None:
        for extra, key in self.extras.items():
            with needing_extra(extra, key):
                for module in (module for module in EXTRAS[extra] if not importlib.util.find_spec(module)):
                    raise ImportError(f"no module named {module}")


class _Planner:
    """Each method adds one phase."""

    def __init__(self, graph: Graph, raw: RawConfig, name: str, base: Variant | None) -> None:
        self.graph, self.raw, self.base, self.config = graph, raw, base, raw.validate()
        self.start = start = plan_start(graph, raw, self.config) if self.config.init else None
        if start:
            self.config = raw.validate(start.model)
        self.model = start.model if start else self.config.model
        self.kind = start.tokenizer if start else type(self.config.tokenizer)
        self.members = [self.model.module, self.model.portable().module, self.kind.module]
        self.variant = Variant(self.config, self.model)
        self.options: dict[str, Any] = {"device": self.config.device} | ({"run": name} if name else {})
        self.held_out: dict[str, Ref] = {}
        self.folders: dict[str, Ref | None] = {}
        """The models to score. None is the user's own folder."""

    def _with_model(self, name: str, folder: Ref | None) -> dict[str, Any]:
        """The `inputs` or the `files` of a job that reads a model."""
        return {"inputs": {name: folder}} if folder else {"inputs": {}, "files": self.start and self.start.files}

    def _documents(self) -> Documents | None:
        data, base, documents = self.config.data, self.base, None
        theirs = base.validation if base else None
        if data.text:
            # An experiment is scored on the base's documents, so it must not train on them.
            same = base and data.dump(only=TEXT_KEYS) == base.config.data.dump(only=TEXT_KEYS)
            named = base and data.validation and data.validation == base.config.data.validation
            documents = plan_documents(self.graph, data, None if same or named else theirs)
            self.variant.results["data"] = documents.parts
        self.variant.validation = theirs or (documents.split.ref("val.") if documents else None)
        self.held_out |= {"documents": self.variant.validation} if self.variant.validation else {}
        return documents

    def _tokenizer(self, documents: Documents | None) -> Job:
        start, data, members = self.start, self.config.data, [self.kind.module]
        if start and self.raw.values.get("tokenizer"):
            self.graph.notices.append(f"tokenizer: {self.config.init} brings its own, so the config's is not used")
        if start and start.adopted:
            inputs = {"start": start.adopted.ref("model/")}
            return self.graph.add("tokenizer", "tokenizer", {}, inputs=inputs, members=members)
        if start:
            files = {name: path for name, path in start.files.items() if "token" in name or "template" in name}
        elif data.tokens and self.kind.kept_with_tokens:
            files = tokenizer_files(data)
        else:
            return plan_tokenizer(self.graph, self.config, self.config.tokenizer, documents)
        return self.graph.add("tokenizer", "tokenizer", {}, files=files, members=members)

    def _train(self, name: str, inputs: dict[str, Ref], own: dict[str, Any] | None = None) -> Job:
        config, start, models = self.config, self.start, self.variant.models
        stage = config.stages[name]
        backend = stage.backend(config.device)
        unused = {"muon_sinkhorn", "mezo"} - {stage.optimizer}
        keyed = stage.dump(without=EXECUTION_KEYS | unused | {"init"}) | {"global_batch": stage.rows * config.world}
        settings: dict[str, Any] = {"seed": config.seed, "backend": backend, name: keyed, **(own or {})}
        reads: dict[str, Any] = {"inputs": {}}
        if models or start:
            parent = list(models)[-1] if models else "start"
            reads = self._with_model("parent", self.folders[parent])
            settings |= {"model": start.changes} if start and not models else {}
            settings |= {"base": f"results/{parent}/model" if self.folders[parent] else None} if stage.lora else {}
        elif self.model.size == "auto":  # The stage picks the shape, under the keys that the user gave.
            settings["model"] = merged(self.model.defaults_for(config.pretrain.seq_len), self.raw.values["model"])
            if not {"batch_size", "grad_accum"} & set(self.raw.values["pretrain"]):
                keyed["global_batch"] = "auto"
        else:
            settings["model"] = self.model.dump(without={"size"})
        needs = {self.model.extra: "model.arch", "jax" if backend == "jax" else None: "device"}
        needs |= {"tensorboard": f"{name}.tensorboard"} if stage.tensorboard else {}
        extras = {extra: key for extra, key in needs.items() if extra}
        self.variant.extras |= extras
        options = self.options | config.dump(only={"processes", "nodes", "sharding"}) | {"extras": list(extras)}
        models[name] = job = self.graph.add(
            name,
            name,
            settings,
            inputs=inputs | reads["inputs"],
            files=reads.get("files"),
            members=[*self.members, BACKENDS[backend][0], *([LORA_MODULE] if stage.lora else [])],
            options=options | {name: stage.dump(only=EXECUTION_KEYS)},
        )
        self.graph.costs[job.key] = self.model, stage
        self.variant.results[name], self.folders[name] = [part_of(job)], job.ref("model/")
        for folder in stage.snapshot_names:
            if {"snapshots", f"{name}/{folder}"} & set(config.eval.models):
                self.folders[f"{name}/{folder}"] = job.ref(f"{folder}/")
        return job

    def _reader(self, stage: str, slot: str, settings: dict[str, Any], folder: Ref | None, **more: Any) -> Job:
        """A job that loads one model."""
        reads, options = self._with_model("model", folder), self.options | more.get("options", {})
        reads["inputs"] |= more.get("inputs", {})
        job = self.graph.add(stage, slot, settings, members=self.members[1:], options=options, **reads)
        self.graph.costs[job.key] = self.model, None
        return job

    def _training(self, documents: Documents | None, tokenizer: Job) -> None:
        config, graph, results, start = self.config, self.graph, self.variant.results, self.start
        inputs = {"tokenizer": tokenizer.ref()}
        limits = {"max_seq_len": self.model.max_seq_len, "can_pack": self.model.packs}
        if start and start.adopted:
            inputs["model"], limits = start.adopted.ref("model/config.json"), {}
        rendering, prepared = Rendering(inputs, limits, self.kind.module), {}
        for name, result, present in (
            ("chats", "chats", config.data.has_chats),
            ("pairs", "preferences", config.data.preferences),
        ):
            if present:
                prepared[name], results[result] = plan_chats(graph, config, rendering, pairs=name == "pairs")
                self.held_out[name] = prepared[name].ref()
        if "pretrain" in config.stages:
            tokens = plan_tokens(graph, config.data, documents, tokenizer, self.kind)
            results["tokens"] = tokens.parts
            self.held_out |= {} if self.variant.validation else {"tokens": tokens.inputs["validation"]}
            own = {"sources": tokens.sources, "data": {"seed": config.data.seed}}
            self._train("pretrain", tokens.inputs | {"tokenizer": tokenizer.ref()}, own)
        if "sft" in config.stages:
            self._train("sft", {"chats": self.held_out["chats"]})
        if "dpo" in config.stages:
            parent = self.folders["sft" if "sft" in config.stages else "start"]
            pairs = {"pairs": self.held_out["pairs"]}
            self.held_out["reference"] = self._reader("reference", "reference", {}, parent, inputs=pairs).ref()
            self._train("dpo", pairs | {"reference": self.held_out["reference"]})
        # Bad chats should stop the run before hours of pretraining, not after.
        graph.waits.setdefault(next(iter(self.variant.models.values())).key, list(prepared.values()))

    def _benchmarks(self) -> dict[str, Ref]:
        """One job per model, so that experiments that share a model share its scores."""
        settings, data = self.config.eval, self.config.data
        names = [source.path for source in settings.tasks if source.path and re.fullmatch(r"[\w-]+", source.path)]
        names = [name for name in names if not Path(os.path.expanduser(name)).exists()]
        local = tuple(source for source in settings.tasks if source.path not in names)
        sources = plan_sources(self.graph, local, "eval.tasks", "task", data.shard_mb)
        inputs, options = numbered("items", [job for source in sources for job in source.jobs]), {"extras": ["eval"]}
        if names:
            inputs["data"] = self.graph.add("fetch_tasks", "fetch_tasks", {"tasks": names}, options=options).ref()
        self.variant.extras["eval"] = "eval.tasks"
        keyed = {"eval": settings.dump(only=TASK_KEYS) | {"tasks": names}}
        jobs = {
            name: self._reader("benchmark", f"benchmark {name}", keyed, folder, inputs=inputs, options=options)
            for name, folder in self.folders.items()
        }
        return {f"tasks/{name}": job.ref() for name, job in jobs.items()}

    def _window(self) -> int | str:
        """`auto` leaves it to each model's folder, which is right only where all of them were pretrained alike."""
        config, base = self.config, self.base.config if self.base else self.config
        alike = (config.init, config.pretrain.seq_len) == (
            base.init,
            base.pretrain.seq_len,
        ) and not config.pretrain.init
        if config.eval.seq_len != "auto" or alike:
            return config.eval.seq_len
        if base.pretrain.seq_len > self.model.max_seq_len:
            raise UserError(f"its model cannot take the base's {base.pretrain.seq_len} tokens. Set eval.seq_len.")
        return base.pretrain.seq_len

    def _evaluate(self) -> Job:
        settings = self.config.eval.dump(without=TASK_KEYS | {"models"}) | {"seq_len": self._window()}
        inputs = {f"model/{name}": folder for name, folder in self.folders.items() if folder} | self.held_out
        job = self.graph.add(
            "evaluate",
            "evaluate",
            {"eval": settings, "seed": self.config.seed},
            inputs=inputs | (self._benchmarks() if self.config.eval.tasks else {}),
            files=self.start.files if self.start else None,
            members=self.members[1:],
            options=self.options,
        )
        self.graph.costs[job.key] = self.model, None
        return job

    def plan(self) -> Variant:
        results, start, documents = self.variant.results, self.start, self._documents()
        if start:
            self.folders["start"] = start.adopted.ref("model/") if start.adopted else None
            results |= {"start": [part_of(start.adopted)]} if start.adopted else {}
        tokenizer = self._tokenizer(documents)
        results["tokenizer"] = [part_of(tokenizer)]
        self._training(documents, tokenizer)
        results["eval"] = [part_of(self._evaluate())]
        for kind in self.model.exports:
            settings = {"format": kind} | ({"export": self.config.export.dump()} if kind == "gguf" else {})
            last = self.folders[list(self.variant.models)[-1]]
            results["export"] = [part_of(self._reader("export", "export", settings, last))]
        return self.variant


def plan_variant(graph: Graph, raw: RawConfig, name: str = "", base: Variant | None = None) -> Variant:
    """An experiment has a `name`, and a `base` that it is compared with."""
    return _Planner(graph, raw, name, base).plan()
