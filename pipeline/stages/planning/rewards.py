"""Plans the settings and the modules of a job that computes rewards: `rl`, and the evaluation after it."""

from pipeline.config.own_code import check_exists, module_of
from pipeline.config.rl import RlSettings
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError
from pipeline.stages.planning.json_schemas import read_schema


def rl_settings(variant: Variant) -> RlSettings:
    """The `rl` section, with its JSON Schema read in."""
    settings = variant.config.rl
    if settings.json_schema is None:
        return settings
    return settings.model_copy(update={"json_schema": read_schema(variant, "rl.json_schema", settings.json_schema)})


def reward_modules(variant: Variant) -> list[str]:
    """The modules of the user's own reward functions."""
    names = variant.config.rl.own_rewards
    try:
        for name in names:
            check_exists(name)
    except LookupError as error:
        raise UserError(f"{variant.raw.place('rl.reward')}: rl.reward: {error}") from None
    return list(map(module_of, names))
