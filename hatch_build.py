"""Puts the workflow's files into the wheel. An editable install uses those of the checkout instead."""

from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class WorkflowFiles(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            for name in ("Snakefile", "rules", "config", "profiles", "envs"):
                build_data["force_include"][name] = f"pipeline/workflow/{name}"
