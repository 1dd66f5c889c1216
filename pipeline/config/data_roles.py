"""The table of data roles: every config key that names data, and what that data is used for.

The keys under `data:`, the holdout stage, the smoke test, the report and `snakelm inspect --as` all derive from it.
docs/development.md shows how to add a role.
"""

from dataclasses import dataclass
from enum import StrEnum
from operator import attrgetter
from typing import Any, Literal

# Jobs receive what they need of a role as settings. So a new entry makes no stored result out of date.
KEYED = False

Schema = Literal["text", "validation", "chats", "preferences", "problems", "task", "benchmark"]
"""How records are read. Job files store these names.

`text` cuts long documents into pieces and `validation` keeps them whole. `problems` are chats whose last answer may
be missing. A `task` is a benchmark question with its answers, and `benchmark` takes every string of any record.
"""
CHAT_SCHEMAS = ("chats", "preferences", "problems")
"""The schemas whose records hold `messages`."""


class Use(StrEnum):
    TRAINING = "training"
    """It is trained on, less the prompts of the other two uses."""
    VALIDATION = "validation"
    """It chooses the best weights of a training stage."""
    TEST = "test"
    """It is only scored. Its prompts are also kept out of the validation records that are split off."""


@dataclass(frozen=True, kw_only=True)
class DataRole:
    name: str
    """Its key under `data:`, and its name for `snakelm inspect --as`."""
    schema: Schema
    use: Use
    description: str = ""
    """Its line in the reference of config keys."""
    stage: str | None = None
    """The stage that cleans, tokenises and publishes its records. None if another role's stage reads them."""
    validation_key: str | None = None
    """The name of the role that holds its validation records. If the config names none, some are split off."""
    token_key: str | None = None
    """The key under `data:` that gives the same data as token files."""
    weighted: bool = False
    """Whether its sources may have a `weight`."""
    declared_as: str | None = None
    """Its dotted config key, if that belongs to another section than `data:`."""

    @property
    def key(self) -> str:
        """Its dotted config key, such as `data.chats`."""
        return self.declared_as or f"data.{self.name}"

    @property
    def validation(self) -> "DataRole | None":
        return DATA_ROLES[self.validation_key] if self.validation_key else None

    def sources(self, config: Any) -> tuple[Any, ...]:
        """The `Source`s that the whole config gives for this role."""
        return tuple(attrgetter(self.key)(config))

    def is_given(self, data: Any) -> bool:
        """Whether the config's `data` section has sources or token files for this role."""
        return any(getattr(data, key) for key in (self.name, self.token_key) if key)


_TABLE = (
    DataRole(
        name="text",
        schema="text",
        use=Use.TRAINING,
        description="Pretraining text: one source or a list.",
        stage="clean",
        validation_key="validation",
        token_key="tokens",
        weighted=True,
    ),
    DataRole(
        name="validation",
        schema="validation",
        use=Use.VALIDATION,
        description="Validation text. Without it, documents are split off `text`. "
        "With `sft.init`, it measures forgetting.",
    ),
    DataRole(
        name="chats",
        schema="chats",
        use=Use.TRAINING,
        description="Chats for fine-tuning: one source or a list.",
        stage="chats",
        validation_key="chat_validation",
        token_key="chat_tokens",
        weighted=True,
    ),
    DataRole(
        name="chat_validation",
        schema="chats",
        use=Use.VALIDATION,
        description="Validation chats. Without them, chats are split off by a hash of the prompt.",
    ),
    DataRole(
        name="chat_test",
        schema="chats",
        use=Use.TEST,
        description="Test chats. They are all scored, choose nothing, and are kept out of all training.",
    ),
    DataRole(
        name="preferences",
        schema="preferences",
        use=Use.TRAINING,
        description="Pairs of a `chosen` and a `rejected` answer, for DPO. They are cleaned and split like the chats.",
        stage="preferences",
    ),
    DataRole(
        name="problems",
        schema="problems",
        use=Use.TRAINING,
        description="Prompts for reinforcement learning, with the answers that its reward needs. "
        "They are cleaned and split like the chats.",
        stage="problems",
        validation_key="problem_validation",
    ),
    DataRole(
        name="problem_validation",
        schema="problems",
        use=Use.VALIDATION,
        description="Validation problems. Without them, problems are split off by a hash of the prompt.",
    ),
    DataRole(name="benchmark", schema="task", use=Use.TEST, declared_as="eval.tasks"),
    DataRole(name="text_benchmarks", schema="benchmark", use=Use.TEST, declared_as="data.clean.benchmarks"),
    DataRole(name="chat_benchmarks", schema="benchmark", use=Use.TEST, declared_as="data.chat_clean.benchmarks"),
)
DATA_ROLES = {role.name: role for role in _TABLE}

TEXT = DATA_ROLES["text"]
CHATS = DATA_ROLES["chats"]
CHAT_TEST = DATA_ROLES["chat_test"]
PREFERENCES = DATA_ROLES["preferences"]
PROBLEMS = DATA_ROLES["problems"]
TASKS = DATA_ROLES["benchmark"]
TEXT_BENCHMARKS = DATA_ROLES["text_benchmarks"]
CHAT_BENCHMARKS = DATA_ROLES["chat_benchmarks"]

SOURCE_KEYS = tuple(role.name for role in _TABLE if not role.declared_as)
"""The keys directly under `data:` that list sources."""
ROLE_STAGES = tuple(role.stage for role in _TABLE if role.stage)
TRAINED_CHAT_ROLES = tuple(role for role in _TABLE if role.use is Use.TRAINING and role.schema in CHAT_SCHEMAS)
"""The roles that the holdout stage splits by prompt."""
INSPECTED_ROLES = tuple(role.name for role in _TABLE if role.use is not Use.VALIDATION and role.schema != "benchmark")
"""The choices of `snakelm inspect --as`."""
