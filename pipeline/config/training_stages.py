"""The table of training stages. The config, the planner, the rules, the terminal and the report all derive from it.

The stages run in the order of the table, and each starts from the model of the last one before it that ran.
docs/development.md shows how to add one.
"""

import importlib
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any, Literal

# The defaults here reach a job's key as resolved settings. So a new entry makes no stored model out of date.
KEYED = False


@dataclass(frozen=True, kw_only=True)
class TrainingStage:
    name: str
    """The name of its section in the config, of its rule, and of its folder under `results/`."""
    title: str
    """What the terminal and the report call it."""
    module: str
    """The module whose `run` gives the trainer the stage's batches and objective. Its code is in the stage's key."""
    settings: str
    """The name, in that module, of the settings class of its config section."""
    role: str
    """What it trains on: a key of `DATA_ROLES`."""
    starts_from: Literal["random weights", "any model", "chat model"]
    """The least that it needs. This decides which stages can precede it."""
    produces: Literal["base model", "chat model"]
    main_metric: str
    """A key of `METRICS`: the score that shows what the stage achieved, and that ranks runs which differ in it."""
    hub_lr: float | Literal["auto"]
    """The default learning rate for all weights of a Hub model. `auto` follows from the model's width."""
    lora_lr: float | Literal["auto"]
    """The default learning rate with LoRA."""
    optional: bool = False
    """An optional stage runs only if the config has its section. The others run whenever the config has their data."""

    def settings_class(self) -> Any:
        """Imports the stage's module, and returns its subclass of `TrainSettings`."""
        return getattr(importlib.import_module(self.module), self.settings)

    @property
    def predecessors(self) -> list[str]:
        """The stages whose model this one can start from."""
        earlier = STAGES[: STAGES.index(self.name)]
        if self.starts_from == "chat model":
            return list(dropwhile(lambda name: not is_chat_stage(name), earlier))
        return list(earlier)


_TABLE = (
    TrainingStage(
        name="pretrain",
        title="Pretraining",
        module="pipeline.stages.train.pretrain",
        settings="PretrainSettings",
        role="text",
        starts_from="random weights",
        produces="base model",
        main_metric="bits_per_byte",
        hub_lr=2e-5,
        lora_lr=2e-4,
    ),
    TrainingStage(
        name="sft",
        title="Fine-tuning",
        module="pipeline.stages.train.sft",
        settings="SftSettings",
        role="chats",
        starts_from="random weights",
        produces="chat model",
        main_metric="chat_loss",
        hub_lr="auto",
        lora_lr="auto",
    ),
    TrainingStage(
        name="dpo",
        title="DPO",
        module="pipeline.stages.train.dpo",
        settings="DpoSettings",
        role="preferences",
        starts_from="chat model",
        produces="chat model",
        main_metric="preference_accuracy",
        hub_lr=2e-6,
        lora_lr=2e-5,
    ),
    TrainingStage(
        name="rl",
        title="Reinforcement learning",
        module="pipeline.stages.train.rl",
        settings="RlSettings",
        role="problems",
        starts_from="chat model",
        produces="chat model",
        main_metric="reward",
        hub_lr=2e-6,
        lora_lr=1e-4,
    ),
)
TRAINING_STAGES = {stage.name: stage for stage in _TABLE}
STAGES = tuple(TRAINING_STAGES)


def is_chat_stage(name: str) -> bool:
    """Whether a stage that produces chat models made this model. `name` may be a snapshot's, such as `sft/ckpt_60`."""
    stage = TRAINING_STAGES.get(name.partition("/")[0])
    return stage is not None and stage.produces == "chat model"
