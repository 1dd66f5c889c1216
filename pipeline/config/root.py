"""The whole config, and the checks that span its sections."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    SerializeAsAny,
    ValidationError,
    ValidationInfo,
    create_model,
    model_validator,
)

from pipeline.config.answers import AnswerSettings
from pipeline.config.base import BadKeyError, Settings, merged, suggestion
from pipeline.config.cluster import ClusterSettings
from pipeline.config.data import DataSettings
from pipeline.config.data_roles import DATA_ROLES
from pipeline.config.families import TIMED_FAMILY, model_settings
from pipeline.config.model import ModelSettings
from pipeline.config.outputs import EvalSettings, ExportSettings, ReportSettings
from pipeline.config.rl import RlSettings
from pipeline.config.smoke import SmokeSettings, as_section
from pipeline.config.support import check_stage
from pipeline.config.tokenizer_base import TokenizerSettings
from pipeline.config.tokenizers import TOKENIZERS, tokenizer_settings
from pipeline.config.training import LENGTH_KEYS, DpoSettings, PretrainSettings, SftSettings, TrainSettings
from pipeline.config.training_stages import STAGES, TRAINING_STAGES, TrainingStage, is_chat_stage

KEYED = False

DEVICES = ("auto", "cpu", "cuda", "xpu", "mps", "jax:cpu", "jax:gpu", "jax:tpu", "jax:tt")


def _known_device(name: str) -> str:
    if name not in DEVICES and not re.fullmatch(r"(cuda|xpu):\d+", name):
        raise ValueError(f"unknown device '{name}'. Choose from: {', '.join(DEVICES)}.")
    return name


def with_stage_defaults(stage: TrainingStage, model: ModelSettings, given: Mapping[str, Any]) -> dict[str, Any]:
    """A stage's section: the user's keys over the defaults of the model family, and of LoRA if that is on."""
    defaults = model.section_defaults(stage.name, given.get("optimizer"))
    if given.get("lora") not in (None, False):
        defaults |= {"optimizer": "adamw", "lr": stage.lora_lr, "save_precision": "start"}
    left_out = set(LENGTH_KEYS) if any(key in given for key in LENGTH_KEYS) else set()
    if given.get("optimizer", defaults.get("optimizer")) != defaults.get("optimizer"):
        left_out.add("lr")  # A default learning rate suits only the optimiser that it was tuned for.
    return {key: value for key, value in defaults.items() if key not in left_out} | dict(given)


def _leaves_family_open(model: ModelSettings, values: Mapping[str, Any]) -> bool:
    """Whether this is pretraining under `size: auto`, with no key for the family or the shape."""
    given, pretrain = values["model"], values["pretrain"]
    if not (isinstance(given, Mapping) and isinstance(pretrain, Mapping)) or "arch" in given:
        return False
    is_timed = bool(pretrain.get("minutes") or pretrain.get("continue_from"))
    return model.size == "auto" and is_timed and model.sizes_itself(given.keys() - {"size"})


class Config(Settings):
    """A snakelm run. Only `data` is needed."""

    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of batches and dropout."""
    device: Annotated[str, AfterValidator(_known_device)] = "auto"
    """cpu, cuda, xpu, mps, jax:cpu, jax:gpu, jax:tpu or jax:tt. `auto` is the first present of cuda, xpu, mps, cpu."""
    processes: PositiveInt = 1
    """Training processes per node, one per GPU. They multiply the global batch."""
    nodes: PositiveInt = 1
    """Nodes of a Slurm allocation that train together. They multiply the global batch too."""
    sharding: Literal["ddp", "fsdp"] = "ddp"
    """`fsdp` splits the weights, gradients and optimiser state over the processes."""
    cluster: ClusterSettings = ClusterSettings()
    """What `--profile profiles/slurm` asks for."""
    trust_remote_code: bool = False
    """Run the Python code that a Hub model or a model folder brings with it."""
    custom: Any = None
    """For your own rules. snakelm doesn't read it."""
    keep: Literal[STAGES] | None = None  # type: ignore[valid-type]
    """Keep the stored models up to this stage, and all that led to them, although the code has changed since."""
    data: DataSettings = DataSettings()
    """The text and the chats."""
    answers: AnswerSettings = AnswerSettings()
    """What an answer is: a label, JSON or free text."""
    model: Annotated[SerializeAsAny[ModelSettings], BeforeValidator(model_settings)]
    """The model's family and shape."""
    tokenizer: Annotated[SerializeAsAny[TokenizerSettings], BeforeValidator(tokenizer_settings)]
    """How text becomes token ids."""
    eval: EvalSettings = EvalSettings()
    """Evaluation."""
    report: ReportSettings = ReportSettings()
    """The report."""
    export: ExportSettings = ExportSettings()
    """`results/export/model.gguf` and its `Modelfile`. With this section, training waits for a check of the export."""
    smoke: Annotated[SmokeSettings, BeforeValidator(as_section, json_schema_input_type=SmokeSettings | str)] = (
        SmokeSettings()
    )
    """The target `smoke`."""
    experiments: dict[str, dict[str, Any] | None] = {}
    """Variants by name. Each overrides any of these settings."""
    sweep: dict[str, Any] = {}
    """Keys such as `pretrain.lr`, each with a list of values. Every combination is run."""

    if TYPE_CHECKING:
        # `with_stages` adds the fields. These lines only give a type to code that reads one stage's own keys.
        pretrain: PretrainSettings
        sft: SftSettings
        dpo: DpoSettings
        rl: RlSettings

    @staticmethod
    @cache
    def with_stages() -> type["Config"]:
        """The class that validates a config: this one, with a section for each entry of `TRAINING_STAGES`.

        It is built on first use, because a stage's module, which holds its settings class, imports this module.
        """
        sections: dict[str, Any] = {}
        for name, stage in TRAINING_STAGES.items():
            description = f"{stage.title} on `data.{stage.role}`."
            if stage.optional:
                description += " It runs only if the config has this section."
                sections[name] = (stage.settings_class() | None, Field(None, description=description))
            else:
                sections[name] = (stage.settings_class(), Field(description=description))
        return create_model("Config", __base__=Config, __doc__=Config.__doc__, **sections)

    @model_validator(mode="before")
    @classmethod
    def _apply_model_defaults(cls, values: Any, context: ValidationInfo) -> Any:
        """Puts the family's defaults under the user's keys. The context is the model of `init`, once that is known."""
        if not isinstance(values, Mapping):
            return values
        empty_sections: dict[str, Any] = {name: {} for name, field in cls.model_fields.items() if field.is_required()}
        given_values = {key: value for key, value in values.items() if value is not None or key not in cls.model_fields}
        values = empty_sections | given_values
        values.pop("custom", None)
        try:
            model = model_settings(values["model"])
            if _leaves_family_open(model, values):
                values["model"] = {"arch": TIMED_FAMILY, **values["model"]}
                model = model_settings(values["model"])
        except (ValidationError, ValueError):
            return values  # Field validation reports the error, with its file and line.
        if isinstance(given := values["tokenizer"], Mapping):
            kind = str(given.get("kind", model.tokenizers[0]))
            known = TOKENIZERS[kind].model_fields if kind in TOKENIZERS else {}
            defaults = {key: value for key, value in model.section_defaults("tokenizer").items() if key in known}
            values["tokenizer"] = defaults | {"kind": kind} | dict(given)
        for name, stage in TRAINING_STAGES.items():
            if isinstance(values.get(name), Mapping):
                values[name] = with_stage_defaults(stage, context.context or model, values[name])
        seq_len = values["pretrain"].get("seq_len") if isinstance(values["pretrain"], Mapping) else None
        if isinstance(seq_len, int) and isinstance(values["model"], Mapping):
            values["model"] = merged(model.defaults_for(seq_len), values["model"])
        return values

    @model_validator(mode="after")
    def _each_stage_has_its_data_and_its_model(self) -> Self:
        for name, settings in self._sections.items():
            stage = TRAINING_STAGES[name]
            if (settings.init or stage.optional) and not self._has_data_for(stage):
                raise BadKeyError(f"{name}.init" if settings.init else name, f"needs data.{stage.role} to train on")
        inits = [name for name, settings in self._sections.items() if settings.init]
        if len(inits) > 1:
            problem = f"skips {inits[0]}, so {inits[0]}.init would do nothing; give only one"
            raise BadKeyError(f"{inits[-1]}.init", problem)
        has_chat_model = False
        for name, settings in self.stages.items():
            stage = TRAINING_STAGES[name]
            if stage.starts_from == "chat model" and not (has_chat_model or settings.init):
                problem = f"needs a chat model: add data.chats, or name one as {name}.init"
                raise BadKeyError(name if stage.optional else f"data.{stage.role}", problem)
            has_chat_model = has_chat_model or is_chat_stage(name)
        first = next((TRAINING_STAGES[name] for name in self.stages), None)
        if first is None or (first.starts_from != "random weights" and not inits):
            raise BadKeyError("data.text", "is missing. Name your text or chats, for example data: {text: corpus/}")
        return self

    @model_validator(mode="after")
    def _answers_can_be_constrained(self) -> Self:
        kind = self.answers.declared_kind
        if kind in ("label", "json") and self.data.include_reasoning:
            raise BadKeyError(
                "answers", f"an answer of the kind {kind} has no reasoning. Remove data.include_reasoning."
            )
        return self

    @model_validator(mode="after")
    def _tokenizer_and_model_fit(self, context: ValidationInfo) -> Self:
        data = self.data
        model = self.model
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
        first = self.stages[self.first_stage]
        if model.size == "auto" and not (first.minutes or first.continue_from or first.init):
            raise BadKeyError("model.size", f"'auto' fits the model to a time, so it needs {self.first_stage}.minutes")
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
        """The keys that do nothing because of a value in another section."""
        unused: dict[str, str] = {}
        for name, stage in self._sections.items():
            if name not in self.stages:
                # `seq_len` still matters: the data stages and evaluation read it.
                keys = type(stage).model_fields.keys() - {"seq_len"}
                unused |= {f"{name}.{key}": f"in a run without {name}" for key in keys}
            elif stage.backend(self.device) == "jax":
                unused[f"{name}.compile"] = "on JAX, which always compiles"
            if name in self.stages and not self.model.has_tables and not self.init:
                unused[f"{name}.engram_lr_mult"] = "for a model without n-gram tables"
        if not self.data.chats:
            unused["answers"] = "without data.chats"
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
                yield f"{name}.warmup covers all {steps} steps, so the learning rate only rises"

    def known_steps(self, name: str) -> int | None:
        """A training stage's number of steps, or None if that depends on the data or the machine."""
        stage = self.stages[name]
        if stage.tokens and stage.seq_len != "auto":
            return math.ceil(stage.tokens / (stage.seq_len * stage.rows_per_example * stage.rows * self.world))
        return stage.steps

    @property
    def first_stage(self) -> str:
        return next(iter(self.stages))

    @property
    def init(self) -> str | None:
        """The model that the first training stage starts from."""
        return self.stages[self.first_stage].init

    @property
    def _sections(self) -> dict[str, TrainSettings]:
        """The settings of each training stage, whether it runs or not. An optional stage may have none."""
        return {name: settings for name in STAGES if (settings := getattr(self, name)) is not None}

    def _has_data_for(self, stage: TrainingStage) -> bool:
        return DATA_ROLES[stage.role].is_given(self.data)

    @property
    def stages(self) -> dict[str, TrainSettings]:
        """The training stages that run, in order: those that have data, from the one that has an `init` on."""
        running: dict[str, TrainSettings] = {}
        for name, settings in self._sections.items():
            if settings.init:
                running.clear()
            if self._has_data_for(TRAINING_STAGES[name]):
                running[name] = settings
        return running

    @property
    def world(self) -> int:
        """The world size: the number of training processes on all nodes."""
        return self.processes * self.nodes
