"""Runs Snakemake in a fork of a server that has imported it, which saves two thirds of a short run's time.

This module must not import `pipeline`: the Snakefile decides which copy of it runs. Jobs start as usual.
"""

import atexit
import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["snakemake.cli", "snakemake.report.html_reporter", "smart_open", "pydantic.main"])


def _main(arguments, folder, environment, output_file):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    output = os.open(output_file, os.O_WRONLY | os.O_APPEND)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output, stream.fileno())
    sys.argv = ["snakemake", *arguments]
    if workflow := sys.modules.get("snakemake.workflow"):
        workflow.Workflow._rundir = str(folder)  # Snakemake notes the current folder when it is imported.
    try:
        runpy.run_module("snakemake", run_name="__main__", alter_sys=True)
    finally:
        atexit._run_exitfuncs()  # A process of `multiprocessing` would leave without them.


def run_snakemake(arguments, folder):
    """Returns the exit status, and all that it printed."""
    with tempfile.NamedTemporaryFile() as output:
        process = CONTEXT.Process(target=_main, args=(arguments, folder, dict(os.environ), output.name))
        process.start()
        process.join()
        return process.exitcode, Path(output.name).read_text()
