"""The whole config, and the checks that span its sections."""

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from pipeline.config.base import BadKeyError, Settings, merged, suggestion
from pipeline.config.cluster import ClusterSettings
from pipeline.config.data import DataSettings
from pipeline.config.families import model_settings
from pipeline.config.model import ModelSettings
from pipeline.config.outputs import EvalSettings, ExportSettings, ReportSettings
from pipeline.config.rl import RlSettings
from pipeline.config.smoke import SmokeSettings, as_section
from pipeline.config.support import check_stage
from pipeline.config.tokenizer_base import TokenizerSettings
from pipeline.config.tokenizers import TOKENIZERS, tokenizer_settings
from pipeline.config.training import DpoSettings, PretrainSettings, SftSettings, TrainSettings, with_defaults
from pipeline.config.training_stages import STAGES, TRAINING_STAGES, TrainingStage

KEYED = False

DEVICES = ("auto", "cpu", "cuda", "xpu", "mps", "jax:cpu", "jax:gpu", "jax:tpu", "jax:tt")


def _known_device(name: str) -> str:
    if name not in DEVICES and not re.fullmatch(r"(cuda|xpu):\d+", name):
        raise ValueError(f"unknown device '{name}'. Choose from: {', '.join(DEVICES)}.")
    return name


class Config(Settings):
    """A snakelm run. Only `data` is needed."""

    seed: NonNegativeInt = 0
    """Governs initial weights, batch order and dropout."""
    device: Annotated[str, AfterValidator(_known_device)] = "auto"
    """cpu, cuda, xpu, mps, jax:cpu, jax:gpu, jax:tpu or jax:tt. `auto` is the first present of cuda, xpu, mps, cpu."""
    processes: PositiveInt = 1
    """Training processes per node, one per GPU. They multiply the global batch."""
    nodes: PositiveInt = 1
    """Nodes of a Slurm allocation that train together. They multiply it too."""
    sharding: Literal["ddp", "fsdp"] = "ddp"
    """`fsdp` splits the weights, gradients and optimiser state over the processes."""
    cluster: ClusterSettings = ClusterSettings()
    """What `--profile profiles/slurm` asks for."""
    trust_remote_code: bool = False
    """Run the Python code that a Hub model or a model folder brings with it."""
    custom: Any = None
    """For your own rules. snakelm doesn't read it."""
    keep: Literal["pretrain", "sft", "dpo", "rl"] | None = None
    """Keep the stored models up to this stage, and all that led to them, although the code has changed since."""
    data: DataSettings = DataSettings()
    """The text and the chats."""
    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(model_settings)]
    """The model's family and shape."""
    tokenizer: Annotated[SerializeAsAny[TokenizerSettings], BeforeValidator(tokenizer_settings)]
    """How text becomes ids."""
    pretrain: PretrainSettings
    """Pretraining."""
    sft: SftSettings
    """Fine-tuning on chats."""
    dpo: DpoSettings
    """Training on `data.preferences`."""
    rl: RlSettings
    """Reinforcement learning on `data.problems`."""
    eval: EvalSettings = EvalSettings()
    """Evaluation."""
    report: ReportSettings = ReportSettings()
    """The report."""
    export: ExportSettings = ExportSettings()
    """`results/export/model.gguf` and its `Modelfile`. With this section, what cannot be exported isn't trained."""
    smoke: Annotated[SmokeSettings, BeforeValidator(as_section, json_schema_input_type=SmokeSettings | str)] = (
        SmokeSettings()
    )
    """The target `smoke`."""
    experiments: dict[str, dict[str, Any] | None] = {}
    """Variants by name. Each overrides any of these settings."""
    sweep: dict[str, Any] = {}
    """Keys such as `pretrain.lr`, each with a list of values. Every combination is run."""

    @model_validator(mode="before")
    @classmethod
    def _apply_model_defaults(cls, values: Any, context: ValidationInfo) -> Any:
        """Put the family's defaults under the user's keys. The context is the model of `init`, once that is known."""
        if not isinstance(values, Mapping):
            return values
        values = {"model": {}, "tokenizer": {}, **{stage: {} for stage in STAGES}} | {
            key: value for key, value in values.items() if value is not None or key not in cls.model_fields
        }
        values.pop("custom", None)
        try:
            model = model_settings(values["model"])
        except (ValidationError, ValueError):
            return values  # Field validation reports it, with its place.
        if isinstance(given := values["tokenizer"], Mapping):
            kind = str(given.get("kind", model.tokenizers[0]))
            known = TOKENIZERS[kind].model_fields if kind in TOKENIZERS else {}
            defaults = {key: value for key, value in model.section_defaults("tokenizer").items() if key in known}
            values["tokenizer"] = defaults | {"kind": kind} | dict(given)
        for stage in (stage for stage in STAGES if isinstance(values[stage], Mapping)):
            recipe = (context.context or model).section_defaults(stage, values[stage].get("optimizer"))
            values[stage] = with_defaults(stage, recipe, values[stage])
        seq_len = values["pretrain"].get("seq_len") if isinstance(values["pretrain"], Mapping) else None
        if isinstance(seq_len, int) and isinstance(values["model"], Mapping):
            values["model"] = merged(model.defaults_for(seq_len), values["model"])
        return values

    @model_validator(mode="after")
    def _sections_fit(self, context: ValidationInfo) -> Self:
        data, model = self.data, self.model
        if self.sft.init and not data.has_chats:
            raise BadKeyError("sft.init", "needs data.chats to fine-tune on")
        if self.dpo.init and not data.preferences:
            raise BadKeyError("dpo.init", "needs data.preferences to train on")
        if self.rl.init and not data.problems:
            raise BadKeyError("rl.init", "needs data.problems to train on")
        if len(inits := [name for name in STAGES if getattr(self, name).init]) > 1:
            raise BadKeyError(
                f"{inits[-1]}.init", f"skips {inits[0]}, so {inits[0]}.init would do nothing; give only one"
            )
        if data.preferences and not (data.has_chats or self.dpo.init or self.rl.init):
            raise BadKeyError("data.preferences", "needs a chat model: add data.chats, or name one as dpo.init")
        if data.problems and not (data.has_chats or self.dpo.init or self.rl.init):
            raise BadKeyError("data.problems", "needs a chat model: add data.chats, or name one as rl.init")
        if not (data.text or data.tokens or self.sft.init or self.dpo.init or self.rl.init):
            raise BadKeyError("data.text", "is missing. Name your text, for example data: {text: corpus/}")
        if self.tokenizer.kind not in model.tokenizers:
            fitting = ", ".join(model.tokenizers)
            raise BadKeyError("tokenizer.kind", f"'{self.tokenizer.kind}' doesn't fit {model.arch}. Use {fitting}.")
        if data.chat_tokens and self.tokenizer.kept_with_tokens:
            raise BadKeyError(
                "data.chat_tokens", f"holds single ids, and a {self.tokenizer.kind} token is a row of features"
            )
        brings_tokenizer = self.init or (data.tokens and self.tokenizer.kept_with_tokens)
        if (data.tokens or data.chat_tokens) and self.tokenizer.learns and not brings_tokenizer:
            raise BadKeyError(
                "tokenizer", "must name the tokenizer that made the token files, such as {kind: tiktoken, name: gpt2}"
            )
        if model.size == "auto" and not (self.pretrain.minutes or self.pretrain.continue_from or self.init):
            raise BadKeyError("model.size", "'auto' fits the model to a time, so it needs pretrain.minutes")
        if context.context or not self.init:
            self._check_support(context.context or model)
        return self

    def _check_support(self, model: ModelSettings) -> None:
        lengths = {name: stage.seq_len for name, stage in self.stages.items()} | {"eval": self.eval.seq_len}
        for name, length in lengths.items():
            if isinstance(length, int) and length > model.max_seq_len:
                whose = f"the max_seq_len of {self.init}" if self.init else "model.max_seq_len"
                raise BadKeyError(f"{name}.seq_len", f"{length} exceeds {whose} ({model.max_seq_len})")
        for name, stage in self.stages.items():
            sharded = self.sharding == "fsdp"
            check_stage(name, stage, model, self.device, self.world, sharded=sharded)
        snapshots = [f"{name}/{folder}" for name, stage in self.stages.items() for folder in stage.snapshot_names]
        for name in set(self.eval.models) - {"snapshots", *self.stages, *snapshots}:
            raise BadKeyError("eval.models", f"no stage saves '{name}'. {suggestion(name, ['snapshots', *snapshots])}")

    def unused(self) -> dict[str, str]:
        """Those that depend on another section."""
        unused: dict[str, str] = {}
        for name in STAGES:
            stage = getattr(self, name)
            if name not in self.stages:
                # The row length also shapes the data and the window of the scores.
                keys = type(stage).model_fields.keys() - {"seq_len"}
                unused |= {f"{name}.{key}": f"in a run without {name}" for key in keys}
            elif stage.backend(self.device) == "jax":
                unused[f"{name}.compile"] = "on JAX, which always compiles"
            if name in self.stages and not self.model.has_tables and not self.init:
                unused[f"{name}.engram_lr_mult"] = "for a model without n-gram tables"
        if not self.data.tokens:
            unused |= dict.fromkeys(("tokenizer.columns", "tokenizer.sizes"), "without data.tokens")
        if self.init:
            unused["tokenizer"] = f"beside {self.init}, which brings its own"
        elif "gguf" not in self.model.exports:
            unused["export.type"] = f"for {self.model.arch} models, which llama.cpp cannot run"
        return unused

    def warnings(self) -> Iterator[str]:
        if self.data.chat_tokens and self.data.problems:
            yield "data.chat_tokens has no text to compare, so it may hold the prompts of the held-out problems"
        for name, stage in self.stages.items():
            steps = None if stage.continue_from else self.known_steps(name)
            if steps and stage.warmup != "auto" and stage.warmup >= steps and stage.longest_warmup(steps) is None:
                yield f"{name}.warmup covers all {steps} steps, so the rate only rises"

    def known_steps(self, name: str) -> int | None:
        """Of a training stage, unless they depend on the data or the machine."""
        stage = self.stages[name]
        if stage.tokens and stage.seq_len != "auto":
            return math.ceil(stage.tokens / (stage.seq_len * stage.span * stage.rows * self.world))
        return stage.steps

    @property
    def init(self) -> str | None:
        """The model that the first training stage starts from."""
        return next(iter(self.stages.values())).init

    @property
    def stages(self) -> dict[str, TrainSettings]:
        """The training stages that run, in order."""

        def has_data(stage: TrainingStage) -> bool:
            return bool(getattr(self.data, stage.role)) or (stage.role == "chats" and self.data.has_chats)

        first = max((index for index, name in enumerate(STAGES) if getattr(self, name).init), default=0)
        return {
            name: getattr(self, name)
            for name in STAGES[first:]
            if name == "pretrain" or has_data(TRAINING_STAGES[name])
        }

    @property
    def world(self) -> int:
        return self.processes * self.nodes
