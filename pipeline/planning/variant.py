"""Plans one whole run of a config: its jobs, and what is published from them."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.config.loading import RawConfig
from pipeline.config.models import ModelSettings, model_settings
from pipeline.config.root import Config
from pipeline.config.tokenizers import TOKENIZERS, TokenizerSettings
from pipeline.config.training import EXECUTION_KEYS, TrainSettings
from pipeline.errors import UserError
from pipeline.planning.data import (
    numbered,
    part_of,
    plan_chats,
    plan_documents,
    plan_tokenizer,
    plan_tokens,
    tokenizer_files,
)
from pipeline.planning.files import visible_files
from pipeline.planning.graph import Graph
from pipeline.store.jobs import Job, Ref
from pipeline.store.manifests import read_versioned
from pipeline.store.publishing import Part


@dataclass
class Variant:
    """The parts of each result by its name, in the order of the workflow."""

    results: dict[str, list[Part]] = field(default_factory=dict)
    models: dict[str, Job] = field(default_factory=dict)
    waits: dict[str, Job] = field(default_factory=dict)
    """Job key to a job that should come first although it is no input."""


@dataclass(frozen=True)
class Start:
    """A model folder given as `init`."""

    model: ModelSettings
    tokenizer: type[TokenizerSettings]
    files: dict[str, Path]


def _read_start(raw: RawConfig, config: Config) -> Start:
    key, folder = "sft.init" if config.sft.init else "pretrain.init", Path(os.path.expanduser(config.init or ""))
    where = f"{raw.place(key)}: {key}"
    if not (folder / "config.json").is_file():
        raise UserError(f"{where}: {folder} is not a model folder: it has no config.json")
    model = model_settings(read_versioned(folder / "config.json", "snakelm")["model"])
    kind = read_versioned(folder / "tokenizer_config.json", "snakelm")["kind"]
    for name in set(raw.values.get("model") or ()) - {"size", "dropout"}:
        if getattr(config.model, name) != getattr(model, name, None):
            theirs = getattr(model, name, None)
            raise UserError(f"{where}: {folder} has model.{name} = {theirs}, unlike the config. Remove that key.")
    if "dropout" in (raw.values.get("model") or ()):
        model = model_settings(model.dump() | config.model.dump(only={"dropout"}))
    for name, section in (("pretrain", config.pretrain), ("sft", config.sft), ("eval", config.eval)):
        if isinstance(section.seq_len, int) and section.seq_len > model.max_seq_len and raw.values.get(name):
            raise UserError(f"{where}: {name}.seq_len exceeds the max_seq_len of {folder} ({model.max_seq_len})")
    files = {name: path for name, path in visible_files(folder).items() if "/" not in name and name != "README.md"}
    return Start(model, TOKENIZERS[kind], files)


def _training(config: Config, name: str, stage: TrainSettings) -> tuple[dict[str, Any], dict[str, Any]]:
    """A training stage's settings for its key, and its options."""
    keyed = stage.dump(without=EXECUTION_KEYS | {"init"}) | {"global_batch": stage.rows}
    options = {"device": config.device, name: stage.dump(only=EXECUTION_KEYS)}
    return {"seed": config.seed, "backend": "torch", name: keyed}, options


def plan_variant(graph: Graph, raw: RawConfig, prefix: str = "") -> Variant:
    """`prefix` keeps the slots of a variant's own stages apart from those of the main run."""
    config, variant = raw.validate(), Variant()
    data = config.data
    start = _read_start(raw, config) if config.init else None
    model = start.model if start else config.model
    kind = start.tokenizer if start else type(config.tokenizer)
    tokenizer_module = kind.module
    members = [model.module, tokenizer_module]

    documents = plan_documents(graph, data) if data.text else None
    if documents:
        variant.results["data"] = documents.parts
    if start:
        files = {name: path for name, path in start.files.items() if "token" in name}
        tokenizer = graph.add("tokenizer", "tokenizer", {}, files=files, members=[tokenizer_module])
        if raw.values.get("tokenizer"):
            graph.notices.append(f"tokenizer: {config.init} brings its own, so the config's is not used")
    elif data.tokens and kind.kept_with_tokens:
        tokenizer = graph.add("tokenizer", "tokenizer", {}, files=tokenizer_files(data), members=[tokenizer_module])
    else:
        tokenizer = plan_tokenizer(graph, config, config.tokenizer, documents)
    variant.results["tokenizer"] = [part_of(tokenizer)]

    held_out: dict[str, Ref] = {"documents": documents.split.ref("val.")} if documents else {}
    tokens = None
    if (documents or data.tokens) and not config.sft.init:
        tokens = plan_tokens(graph, data, documents, tokenizer, kind)
        variant.results["tokens"] = tokens.parts
        held_out = held_out or {"tokens": tokens.inputs["validation"]}
    chats = None
    if data.has_chats:
        chats, variant.results["chats"] = plan_chats(graph, config, model, tokenizer, tokenizer_module)
        held_out["chats"] = chats.ref()

    # With `size: auto` the stage picks the shape, under the keys that the user gave.
    shape = dict(raw.values["model"]) if model.size == "auto" and not start else model.dump(without={"size"})
    start_files = start.files if start else None
    if tokens:
        settings, options = _training(config, "pretrain", config.pretrain)
        if shape.get("size") == "auto" and not {"batch_size", "grad_accum"} & set(raw.values["pretrain"]):
            settings["pretrain"]["global_batch"] = "auto"
        settings |= {"model": shape, "sources": tokens.sources, "data": {"seed": data.seed}}
        inputs = tokens.inputs | {"tokenizer": tokenizer.ref()}
        variant.models["pretrain"] = pretrain = graph.add(
            "pretrain",
            f"{prefix}pretrain",
            settings,
            inputs=inputs,
            files=start_files,
            members=members,
            options=options,
        )
        if chats:  # Bad chats should stop the run before hours of pretraining, not after.
            variant.waits[pretrain.key] = chats
    if chats:
        settings, options = _training(config, "sft", config.sft)
        inputs = {"chats": chats.ref()} | ({"parent": variant.models["pretrain"].ref("model/")} if tokens else {})
        variant.models["sft"] = graph.add(
            "sft",
            f"{prefix}sft",
            settings if tokens else settings | {"model": shape},
            inputs=inputs,
            files=None if tokens else start_files,
            members=members,
            options=options,
        )
    variant.results |= {name: [part_of(job)] for name, job in variant.models.items()}

    evaluate = graph.add(
        "evaluate",
        f"{prefix}evaluate",
        {"eval": config.eval.dump(), "seed": config.seed},
        inputs={f"model/{name}": job.ref("model/") for name, job in variant.models.items()} | held_out,
        files=None if tokens else start_files,
        members=members,
        options={"device": config.device},
    )
    variant.results["eval"] = [part_of(evaluate)]
    variant.results["report"] = [part_of(_plan_report(graph, variant, prefix))]
    return variant


def _plan_report(graph: Graph, variant: Variant, prefix: str) -> Job:
    """Of the data stages the report reads only the manifests, so their files may have been pruned."""
    inputs: dict[str, Ref] = {}
    sources: dict[str, str] = {}
    for name, parts in variant.results.items():
        jobs = [graph.jobs[part.key] for part in parts]
        refs = numbered(name, jobs, "" if name == "eval" else "metrics.jsonl")
        inputs |= refs
        sources |= {key: part.source for key, part in zip(refs, parts, strict=True) if part.source}
    return graph.add("report", f"{prefix}report", {"sources": sources}, inputs=inputs, reads_manifests=True)
