"""The settings that the jobs of several stages share. Their keys are spelled as in the config."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, SerializeAsAny

from pipeline.config.base import Auto, Execution, Settings, Unkeyed
from pipeline.config.data import ChatSettings, Source
from pipeline.config.data_roles import Schema
from pipeline.config.families import model_settings
from pipeline.config.model import ModelSettings
from pipeline.config.training import TrainSettings


class SourceJobSettings(Settings):
    role: Schema
    """The record schema of the source's data role."""
    source: Source
    alone: bool
    """One job reads the whole source."""
    include_reasoning: bool = False
    """Chats as text then have it, and without it other chats name it as unused."""
    url: dict[str, str] | None = None
    """Stands for the URL in the key and the manifest, without its password or query."""
    hub: str | None = None
    label: Unkeyed[str]
    skipped: Unkeyed[dict[str, int]] = {}
    """The files that the listing left out, by reason."""


class HubJobSettings(Settings):
    hub: str
    source: Source
    """Only its keys that choose the rows and say how to fetch them."""


class HubShareSettings(HubJobSettings):
    share: tuple[int, int]
    """An index, and the number of jobs. They take the files in turn."""


class OnDeviceSettings(Settings):
    device: Execution[str]


class TrainingJobSettings(OnDeviceSettings):
    seed: int
    backend: str
    global_batch: int | Auto
    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(model_settings)] | None = None
    """Of a new model."""
    fixed_keys: dict[str, Any] | None = None
    """Where the run chooses the shape, the model keys that the user gave."""
    free_vocabulary: Unkeyed[bool] = False
    """Whether `size: auto` chose the size of the vocabulary too."""
    model_changes: dict[str, Any] = {}
    """Of the model that `init` names."""
    base: str | None = None
    """What a LoRA adapter names as its base."""
    datasets: Unkeyed[tuple[str, ...]] = ()
    """The Hub's data sets that it trains on, for the model card. The keys of its inputs have their names."""
    processes: Execution[int] = 1
    nodes: Execution[int] = 1
    sharding: Execution[Literal["ddp", "fsdp"]] = "ddp"

    @property
    def training(self) -> TrainSettings:
        """The stage's own section of the config, which a subclass adds as a field with the stage's name."""
        return next(value for _, value in self if isinstance(value, TrainSettings))


class RowLengthSettings(Settings):
    seq_len: int | Auto


class RowLimitSettings(Settings):
    """What turning chats into rows needs to know of the model."""

    max_seq_len: int
    can_pack: bool


class ChatJobSettings(Settings):
    data: ChatSettings
    model: RowLimitSettings | None
    """None for a model that has yet to be downloaded. Its config is then the input `model`."""


class RunOutlineSettings(Settings):
    """What the config says of one run of a report."""

    name: str
    settings: dict[str, Any]
    """Those in which it differs from other runs."""
    sources: dict[str, str]
    """The source that each input's counts belong to."""
    failure: str | None
