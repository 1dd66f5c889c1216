"""Plans the report's job. Of the data stages it reads only the manifests, so their files may have been pruned."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pipeline.config.base import flattened
from pipeline.config.loading import RawConfig
from pipeline.planning.data import numbered
from pipeline.planning.graph import Graph
from pipeline.planning.variant import Variant
from pipeline.store.jobs import Job, Ref

_URL_SECRETS = re.compile(r"(?<=://)[^/@\s]*@|(?<=\?)\S+")


def _shareable(value: Any, *, text: bool) -> Any:
    """Without the passwords and queries of URLs, and without prompts unless `text` may be shown."""
    if isinstance(value, Mapping):
        kept = (key for key in value if text or str(key).rpartition(".")[2] != "prompts")
        return {str(key): _shareable(value[key], text=text) for key in kept}
    if isinstance(value, list | tuple):
        return [_shareable(item, text=text) for item in value]
    return _URL_SECRETS.sub("", value) if isinstance(value, str) and "://" in value else value


def _values(run: Variant, keys: Iterable[str]) -> dict[str, Any]:
    resolved = flattened(run.config.dump(without={"experiments", "sweep"}))

    def sources(key: str) -> str | None:
        origin = re.compile(rf"{re.escape(key)}\.\d+\.(path|hub|synthetic)")
        return ", ".join(value for name, value in resolved.items() if value and origin.fullmatch(name)) or None

    return {key: run.changes.get(key, resolved[key] if key in resolved else sources(key)) for key in keys}


def _differing(runs: Mapping[str, Variant]) -> dict[str, dict[str, Any]]:
    """Each run's value of the keys that differ: those that experiments set, and those that a family does."""
    keys = dict.fromkeys(key for run in runs.values() for key in run.changes)
    for run in runs.values():
        keys |= dict.fromkeys(f"{stage}.{key}" for stage in run.models for key in run.model.section_defaults(stage))
    values = {name: _values(run, keys) for name, run in runs.items()}
    varied = [key for key in keys if len({str(own[key]) for own in values.values()}) > 1]
    return {name: {key: own[key] for key in varied} for name, own in values.items()}


def plan_report(
    graph: Graph, raw: RawConfig, runs: Mapping[str, Variant], failures: Mapping[str, str], configfiles: Sequence[str]
) -> Job:
    """`failures` are the runs without results, and what became of each."""
    own, inputs = next(iter(runs.values())).config.report, dict[str, Ref]()
    described = []
    for number, (name, differing) in enumerate(_differing(runs).items()):
        sources: dict[str, str] = {}
        for result, parts in runs[name].results.items() if name not in failures else ():
            if result != "export":
                jobs = [graph.jobs[part.key] for part in parts]
                refs = numbered(f"{number}/{result}", jobs, "" if result == "eval" else "metrics.jsonl")
                inputs |= refs
                sources |= {key: part.source for key, part in zip(refs, parts, strict=True) if part.source}
        if name not in failures:  # The jobs that publish nothing still took time.
            hidden = graph.ancestors(graph.jobs[runs[name].results["eval"][0].key]).values()
            listed = {ref.key for ref in inputs.values()}
            inputs |= numbered(f"{number}/other", [job for job in hidden if job.key not in listed], "metrics.jsonl")
        settings = _shareable(differing, text=own.include_text)
        described.append({"name": name, "settings": settings, "sources": sources, "failure": failures.get(name)})
    provenance = {"config": _shareable(raw.values, text=own.include_text), "configfiles": list(configfiles)}
    settings = {"report": own.dump(), "runs": described}
    return graph.add("report", "report", settings, inputs=inputs, options=provenance, reads_manifests=True)
