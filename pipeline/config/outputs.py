"""Settings of what is done with a trained model: evaluation, the report and the export."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveFloat, PositiveInt

from pipeline.config.base import Auto, Settings
from pipeline.config.data import Sources, Strings, as_list
from pipeline.config.training import Length

QUANTIZER = "llama-quantize"
AUTO_PROMPTS = 3
SPLIT_OFF_SAMPLE = 500
"""The default cap on the chats to answer, where snakelm split them off. A share then has an error of at most 2.2%."""
LEAST_ANSWER_TOKENS = 64
"""An answer to a question in a benchmark file may be this long, however low `eval.max_tokens` is."""


def _prompts(value: Any) -> Any:
    return value if value == "auto" else as_list(value)


class ScoringSettings(Settings):
    """How a model is scored and sampled on the held-out data."""

    seq_len: Length | Auto = "auto"
    """The window in tokens for bits per byte. `auto` is the pretraining length, in experiments the base run's."""
    max_documents: PositiveInt | None = None
    """Score a seeded sample of this many validation documents. By default all are scored."""
    max_chats: PositiveInt | None = None
    """Answer a seeded sample of this many held-out chats. By default all of `data.chat_validation`, or else 500."""
    max_problems: PositiveInt | None = None
    """Answer a seeded sample of this many held-out problems. By default all are answered."""
    max_tokens: PositiveInt = 64
    """The most tokens of a sample or an answer. An answer may always be twice as long as its reference."""
    prompts: Annotated[Auto | tuple[str, ...], BeforeValidator(_prompts, json_schema_input_type=str | list[str])] = (
        "auto"
    )
    """Prompts for the samples. `auto` takes three from the validation text, or else from the held-out chats."""

    @property
    def fixed_seq_len(self) -> int | None:
        """None leaves the window to each model's pretraining length."""
        return None if self.seq_len == "auto" else self.seq_len


class TaskSettings(Settings):
    """How a benchmark task is run."""

    task_limit: PositiveInt | None = None
    """Score a seeded sample of this many items of each task. By default all are scored."""
    apply_chat_template: bool = True
    """Whether a chat model gets generative questions through its chat template. If false, it gets plain text."""
    shots: NonNegativeInt | None = None
    """The number of few-shot examples before each question. By default the task's own, which is 0 for a file."""
    task_seq_len: Length | None = None
    """The context length for benchmarks, in tokens. By default the model's `max_seq_len`."""


class EvalSettings(TaskSettings, ScoringSettings):
    """Evaluation of the trained models."""

    models: Strings = ()
    """Snapshots to score besides each stage's model, such as `sft/ckpt_60`. `snapshots` names them all."""
    tasks: Sources = ()
    """Benchmarks: task names of lm-evaluation-harness, or sources with a task per file. Needs the extra `eval`."""

    def unused(self) -> dict[str, str]:
        return {} if self.tasks else dict.fromkeys(TaskSettings.model_fields, "without eval.tasks")


class ReportSettings(Settings):
    """`results/report.html` and `results/tables/`."""

    include_text: bool = True
    """If false, the report and its tables show no text from your data, your prompts or the models."""
    budgets: Annotated[tuple[PositiveFloat, ...], BeforeValidator(as_list)] = ()
    """FLOP budgets for which the scaling fit recommends a size. By default 1, 3 and 10 times the largest run's."""


class ExportSettings(Settings):
    """The file for llama.cpp and Ollama."""

    type: Literal["f16", "q8_0", "q4_k_m"] = "f16"
    """How its matrices are stored. `q4_k_m` needs llama.cpp's `llama-quantize` on the PATH."""

    @property
    def programs(self) -> dict[str, str]:
        """The programs that the export needs on the PATH, each with the setting that needs it."""
        return {QUANTIZER: f"export.type: {self.type}"} if self.type == "q4_k_m" else {}
