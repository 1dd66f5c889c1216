"""Plans a run again in its middle, when a search has finished whose findings are part of other jobs' keys.

For example, `scan` searches the pretraining text for held-out prompts, and the key of `clean` holds what it found:

1. The first plan assumes that `scan` will find what it found last time. So the keys of `clean`, and of every job after
   it, are provisional.
2. Those jobs get the output of the Snakemake checkpoint `replan` as an extra input, and `replan` waits for `scan`.
3. When `replan` has run, the adapter makes a new plan, and Snakemake asks the waiting jobs for their inputs again.
   If the findings changed, so did the keys. The jobs with the old keys are then superseded, and never run.

Each run of a sweep has a `replan` job of its own, so that a run whose search fails doesn't stop the others.
"""

from collections.abc import Iterable
from typing import Any

from pipeline.engine.planning.plan import Plan
from pipeline.engine.planning.variant import Variant
from pipeline.store.entries import Entry
from pipeline.store.hashing import hash_value
from pipeline.store.jobs import KEY_LENGTH, SCRATCH, STORE, Job

REPLAN_OUTPUTS = SCRATCH / "searched"


class Replanning:
    def __init__(self, workflow: Any, checkpoints: Any) -> None:
        self._workflow = workflow
        self._checkpoints = checkpoints
        self._searches: dict[str, tuple[str, ...]] = {}
        """For the output of each `replan` job, the keys of the searches that it waits for."""
        self.superseded: dict[str, Job] = {}
        """The jobs that only an earlier plan had. Snakemake asks about them once more before it drops them."""

    @property
    def finished(self) -> set[str]:
        """The outputs of the `replan` jobs that have run. Each time this grows, a new plan is due."""
        return self._searches.keys() & self._checkpoints.created_output

    def replace_plan(self, old: Plan, new: Plan) -> None:
        """Notes which jobs the new plan supersedes, and makes Snakemake forget which inputs it expected to change.

        Otherwise a user's rule would run only because a result that it reads had been waiting for `replan`.
        """
        self.superseded |= {key: job for key, job in old.graph.jobs.items() if key not in new.graph.jobs}
        dag = self._workflow.dag
        for job in dag.jobs:
            for dependency, files in dag.dependencies[job].items():
                if not dag.finished(dependency):
                    dag.reason(job).updated_input_run.difference_update(files)

    def outputs_for(self, plan: Plan, variant: Variant, keys: Iterable[str]) -> list[str]:
        """The `replan` outputs that must exist before these keys are final. Empty if they are final already."""
        groups = plan.awaited(variant, keys)
        searches = {str(REPLAN_OUTPUTS / hash_value(group)[:KEY_LENGTH]): group for group in groups}
        self._searches |= searches
        return list(searches)

    def extra_inputs(self, plan: Plan, job: Job) -> list[str]:
        """The `replan` outputs that this job takes as inputs, so that it doesn't start under a provisional key."""
        if job.key not in plan.graph.jobs:
            # The job is superseded, but another run still asks for it until that run is planned again too.
            return sorted(self._searches.keys() - self.finished)
        if job.key not in plan.pending:
            return []
        variant = plan.variant_of(job)
        pending_inputs = (plan.graph.jobs[ref.key] for ref in job.inputs.values() if ref.key in plan.pending)
        if plan.awaited(variant, [earlier.key for earlier in pending_inputs if earlier.run == job.run]):
            return []  # It already waits, through one of its inputs.
        return self.outputs_for(plan, variant, [job.key])

    def search_files(self, plan: Plan, name: str) -> list[str]:
        """The inputs of the `replan` job whose output has this name: the `done` files of its searches."""
        jobs = self.superseded | plan.graph.jobs
        return [str(Entry.of(STORE, jobs[key]).done) for key in self._searches[str(REPLAN_OUTPUTS / name)]]
