"""The trainer's two inputs: what a stage asks for, and the values that its `auto` settings were resolved to."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from pipeline.config.answers import AnswerFormat
from pipeline.config.model import ModelSettings
from pipeline.config.own_code import load_object
from pipeline.config.training import TrainSettings
from pipeline.data.batches import START, RowDataset, StartingPoint
from pipeline.devices.distributed import ONE_PROCESS, Distributed
from pipeline.devices.runtime import Runtime
from pipeline.models.base import LanguageModel
from pipeline.models.folders import SavedModel
from pipeline.store.runs import StoredRun
from pipeline.tokenization.base import ChatStyle, Tokenizer
from pipeline.training.backends.base import Backend
from pipeline.training.backends.registry import BACKENDS
from pipeline.training.objectives import CROSS_ENTROPY, Objective
from pipeline.training.supervision import Supervision


@dataclass(frozen=True)
class TrainingSpec:
    """What a stage gives the trainer: its settings, model, data and objective."""

    stage: str
    settings: TrainSettings
    model: ModelSettings
    tokenizer: Tokenizer
    train: RowDataset
    validation: RowDataset
    seed: int
    start: SavedModel | None = None
    """The model to start from. Without one, the weights are new."""
    chat: ChatStyle | None = None
    """None for plain text."""
    answers: AnswerFormat | None = None
    datasets: tuple[str, ...] = ()
    """The names of the Hub data sets that the rows come from, for the model card."""
    fixed_keys: dict[str, Any] | None = None
    """Under `size: auto`, the model keys that the user gave. The run chooses the others."""
    free_batch: bool = False
    """Whether the run may choose the batch size: under `size: auto`, or for a new model on augmented chats."""
    free_vocabulary: bool = False
    """Whether `size: auto` chose the size of the vocabulary too."""
    objective: Objective = CROSS_ENTROPY
    supervision: "SupervisionFactory | None" = None
    """Builds the `Supervision` of a stage whose rows don't come with their targets, such as RL."""
    device: str = "cpu"
    distributed: Distributed = ONE_PROCESS
    sharded: bool = False
    """Whether the processes use FSDP instead of DDP."""
    earlier: StoredRun | None = None
    """The run that `continue_from` names."""

    @property
    def rows(self) -> int:
        """The global batch size that the settings ask for: `batch_size` × `grad_accum` × processes."""
        return self.settings.rows * self.distributed.world_size

    @property
    def learns_labels_or_json(self) -> bool:
        """Whether this is supervised training on such answers. DPO and RL only adjust a model that has learnt them."""
        return bool(self.answers and self.answers.is_structured) and not self.objective.has_reference

    @property
    def backend(self) -> type[Backend]:
        return load_object(BACKENDS[self.settings.backend(self.device)])


SupervisionFactory = Callable[[TrainingSpec, LanguageModel, Runtime], Supervision]


@dataclass(frozen=True)
class Continuation:
    """The point at which a run with `continue_from` takes over from the earlier one."""

    step: int
    position: int
    tokens: int
    count_init: bool
    lr_scale: float
    induction_head: bool = False


@dataclass(frozen=True)
class ResolvedSettings:
    """What each `auto` became. A resumed run reads these back from `choices.json` instead of choosing again."""

    model: dict[str, Any]
    global_batch: int
    total_rows: int
    """The run's length as first planned. Each step of an earlier run counts as `global_batch` rows."""
    precision: str
    compile: bool
    cpu: bool
    """Whether the run began on a CPU, where a sampled softmax pays."""
    micro_rows: int | None = None
    """The micro-batch size, if `size: auto` chose it. None means `batch_size`. It may be lowered to fit the memory."""
    most_steps: int | None = None
    """A limit on the steps, if the corpus is too small for the time budget."""
    order_seed: int | None = None
    """The seed of the order of rows, if that is not the run's own seed."""
    continued: Continuation | None = None

    @classmethod
    def read(cls, saved: dict[str, Any]) -> "ResolvedSettings":
        values = dict(saved)
        if values.get("continued"):
            values["continued"] = Continuation(**values["continued"])
        return cls(**values)

    @property
    def steps(self) -> int:
        """The number of steps as first planned."""
        return math.ceil(self.total_rows / self.global_batch)

    @property
    def origin(self) -> StartingPoint:
        start = self.continued
        return StartingPoint(start.step, start.position, start.tokens) if start else START

    @property
    def last_position(self) -> int:
        """How many rows of its data the model will have seen."""
        return self.origin.position + self.total_rows - self.origin.step * self.global_batch
