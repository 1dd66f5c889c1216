"""Writes the report when some experiments have failed. It compares the finished ones, and lists the others."""

import os
import subprocess
import sys
from dataclasses import replace

from pipeline.engine.jobs.job_output import INTERRUPTED
from pipeline.engine.planning.plan import Plan
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.store.code import ROOT
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE
from pipeline.store.publishing import Part, publish


def _failure(plan: Plan, run: Variant) -> str | None:
    stages = plan.pipeline.stages
    final_results = [result for result in run.results.values() if result.concludes]
    jobs = plan.graph.ancestors(part.key for result in final_results for part in result.parts).values()
    pending = [job for job in jobs if job.key in plan.pending]
    for job in pending:
        error = Entry.of(STORE, job).error_file
        if error.exists() and (reason := error.read_text(encoding="utf-8")) != INTERRUPTED:
            # A data stage's error may quote the user's text.
            if plan.config.report.include_text or stages[job.stage].trains:
                return f"failed in {job.stage}: {reason.removeprefix(job.stage + ': ')}"
            return f"failed in {job.stage}"
    return "has not finished" if pending else None


def compare_finished_runs(plan: Plan) -> str:
    """Runs the report's job directly, as its rule would wait for every experiment. Returns a message for the user."""
    plan.main.failures = {name: failure for name, run in plan.runs.items() if (failure := _failure(plan, run))}
    finished = len(plan.runs) - len(plan.main.failures)
    if not finished:
        raise UserError("no run has finished yet, so there is nothing to report")
    for stage in plan.pipeline.stages.values():
        if stage.compares and stage.plan and stage.publishes:
            (job,) = stage.plan(plan.main)
            job_file = Entry.of(STORE, job).job_file
            job.write(job_file)
            command = [sys.executable, "-P", "-m", job.modules[0], str(job_file)]
            if subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=False).returncode:
                raise UserError(f"the {stage.name} could not be written")
            publish(replace(plan.publications[stage.publishes.name], parts=[Part(job.entry_name)]), STORE)
    return f"results/report.html shows {finished} of {len(plan.runs)} runs as finished"
