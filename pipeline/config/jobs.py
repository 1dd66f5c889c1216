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
    """Whether this one job reads the whole source."""
    include_reasoning: bool = False
    """Whether chats that are read as text include their reasoning. If false, reasoning is reported as unused."""
    url: dict[str, str] | None = None
    """The URL's name and hash, which replace it in the key and the manifest so that no password is stored."""
    hub: str | None = None
    label: Unkeyed[str]
    skipped: Unkeyed[dict[str, int]] = {}
    """The files that the listing left out, by reason."""


class HubJobSettings(Settings):
    hub: str
    source: Source
    """Only the source's keys that choose the rows and say how to fetch them."""


class HubShareSettings(HubJobSettings):
    share: tuple[int, int]
    """This job's index, and the number of jobs that divide the files among them."""


class OnDeviceSettings(Settings):
    device: Execution[str]


class TrainingJobSettings(OnDeviceSettings):
    seed: int
    backend: str
    global_batch: int | Auto
    free_batch: bool = False
    """Whether `global_batch` is only the default of a new model, which augmented chats may raise."""
    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(model_settings)] | None = None
    """The settings of a model that is trained from random weights."""
    fixed_keys: dict[str, Any] | None = None
    """If snakelm chooses the model's size, the model keys that the user gave and that must stay."""
    free_vocabulary: Unkeyed[bool] = False
    """Whether `size: auto` chose the size of the vocabulary too."""
    model_changes: dict[str, Any] = {}
    """The model keys that override those of the model that `init` names."""
    base: str | None = None
    """The base model that a LoRA adapter's config names."""
    datasets: Unkeyed[tuple[str, ...]] = ()
    """The Hub data sets that it trains on, for the model card. The keys of its inputs already cover them."""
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
    """What packing needs to know about the model."""

    max_seq_len: int
    can_pack: bool


class ChatJobSettings(Settings):
    data: ChatSettings
    model: RowLimitSettings | None
    """None for a model that has yet to be downloaded. Its config is then the input `model`."""


class RunOutlineSettings(Settings):
    """One run of the report, as the config describes it."""

    name: str
    settings: dict[str, Any]
    """The settings in which it differs from other runs."""
    sources: dict[str, str]
    """The source that each input's counts belong to."""
    failure: str | None
