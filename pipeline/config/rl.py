"""Settings of reinforcement learning."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from pipeline.config.base import Auto, BadKeyError, Execution, Settings, suggestion
from pipeline.config.data import as_list
from pipeline.config.own_code import is_own
from pipeline.config.training import LENGTH_KEYS, Length, TrainSettings

BUILT_IN_REWARDS = ("exact", "number", "json")
USUAL_STEPS = 600


def _as_weights(value: Any) -> Any:
    return value if isinstance(value, Mapping) else dict.fromkeys(map(str, as_list(value)), 1.0)


Weights = Annotated[
    dict[str, float], BeforeValidator(_as_weights, json_schema_input_type=str | list[str] | dict[str, float])
]


class AnsweringSettings(Settings):
    """How problems are answered and rewarded, in training and in evaluation."""

    reward: Weights = Field({"exact": 1.0}, min_length=1)
    """`exact`, `number`, `json` or `my_module:my_reward`. For a sum of several, give a list or their weights."""
    json_schema: dict[str, Any] | str | None = None
    """The JSON Schema that the reward `json` asks for, or its file."""
    group_size: int = Field(8, ge=2)
    """The number of rollouts that are sampled for each prompt."""
    temperature: PositiveFloat = 1.0
    """The temperature at which rollouts are sampled."""
    seq_len: Length | Auto = "auto"
    """The most tokens of a prompt with its answer. `auto` is the model's `max_seq_len`."""
    max_tokens: PositiveInt | Auto = "auto"
    """The limit per answer. `auto` is 1.5 times the expected answers: 128 or more unless `exact`, +512 to reason."""

    @field_validator("reward")
    @classmethod
    def _known_rewards(cls, weights: dict[str, float]) -> dict[str, float]:
        for name in weights:
            if name not in BUILT_IN_REWARDS and not is_own(name):
                hint = suggestion(name, BUILT_IN_REWARDS)
                raise ValueError(f"unknown reward '{name}'. {hint} Name your own as module:function.")
        if max(weights.values()) <= 0:
            raise ValueError("needs a weight above 0")
        return weights

    @model_validator(mode="after")
    def _schema_has_its_reward(self) -> Self:
        if self.json_schema is not None and "json" not in self.reward:
            raise BadKeyError("json_schema", "needs the reward json")
        return self

    @property
    def own_rewards(self) -> list[str]:
        return [name for name in self.reward if is_own(name)]


class RlSettings(AnsweringSettings, TrainSettings):
    """Reinforcement learning on `data.problems`, as in GRPO (Shao et al.). With no length, it takes 600 steps."""

    kl: NonNegativeFloat = 0.0
    """The weight of the KL penalty against the starting model, which is then kept in memory. Try 0.01 to 0.1."""
    scale_advantages: bool = True
    """Divide each advantage, the reward minus its group's mean, by the group's standard deviation."""
    batch_size: Execution[PositiveInt] = 16
    """Each process takes this many prompts times `grad_accum` in a step. A micro-batch holds this many rollouts."""

    @model_validator(mode="before")
    @classmethod
    def _usual_length(cls, values: Any) -> Any:
        if isinstance(values, Mapping) and all(values.get(key) is None for key in LENGTH_KEYS):
            return {**values, "steps": USUAL_STEPS}
        return values
