"""The commands `snakelm init` and `snakelm run`, with which a project can live in any folder."""

import argparse
import os
import shlex
import shutil
import sys
from pathlib import Path

from pipeline.config.loading import read_file
from pipeline.engine.locations import DEFAULT_CONFIG, workflow_folder
from pipeline.errors import UserError
from pipeline.machine import available_cpus

OPTIONS_VARIABLE = "SNAKELM_RUN_OPTIONS"
"""Tells the workflow how `snakelm run` was called, so that it can print commands of the same kind."""
SNAKEFILE_NAMES = ("Snakefile", "snakefile", "workflow/Snakefile", "workflow/snakefile")
OWN_DATA = Path("config/my.yaml")
# Like `python -m snakemake`, but without the traceback that an early Ctrl-C would print.
SNAKEMAKE = """import runpy
try: runpy.run_module("snakemake", run_name="__main__", alter_sys=True)
except KeyboardInterrupt: raise SystemExit(130)"""


def init(folder: Path) -> None:
    target = folder / DEFAULT_CONFIG.parent
    if target.exists():
        raise UserError(f"{target}: already exists, and init replaces nothing. Name another folder.")
    shutil.copytree(workflow_folder() / DEFAULT_CONFIG.parent, target, copy_function=shutil.copyfile)
    enter = "" if folder.resolve() == Path.cwd() else f"cd {shlex.quote(str(folder))} && "
    print(f"Wrote {folder / DEFAULT_CONFIG}, which is the demo. To try it:")
    print(f"  {enter}snakelm run")
    print(f"Wrote {folder / OWN_DATA}, for your own data. Name your files in it, then:")
    print(f"  {enter}snakelm run --configfile {OWN_DATA}")


def _snakefile(directory: Path | None) -> Path:
    """The user's Snakefile in `--directory` or in the current folder, or else snakelm's."""
    own = (folder / name for folder in filter(None, (directory, Path())) for name in SNAKEFILE_NAMES)
    return next(filter(Path.is_file, own), workflow_folder() / "Snakefile")


def _runs_here(options: list[str]) -> bool:
    from snakemake.cli import parse_args

    return parse_args(options)[1].executor in (None, "local", "dryrun", "touch")


def run(options: list[str]) -> None:
    """Replaces this process with Snakemake, so that signals reach it directly.

    A user's Snakefile runs without snakelm's profile, which would make their rules ignore changed code and params.
    """
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--configfile", "--configfiles", nargs="+", action="extend", default=[], type=Path)
    parser.add_argument("--directory", "-d", type=Path)
    parser.add_argument("--profile", "--executor", "-e", dest="placement", default=os.environ.get("SNAKEMAKE_PROFILE"))
    given = parser.parse_known_args(options)[0]
    for path in given.configfile:
        read_file(path)  # Snakemake's own message for bad YAML has no line.
    os.environ[OPTIONS_VARIABLE] = shlex.join(options)
    defaults = ["--snakefile", str(_snakefile(given.directory))]
    if not given.placement or _runs_here([*defaults, *options]):  # On a cluster it would cap each job's threads.
        defaults += ["--cores", str(available_cpus())]
    os.execv(sys.executable, [sys.executable, "-P", "-c", SNAKEMAKE, *defaults, *options])
