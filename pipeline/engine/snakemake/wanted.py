"""Tells whether a run's targets lead to a file, before Snakemake has built its graph that far."""

import os
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

from snakemake.exceptions import WorkflowError

from pipeline.store.jobs import STORE


def _inputs(rule: Any, wildcards: dict[str, str]) -> list[str]:
    """Snakemake reports a failing input function itself, if it needs the rule."""
    with suppress(WorkflowError):
        return [str(file) for file in rule.expand_input(wildcards)[0]]
    return []


def is_wanted(files: Collection[str], dag: Any, own_rules: Collection[Any]) -> bool:
    """One of the files is a target, or the user's own rules lead from a target to it."""
    targets = [str(file) for file in dag.targetfiles]
    for rule in dag.targetrules:
        targets += _inputs(rule, {}) if rule in own_rules else map(str, rule.output)
    seen = set()
    # With the rules that led to each file: one whose input matches its own output would lead on for ever.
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
