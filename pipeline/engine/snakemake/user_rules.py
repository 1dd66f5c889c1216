"""Inspects the rules of a Snakefile that includes ours, before Snakemake has built its graph.

Such a rule may create one of the config's data sources, or read one of our results.
"""

import os
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePath
from typing import Any

from snakemake.exceptions import WorkflowError

from pipeline.config.base import Settings
from pipeline.config.data import Source
from pipeline.config.root import Config
from pipeline.store.jobs import STORE


def _sources(settings: Settings) -> Iterator[Source]:
    for _, value in settings:
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, Source):
                yield item
            elif isinstance(item, Settings):
                yield from _sources(item)


def named_paths(config: Config) -> set[str]:
    """Every value in the config that may be a local file, folder or glob."""
    names = [source.path or source.hub for source in _sources(config) if not source.url]
    if tokens := config.data.tokens:
        names += [tokens.folder, *tokens.train, tokens.val]
    names += [config.data.chat_tokens, config.tokenizer.location, config.init]
    return {os.path.normpath(os.path.expanduser(name)) for name in names if name}


def _covers(source: str, output: str) -> bool:
    """Whether the source is the output, contains it, matches it as a glob, or lies inside it."""
    whole, part = (PurePath(os.path.abspath(name)) for name in (source, output))
    if part.is_relative_to(whole) or whole.is_relative_to(part):
        return True
    return any(fnmatchcase(str(path), str(whole).replace("**/", "*")) for path in (part, *part.parents))


def made_sources(paths: Iterable[str], rules: Iterable[Any]) -> list[str]:
    """The outputs of these rules that are sources. They must be built before planning, as keys hash their bytes."""
    made = set()
    for rule in rules:
        fixed = [str(output) for output in rule.output if not output.contains_wildcard()]
        for path in paths:
            made |= {output for output in fixed if _covers(path, output)}
            if not fixed and "*" not in path and rule.is_producer(path):
                made.add(path)
    return sorted(made)


def _inputs(rule: Any, wildcards: dict[str, str]) -> list[str]:
    """Empty if an input function fails. Snakemake reports that itself if it needs the rule."""
    with suppress(WorkflowError):
        return [str(file) for file in rule.expand_input(wildcards)[0]]
    return []


def is_wanted(files: Collection[str], dag: Any, own_rules: Collection[Any]) -> bool:
    """Whether one of the files is a target of this run, or an input of a target through the user's rules."""
    targets = [str(file) for file in dag.targetfiles]
    for rule in dag.targetrules:
        targets += _inputs(rule, {}) if rule in own_rules else map(str, rule.output)
    seen = set()
    # Each file comes with the rules that led to it, since a rule whose input matches its own output would loop.
    pending: list[tuple[str, tuple[Any, ...]]] = [(file, ()) for file in targets]
    while pending:
        file, route = pending.pop()
        if os.path.relpath(file) in files:
            return True
        if file in seen or Path(file).is_relative_to(STORE):
            continue
        seen.add(file)
        for rule in own_rules:
            if rule not in route and rule.is_producer(file):
                pending += [(earlier, (*route, rule)) for earlier in _inputs(rule, rule.get_wildcards(file))]
    return False
