"""The kinds of prompts that a stage trains on. The holdout stage keeps each one's held-out prompts out of all."""

from dataclasses import dataclass

from pipeline.config.jobs import Role

KEYED = False


@dataclass(frozen=True)
class DataRole:
    name: Role
    """Its key under `data:`, the schema that its records are read by, and the stage that prepares them."""
    validation_key: str | None = None
    """The key under `data:` that names its held-out records. Without those, some are split off."""


CHATS = DataRole("chats", "chat_validation")
PREFERENCES = DataRole("preferences")
PROBLEMS = DataRole("problems", "problem_validation")
DATA_ROLES = (CHATS, PREFERENCES, PROBLEMS)
