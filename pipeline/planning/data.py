"""Plans the data stages: from sources to documents, the tokenizer, token files and packed chats."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pipeline.config.data import CleanSettings, DataSettings
from pipeline.config.root import Config
from pipeline.config.tokenizers import TokenizerSettings
from pipeline.errors import UserError
from pipeline.planning.files import visible_files
from pipeline.planning.graph import Graph
from pipeline.planning.sources import Ingested, plan_sources
from pipeline.store.jobs import Job, Ref
from pipeline.store.publishing import Part


def part_of(job: Job, names: dict[str, str] | None = None, source: str | None = None) -> Part:
    return Part(f"{job.stage}/{job.key}", names, source)


def numbered(prefix: str, jobs: list[Job], part: str = "") -> dict[str, Ref]:
    return {f"{prefix}/{index}": job.ref(part) for index, job in enumerate(jobs)}


def _all_jobs(sources: list[Ingested]) -> list[Job]:
    return [job for source in sources for job in source.jobs]


def _shard_name(index: int, count: int, suffix: str, stem: str = "train") -> str:
    return f"{stem}{suffix}" if count == 1 else f"{stem}-{index:05d}{suffix}"


@dataclass
class Documents:
    split: Job
    shards: list[tuple[Ingested, Job]]
    parts: list[Part]


@dataclass
class Tokens:
    inputs: dict[str, Ref]
    """`train/<n>` for each shard, and `validation`."""
    sources: list[dict[str, Any]]
    """The weight and the shard count of each source, in order."""
    parts: list[Part] = field(default_factory=list)


def _benchmarks(graph: Graph, clean: CleanSettings, key: str, shard_mb: float) -> dict[str, Ref]:
    sources = plan_sources(graph, clean.benchmarks, f"{key}.benchmarks", "benchmark", shard_mb)
    return numbered("benchmark", _all_jobs(sources))


def plan_documents(graph: Graph, data: DataSettings, ranked_on: Ref | None = None) -> Documents:
    """`ranked_on` are the validation documents of another run. They are held out here too."""
    text = plan_sources(graph, data.text, "data.text", "text", data.shard_mb)
    named = plan_sources(graph, data.validation, "data.validation", "validation", data.shard_mb)
    shards = [
        (source, job, [index, count])
        for source in text
        for job, count in zip(source.jobs, source.shards, strict=True)
        for index in range(count)
    ]
    rules = data.clean.dump(only={"exact_duplicates", "near_duplicates", "similarity", "min_chars", "max_chars"})
    prints = [
        graph.add(
            "fingerprint",
            f"fingerprint {number}",
            {"shard": shard, "near_duplicates": data.clean.near_duplicates},
            inputs={"documents": job.ref()},
        )
        for number, (_, job, shard) in enumerate(shards)
    ]
    splitting = {} if named or ranked_on else data.dump(only={"seed", "validation_fraction", "max_validation_mb"})
    split = graph.add(
        "split",
        "split",
        {"data": splitting | {"clean": rules}, "shards": [shard for _, _, shard in shards]},
        inputs=numbered("documents", [job for _, job, _ in shards])
        | numbered("fingerprints", prints)
        | numbered("validation", _all_jobs(named))
        | ({"ranked on/0": ranked_on} if ranked_on else {}),
    )
    benchmarks = _benchmarks(graph, data.clean, "data.clean", data.shard_mb)
    documents = Documents(split, [], [part_of(job, {}, source.label) for source in text + named for job in source.jobs])
    documents.parts.append(part_of(split, {"val.parquet": "val.parquet"}))
    for number, (source, job, shard) in enumerate(shards):
        verdicts = f"verdicts-{number:05d}.npy"
        clean = graph.add(
            "clean",
            f"clean {number}",
            {"shard": shard, "data": {"clean": data.clean.dump(only={"decontaminate", "overlap", "ngram"})}},
            inputs={"documents": job.ref(), "verdicts": split.ref(verdicts), "validation": split.ref("val.")}
            | benchmarks,
            options={"label": source.label},
        )
        documents.shards.append((source, clean))
        documents.parts.append(
            part_of(clean, {"train.parquet": _shard_name(number, len(shards), ".parquet")}, source.label)
        )
    return documents


def plan_tokenizer(graph: Graph, config: Config, tokenizer: TokenizerSettings, documents: Documents | None) -> Job:
    settings: dict[str, Any] = {"tokenizer": tokenizer.dump()}
    inputs: dict[str, Ref] = {}
    files: dict[str, Path] = {}
    if tokenizer.learns and documents:
        inputs = numbered("train", [job for _, job in documents.shards])
        settings["data"] = {"seed": config.data.seed}
    options = {}
    if tokenizer.location and (path := Path(os.path.expanduser(tokenizer.location))).exists():
        files = {name: file for name, file in visible_files(path).items() if path.is_file() or "token" in name}
        settings["tokenizer"]["name"], options["name"] = "local", str(path)
    stage = "fetch_tokenizer" if tokenizer.location and not files else "tokenizer"
    return graph.add(
        stage, "tokenizer", settings, inputs=inputs, files=files, members=[tokenizer.module], options=options
    )


def _required_files(folder: str, key: str, patterns: tuple[str, ...]) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for pattern in patterns:
        found = sorted(Path(os.path.expanduser(folder)).glob(pattern))
        if not found:
            raise UserError(f"{key}: {Path(folder) / pattern.replace('*', '')} does not exist")
        files |= {path.name: path for path in found}
    return files


def plan_tokens(
    graph: Graph, data: DataSettings, documents: Documents | None, tokenizer: Job, kind: type[TokenizerSettings]
) -> Tokens:
    def add(slot: str, side: str, inputs: dict[str, Ref], files: dict[str, Path] | None = None) -> Job:
        inputs = inputs | {"tokenizer": tokenizer.ref()}
        return graph.add("tokens", slot, {"side": side}, inputs=inputs, files=files, members=[kind.module])

    stem, val_stem, suffix = kind.token_files
    val_name = val_stem + suffix
    train: list[tuple[str | None, Job]]
    if documents:
        train = [
            (source.label, add(f"tokens {number}", "train", {"documents": job.ref("train.")}))
            for number, (source, job) in enumerate(documents.shards)
        ]
        validation = add("tokens of validation", "val", {"documents": documents.split.ref("val.")})
        weights = {source.label: source.weight for source, _ in documents.shards}
        sources = [
            {"weight": weight, "shards": sum(name == label for name, _ in train)} for label, weight in weights.items()
        ]
    else:
        files = _required_files(data.tokens or "", "data.tokens", (f"{stem}*{suffix}", val_name))
        validation = add("tokens of validation", "val", {}, {val_name: files.pop(val_name)})
        train = [(None, add(f"tokens {number}", "train", {}, {name: files[name]})) for number, name in enumerate(files)]
        sources = [{"weight": 1.0, "shards": len(train)}]
    parts = [
        part_of(job, {"tokens.bin": _shard_name(number, len(train), suffix, stem)}, label)
        for number, (label, job) in enumerate(train)
    ]
    parts.append(part_of(validation, {"tokens.bin": val_name}))
    if kind.kept_with_tokens:
        parts.insert(0, part_of(tokenizer))
    return Tokens(numbered("train", [job for _, job in train]) | {"validation": validation.ref()}, sources, parts)


def tokenizer_files(data: DataSettings) -> dict[str, Path]:
    """Of a tokenizer that is kept in the folder of its token files."""
    return _required_files(data.tokens or "", "data.tokens", ("tokenizer_config.json", "*_tokenizer.json"))


@dataclass(frozen=True)
class Rendering:
    """What turning chats into rows needs to know of the model."""

    inputs: dict[str, Ref]
    """The tokenizer, and the config of a model that planning has not seen."""
    limits: dict[str, Any]
    module: str


def plan_chats(graph: Graph, config: Config, rendering: Rendering, *, pairs: bool = False) -> tuple[Job, list[Part]]:
    """The chats, or the preference pairs."""
    data, (stage, trainer) = config.data, ("preferences", "dpo") if pairs else ("chats", "sft")

    def read(key: str) -> list[Ingested]:
        return plan_sources(
            graph, getattr(data, key), f"data.{key}", "preferences" if pairs else "chats", data.shard_mb
        )

    train, named = read(stage), [] if pairs else read("chat_validation")
    keys = {"seed", "include_reasoning"} | (set() if named else {"chat_validation_fraction", "max_validation_chats"})
    settings = {
        "data": data.dump(only=keys) | {"chat_clean": data.chat_clean.dump(without={"benchmarks"})},
        "weights": [source.weight for source in train],
        trainer: {"seq_len": getattr(config, trainer).seq_len},
        "model": rendering.limits,
    }
    inputs = numbered("train", _all_jobs(train)) | numbered("validation", _all_jobs(named))
    inputs |= _benchmarks(graph, data.chat_clean, "data.chat_clean", data.shard_mb) | rendering.inputs
    files = None
    if data.chat_tokens and not pairs:
        files = _required_files(data.chat_tokens, "data.chat_tokens", ("train.pt", "val.pt"))
    job = graph.add(stage, stage, settings, inputs=inputs, files=files, members=[rendering.module])
    return job, [*(part_of(one, {}, source.label) for source in train + named for one in source.jobs), part_of(job)]
