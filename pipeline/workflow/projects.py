"""`snakelm init` and `snakelm run`: a project in any folder."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path

from pipeline.config.loading import read_file
from pipeline.errors import UserError
from pipeline.machine import available_cpus
from pipeline.workflow.locations import DEFAULT_CONFIG, workflow_folder


def init(folder: Path) -> None:

    target = folder / DEFAULT_CONFIG.parent
    if target.exists():
        raise UserError(f"{target}: already exists, and init replaces nothing. Name another folder.")
    shutil.copytree(workflow_folder() / DEFAULT_CONFIG.parent, target, copy_function=shutil.copyfile)
    print(f"Wrote {folder / DEFAULT_CONFIG}, which is the demo. Edit it, or try it as it is:")
    print(f"  cd {shlex.quote(str(folder))} && snakelm run")


def run(options: list[str]) -> None:
    """Becomes Snakemake, so that signals reach it. The workflow forwards them, and clears a dead run's lock."""

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="+", action="extend", default=[], type=Path)
    for path in parser.parse_known_args(options)[0].configfile:
        read_file(path)  # Snakemake's own message for bad YAML has no line.
    defaults = ["--cores", str(available_cpus()), "--snakefile", str(workflow_folder() / "Snakefile")]
    os.execv(sys.executable, [sys.executable, "-P", "-m", "snakemake", *defaults, *options])
