"""What the stage that prepares a data role reads and publishes."""

from pipeline.config.data_roles import CHAT_BENCHMARKS, DataRole
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning.sources import (
    PlannedSource,
    plan_sources,
    source_inputs,
    source_parts,
)
from pipeline.store.jobs import Ref
from pipeline.store.publishing import Part

# `keep` holds on to a role's result when another role changes. Releases before 0.3.0 had the second edge instead.
HOLDOUT_EDGES = ("holdout", "held out elsewhere")


def role_sources(variant: Variant, role: DataRole) -> tuple[list[PlannedSource], list[PlannedSource]]:
    """Those to train on, and the held-out ones that the user named."""
    return plan_sources(variant, role), plan_sources(variant, role.validation) if role.validation else []


def role_inputs(variant: Variant, role: DataRole) -> dict[str, Ref]:
    train, named = role_sources(variant, role)
    inputs = source_inputs("train", train) | source_inputs("validation", named)
    inputs |= source_inputs("benchmark", plan_sources(variant, CHAT_BENCHMARKS))
    if train:
        inputs["holdout"] = variant.jobs("holdout")[0].ref(f"{role.name}/")
    return inputs


def role_parts(role: DataRole, variant: Variant) -> list[Part]:
    train, named = role_sources(variant, role)
    return [*source_parts(train + named), Part(variant.jobs(role.name)[0].entry_name)]
