"""Plans the settings and the modules of a job that computes rewards: `rl`, and the evaluation after it."""

import json
from pathlib import Path
from typing import Any

from pipeline.config.own_code import check_exists, module_of
from pipeline.config.rl import RlSettings
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError


def _schema(given: dict[str, Any] | str, where: str) -> Any:
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    try:
        schema = json.loads(Path(given).expanduser().read_bytes()) if isinstance(given, str) else given
        if not isinstance(schema, dict):
            raise ValueError("expected an object")
        validator_for(schema).check_schema(schema)
    except SchemaError as error:
        raise UserError(f"{where}: is no valid JSON Schema at {error.json_path}: {error.message}") from None
    except (OSError, ValueError) as error:
        raise UserError(f"{where}: {given}: {error}") from None
    return schema


def rl_settings(variant: Variant) -> RlSettings:
    """The `rl` section. A JSON Schema that it names as a file is read in, so that its content is in the key."""
    settings = variant.config.rl
    if settings.json_schema is None:
        return settings
    where = f"{variant.raw.place('rl.json_schema')}: rl.json_schema"
    return settings.model_copy(update={"json_schema": _schema(settings.json_schema, where)})


def reward_modules(variant: Variant) -> list[str]:
    """The modules of the user's own reward functions."""
    names = variant.config.rl.own_rewards
    try:
        for name in names:
            check_exists(name)
    except LookupError as error:
        raise UserError(f"{variant.raw.place('rl.reward')}: rl.reward: {error}") from None
    return list(map(module_of, names))
