"""Plans what the stage of a data role reads and publishes."""

from pipeline.config.data_roles import CHAT_BENCHMARKS, TASKS, DataRole, Use
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning.sources import PlannedSource, plan_sources, source_inputs, source_parts
from pipeline.stages.planning.tasks import task_sources
from pipeline.store.jobs import Ref
from pipeline.store.publishing import Part

EXAMPLES_FILE = "examples.jsonl"
"""The holdout stage's list of all held-out and benchmark examples."""
CUTS_FILE = "held-out-passages.json"
"""The scan stage's list of the places where one shard of the text contains them."""
HOLDOUT_EDGES = ("holdout", "held out elsewhere")
"""`keep` ignores these, so that it keeps a role's result when another role changes. Releases before 0.3.0 stored the
second edge, which led from one role's stage to another's."""


def role_sources(variant: Variant, role: DataRole | None) -> list[PlannedSource]:
    """Adds the jobs that read the role's sources. The harness's own tasks are not files, and are left out."""
    if role is None:
        return []
    return task_sources(variant) if role is TASKS else plan_sources(variant, role)


def role_inputs(variant: Variant, role: DataRole) -> dict[str, Ref]:
    """The inputs from which `read_selection` gives a trained role's training and validation records."""
    assert role.use is Use.TRAINING
    train = role_sources(variant, role)
    inputs = source_inputs("train", train)
    inputs |= source_inputs("validation", role_sources(variant, role.validation))
    inputs |= source_inputs("benchmark", role_sources(variant, CHAT_BENCHMARKS))
    if train:
        inputs["holdout"] = variant.jobs("holdout")[0].ref(f"{role.name}/")
    return inputs


def role_parts(role: DataRole, variant: Variant) -> list[Part]:
    """The files of the role's stage, and the counts of its sources for the manifest."""
    assert role.stage
    sources = role_sources(variant, role) + role_sources(variant, role.validation)
    return [*source_parts(sources), Part(variant.jobs(role.stage)[0].entry_name)]
