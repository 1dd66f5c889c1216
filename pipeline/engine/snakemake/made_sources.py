"""Finds the sources of a config that a rule of the user's makes. Keys need their bytes, so they are made first."""

import os
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any

from pipeline.config.base import Settings
from pipeline.config.data import Source
from pipeline.config.root import Config


def _sources(settings: Settings) -> Iterator[Source]:
    for _, value in settings:
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, Source):
                yield item
            elif isinstance(item, Settings):
                yield from _sources(item)


def named_paths(config: Config) -> set[str]:
    """All that may be a local file, folder or glob."""
    names = [source.path or source.hub for source in _sources(config) if not source.url]
    if tokens := config.data.tokens:
        names += [tokens.folder, *tokens.train, tokens.val]
    names += [config.data.chat_tokens, config.tokenizer.location, config.init]
    return {os.path.normpath(os.path.expanduser(name)) for name in names if name}


def _covers(source: str, output: str) -> bool:
    """The source is this output, holds it, matches it, or lies in it."""
    whole, part = (PurePath(os.path.abspath(name)) for name in (source, output))
    if part.is_relative_to(whole) or whole.is_relative_to(part):
        return True
    return any(fnmatchcase(str(path), str(whole).replace("**/", "*")) for path in (part, *part.parents))


def made_sources(paths: Iterable[str], rules: Iterable[Any]) -> list[str]:
    """The outputs of these rules to ask for."""
    made = set()
    for rule in rules:
        fixed = [str(output) for output in rule.output if not output.contains_wildcard()]
        for path in paths:
            made |= {output for output in fixed if _covers(path, output)}
            if not fixed and "*" not in path and rule.is_producer(path):
                made.add(path)
    return sorted(made)
