"""Reads and checks the JSON Schemas of a config."""

import json
from pathlib import Path
from typing import Any

from pipeline.config.answers import AnswerSettings
from pipeline.engine.planning.variant import Variant
from pipeline.errors import UserError


def read_schema(variant: Variant, key: str, given: dict[str, Any] | str) -> Any:
    """The schema that the config gives under this key. A file is read in, so that its content is in the job's key."""
    from jsonschema import SchemaError
    from jsonschema.validators import validator_for

    where = f"{variant.raw.place(key)}: {key}"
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


def answer_settings(variant: Variant) -> AnswerSettings:
    """The section `answers`, with its schema read in."""
    settings = variant.config.answers if variant.config.data.chats else AnswerSettings()
    if settings.schema is None:
        return settings
    return settings.model_copy(update={"schema": read_schema(variant, "answers.schema", settings.schema)})
