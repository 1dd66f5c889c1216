"""The report of the runs that have finished, which names the others as failed or unfinished."""

import os
import subprocess
import sys

from pipeline.config.training import STAGES
from pipeline.errors import UserError
from pipeline.planning.code import ROOT
from pipeline.planning.plan import Plan
from pipeline.planning.variant import Variant
from pipeline.store.publishing import publish


def _failure(plan: Plan, run: Variant) -> str | None:
    jobs = plan.graph.ancestors(plan.graph.jobs[run.results["eval"][0].key]).values()
    pending = [job for job in jobs if job.key in plan.pending]
    for job in pending:
        if (error := plan.entry(job).error_file).exists():
            # A message about a source can quote its text.
            shown = plan.config.report.include_text or job.stage in STAGES
            return f"failed in {job.stage}" + (
                f": {error.read_text(encoding='utf-8').removeprefix(job.stage + ': ')}" if shown else ""
            )
    return "has not finished" if pending else None


def write_partial_report(plan: Plan) -> str:
    """Snakemake cannot: the report's rule waits for every run. Returns what to tell the user."""
    failures = {name: failure for name, run in plan.runs.items() if (failure := _failure(plan, run))}
    if len(failures) == len(plan.runs):
        raise UserError("no run has finished yet, so there is nothing to report")
    publication = plan.report(plan.runs, failures)
    job = plan.graph.jobs[publication.parts[0].key]
    job.write(plan.entry(job).job_file)
    command = [sys.executable, "-P", "-m", "pipeline.stages.report", str(plan.entry(job).job_file)]
    if subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False).returncode:
        raise UserError("the report could not be written")
    publish(publication, plan.store)
    return f"results/report.html shows {len(plan.runs) - len(failures)} of {len(plan.runs)} runs as finished"
