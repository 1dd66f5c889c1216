"""Finds out which config the user gave Snakemake, and reads it as a `RawConfig`."""

import json
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from snakemake.utils import update_config

from pipeline.config.loading import RawConfig, read_config, refuse_untyped_schema
from pipeline.engine.locations import DEFAULT_CONFIG, workflow_folder
from pipeline.errors import UserError
from pipeline.store.jobs import STORE, portable
from pipeline.store.publishing import published


@dataclass(frozen=True)
class Invocation:
    raw: RawConfig
    configfiles: list[str]
    """The config files that the user named."""
    record: dict[str, Any]
    """What `snakelm prune` and `snakelm report` need to plan the same again."""
    default: Path | None = None
    """The demo's config file, if it is used because the user named none."""
    is_section: bool = False
    """The config is one section of Snakemake's, or was built by Python code, so `--config` cannot set its keys."""

    def refuse_to_replace(self) -> None:
        """Stops a forgotten --configfile from replacing the user's results with the demo's."""
        if self.default is None:
            return
        for record in published(STORE).values():
            files = record["configfiles"]
            if files and [Path(file).resolve() for file in files] != [self.default.resolve()]:
                raise UserError(
                    f"results/ was made with --configfile {shlex.join(files)}, and this run has none. To use that "
                    "config again, repeat the command with:\n"
                    f"  --configfile {shlex.join(str(Path(file).absolute()) for file in files)}\n"
                    f"To replace those results with the demo's, pass --configfile {shlex.quote(str(self.default))}."
                )


def read_invocation(workflow: Any, config: dict[str, Any]) -> Invocation:
    """If `config` came straight from files, they are read again: Snakemake loses line numbers and misreads `1e-3`."""
    on_command_line = [portable(Path(file)) for file in workflow.overwrite_configfiles]
    in_snakefile = [name for file in workflow.configfiles if (name := portable(Path(file))) not in on_command_line]
    files = list(dict.fromkeys([*in_snakefile, *on_command_line]))
    overrides = dict(workflow.config_settings.config or {})
    refuse_untyped_schema(overrides)
    from_files: dict[str, Any] = {}
    for values in [*(yaml.safe_load(Path(file).read_bytes()) or {} for file in files), overrides]:
        update_config(from_files, values)

    if not config or config == from_files:
        # --configfile replaces the demo. Snakemake's `configfile:` would merge the two.
        demo = DEFAULT_CONFIG if DEFAULT_CONFIG.exists() else workflow_folder() / DEFAULT_CONFIG
        default = None if files else demo
        read = [portable(default)] if default else files
        raw = read_config(list(map(Path, read)), overrides)
        return Invocation(raw, files, {"configfiles": read, "overrides": overrides}, default)

    # A Snakemake `module` was given one section of the files, or Python code built the config.
    if section := next((name for name, values in from_files.items() if values == config), None):
        raw = read_config(list(map(Path, files)), overrides).section(section)
    else:
        raw = read_config([], json.loads(json.dumps(config, default=str)), "the Snakefile's config")
    return Invocation(raw, files, {"configfiles": [], "overrides": raw.values}, is_section=True)
