"""Settings of the training stages."""

import math
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from pipeline.config.base import Auto, BadKeyError, Execution, Settings, Unkeyed
from pipeline.config.data import Strings
from pipeline.config.model import ModelSettings

Beta = Annotated[float, Field(ge=0, lt=1)]
Share = Annotated[float, Field(ge=0, le=1)]
Length = Annotated[int, Field(ge=2)]

SHORT_ROW = 32
LENGTH_KEYS = ("steps", "epochs", "tokens", "minutes")
INDUCTION_HEAD_NEEDS = (
    "needs a new, untied model with a convolution before its last attention, "
    "a width of at least 96 and a head_dim of at least 24"
)

TOKENS_PER_PARAMETER = 20  # Hoffmann et al., 2022


class MuonSinkhornSettings(Settings):
    """The constants of `optimizer: muon_sinkhorn`."""

    momentum: Beta = 0.95
    """The momentum of both Muon and Sinkhorn."""
    newton_schulz_steps: PositiveInt = 5
    """The Newton-Schulz iterations in each step of Muon."""
    update_rms: PositiveFloat = 0.2
    """Muon moves each weight by about this times the learning rate."""
    headwise: bool = False
    """Muon orthogonalises each head of a query matrix separately."""
    sinkhorn_passes: PositiveInt = 5
    """How many times rows and columns are normalised in turn. It must be odd."""
    sinkhorn_threshold: NonNegativeFloat = 0.1
    """A row moves if its update's norm is above this share of the mean."""
    sinkhorn_eps: PositiveFloat = 1e-8
    """Added to each norm."""
    sinkhorn_scale: PositiveFloat = 0.18
    """In a row that moves, each weight does so by about this times the learning rate."""
    embedding_lr_mult: PositiveFloat = 1.0
    """Multiplies the embedding's learning rate."""
    head_lr_mult: PositiveFloat = 1.0
    """Multiplies the head's learning rate."""

    @field_validator("sinkhorn_passes")
    @classmethod
    def _ends_on_rows(cls, passes: int) -> int:
        if passes % 2 == 0:
            raise ValueError(f"must be odd, so that the last pass is over rows; found {passes}")
        return passes


class MezoSettings(Settings):
    """The constants of `optimizer: mezo`. Its `lr` is 1e-5 by default, and its `weight_decay` 0.1."""

    eps: PositiveFloat = 1e-3
    """The size of the perturbation."""
    direction: Literal["rademacher", "gaussian"] = "rademacher"
    """Whether the entries of the random direction are ±1 or normally distributed."""
    momentum: Beta = 0.0
    """The momentum, such as 0.9. Above 0 it needs a buffer as large as the weights."""
    nonzero_mask: bool = False
    """Don't perturb the ternary weights that round to 0. This all but freezes them."""


class LoraSettings(Settings):
    """Low-rank adapters on a frozen model, through peft."""

    rank: PositiveInt = 16
    """The rank of each adapter."""
    alpha: PositiveFloat | Auto = "auto"
    """An adapter is scaled by `alpha` / `rank`. `auto` is twice the rank."""
    dropout: float = Field(0.0, ge=0, lt=1)
    """Dropout on the adapters' inputs."""
    targets: Strings = ()
    """The modules to adapt, such as q_proj. By default all linear layers but the head."""
    quantize: Literal["int8", "nf4"] | None = None
    """Hold the frozen linear layers in 8 or 4 bits, to save memory. The saved model is not quantised."""


def _as_section(value: Any) -> Any:
    return ({} if value else None) if isinstance(value, bool) else value


class TrainSettings(Settings):
    """The keys that every training stage takes."""

    usual_epochs: ClassVar[int] = 2
    """The number of epochs if the config gives no length."""
    rows_per_example: ClassVar[int] = 1
    """The rows of a batch that one example takes: 2 for a preference pair."""

    init: Unkeyed[str | None] = None
    """A model folder, or a Hub name with an optional `@revision`, to start from. It brings its shape and tokenizer."""
    continue_from: str | None = None
    """The id of a stored run to continue, or to finish early. `steps`, `epochs` or `tokens` is then the total."""
    lora: Annotated[LoraSettings | bool | None, BeforeValidator(_as_section)] = None
    """`true`, or the keys below: train adapters instead of all weights."""
    objective: str | None = None
    """A loss of your own, as `my_module:my_loss`."""

    steps: PositiveInt | None = None
    """The length in optimiser updates. Give at most one of steps, epochs, tokens and minutes."""
    epochs: PositiveFloat | None = None
    """The length in passes over the data."""
    tokens: PositiveInt | None = None
    """The length in token positions."""
    minutes: PositiveFloat | None = None
    """The length in time, for the whole stage. The run sets its steps by the clock, and prints how to repeat it."""
    replans: tuple[tuple[NonNegativeInt, PositiveInt], ...] = ()
    """Repeats a run that had `minutes`. Copy it and `steps` from what that run printed."""

    seq_len: Length | Auto = 256
    """Tokens per sequence."""
    batch_size: Execution[PositiveInt] = 16
    """Sequences per micro-batch and process."""
    grad_accum: Execution[PositiveInt] = 1
    """Micro-batches per step."""

    optimizer: Literal["muon", "muon_sinkhorn", "adamw", "sgd", "mezo"] = "muon"
    """`muon` trains the hidden matrices with Muon and the rest with AdamW."""
    muon_sinkhorn: MuonSinkhornSettings = MuonSinkhornSettings()
    """The constants of `optimizer: muon_sinkhorn`."""
    mezo: MezoSettings = MezoSettings()
    """The constants of `optimizer: mezo`."""
    engram_lr_mult: PositiveFloat = 1.0
    """Multiplies the learning rate of n-gram tables."""
    lr: PositiveFloat | Auto = "auto"
    """The peak learning rate of the hidden matrices. Those of the other weights scale with it."""
    warmup: NonNegativeInt | Auto = "auto"
    """Steps of linear warm-up."""
    schedule: Literal["wsd", "cosine"] = "wsd"
    """After the warm-up, `wsd` holds the learning rate and then decays it linearly. `cosine` decays it at once."""
    decay_fraction: Share | Auto = "auto"
    """The share of the run in which `wsd` decays. `auto` is half, and 0.8 in pretraining of 10 epochs or more."""
    min_lr_ratio: Share | Auto = "auto"
    """The final learning rate as a share of the peak. `auto` is 0 for `wsd` and 0.1 for `cosine`."""
    weight_decay: NonNegativeFloat | Auto = "auto"
    """Decoupled weight decay. Norm weights have none. In pretraining, `auto` depends on the number of epochs."""
    betas: tuple[Beta, Beta] | Auto = "auto"
    """AdamW's betas."""
    grad_clip: NonNegativeFloat = 1.0
    """The maximum norm of the gradient. 0 turns it off. MeZO has no gradient to clip."""

    eval_every: PositiveInt | Auto = "auto"
    """Steps between validations. The first and the last step are always validated."""
    eval_tokens: PositiveInt | Literal["auto", "all"] = "auto"
    """The most tokens in one validation. `auto` keeps validation near 3% of the run."""
    snapshots: tuple[Annotated[float, Field(gt=0, le=100)], ...] = (1.0,)
    """Where `ckpt_<percent>` folders are saved: fractions of the run, or percentages above 1."""
    save_precision: Literal["fp32", "bf16", "start"] = "fp32"
    """The precision of the saved weights. `start`, the default with LoRA, keeps that of the starting model."""
    must_improve: bool = False
    """Fail, instead of warning, when the validation loss never falls below that of step 0."""

    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """`auto` is bf16 if the hardware has it, else fp16 with loss scaling on a GPU with tensor cores, else fp32."""
    kernels: Execution[Literal["auto", "native", "torch"]] = "auto"
    """What computes a step on a CPU. `auto` takes the native C++ step if it can run the model."""
    matmul: Literal["auto", "float", "int16", "int8"] = "auto"
    """What the native step multiplies the weights in. `int8` is only for LoRA. docs/hardware.md explains `auto`."""
    compile: Execution[bool | Auto] = "auto"
    """Use `torch.compile`. `auto` uses it if a run in PyTorch is long enough to repay the time."""
    grad_checkpoint: Execution[bool] = False
    """Gradient checkpointing: recompute each block in the backward pass, to save memory."""
    log_every: Execution[PositiveInt] = 10
    """Steps between records in `metrics.jsonl`."""
    checkpoint_every: Execution[PositiveInt | None] = None
    """Steps between checkpoints."""
    checkpoint_minutes: Execution[PositiveFloat] = 5.0
    """The longest time between checkpoints."""
    keep_state: Execution[bool] = True
    """Keep the state from before the decay, for `continue_from`. It takes 2 to 3 times the trained weights' size."""
    tensorboard: Execution[bool] = False
    """Also write the metrics to `results/tensorboard/`. It needs the extra `tensorboard`."""

    @field_validator("snapshots")
    @classmethod
    def _as_fractions(cls, marks: tuple[float, ...]) -> tuple[float, ...]:
        return tuple(sorted({mark / 100 if mark > 1 else mark for mark in marks}))

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        given = [key for key in LENGTH_KEYS if getattr(self, key) is not None]
        if len(given) > 1:
            raise BadKeyError(given[1], f"'{given[0]}' already sets the length; give only one of them")
        return self

    @model_validator(mode="after")
    def _replans_lead_to_the_length(self) -> Self:
        starts = [*(step for step, _ in self.replans), self.steps or 0]
        in_order = all(step < then <= length for (step, length), then in zip(self.replans, starts[1:], strict=True))
        if self.replans and not (in_order and starts[0] == 0 and self.replans[-1][1] == self.steps):
            raise BadKeyError("replans", "needs the pairs and the `steps` that a run printed. Copy both, or remove it.")
        return self

    def unused(self) -> dict[str, str]:
        idle = [name for name in ("muon_sinkhorn", "mezo") if name != self.optimizer]
        if self.optimizer in ("sgd", "mezo"):
            idle.append("betas")
        if self.optimizer == "mezo":
            idle += ["grad_clip", "compile", "grad_checkpoint"]
        unused = dict.fromkeys(idle, f"under optimizer: {self.optimizer}")
        if self.optimizer == "mezo":
            unused["matmul"] = "under optimizer: mezo"
        elif self.matmul == "int8" and not self.lora:
            unused["matmul"] = "without lora, since only frozen weights are multiplied in 8 bits"
        if self.schedule != "wsd":
            unused["decay_fraction"] = f"under schedule: {self.schedule}"
        return unused

    @property
    def rows(self) -> int:
        """The batch size of one process in one optimiser step."""
        return self.batch_size * self.grad_accum

    def longest_warmup(self, steps: int) -> int | None:
        """The step at which the decay starts in a run of this length, if the config sets `decay_fraction`."""
        if self.schedule == "wsd" and self.decay_fraction != "auto":
            return math.floor(steps * (1 - self.decay_fraction))
        return None

    @property
    def snapshot_names(self) -> dict[str, float]:
        return {f"ckpt_{round(100 * fraction, 4):g}": fraction for fraction in self.snapshots}

    def native_step_obstacle(self, model: ModelSettings, *, sharded: bool) -> str | None:
        """Why these settings rule out the native step on every machine, or None if they don't."""
        obstacles = {
            f"{model.arch} models have no native step": not model.native_step,
            "the native step cannot run a loss of your own": self.objective,
            "the native step has no FSDP": sharded,
            "the native step has no fp16": self.precision == "fp16",
            "compile: true asks for it": self.compile is True,
        }
        return next((reason for reason, holds in obstacles.items() if holds), None)

    @property
    def may_choose_int8(self) -> bool:
        """Whether `matmul: auto` may mean 8 bits: only where they were shown to give as good a model."""
        return False

    def backend(self, device: str) -> str:
        return "jax" if device.startswith("jax:") else "mezo" if self.optimizer == "mezo" else "torch"


class FromScratchSettings(TrainSettings):
    """The keys of the stages that can train a new model."""

    dropout: Annotated[float, Field(ge=0, lt=1)] | Auto = "auto"
    """Dropout in a dense model during this stage. For a new model, `auto` grows with the epochs and its size."""


class PretrainSettings(FromScratchSettings):
    """Pretraining. With no length, it takes 20 tokens per parameter or 4 epochs (more for a small corpus)."""

    usual_epochs = 4  # Beyond these, repeated text is worth ever less (Muennighoff et al., 2023).

    seq_len: Length = 256
    """Tokens per sequence."""
    mask_documents: bool = False
    """Keep the documents in one sequence from attending to each other."""
    count_init: bool | Auto = "auto"
    """Initialise the embedding and the head from bigram counts. `auto` does so in a short run."""
    induction_head: bool | Auto = "auto"
    """Start an `lfm2` model with a head that copies, and train it on made-up words. `auto` does so beyond 1 epoch."""
    short_rows: Share | Auto = "auto"
    """The share of the run that trains on sequences of only 32 tokens. `auto` is up to 0.6 in a short run."""
    sampled_softmax: Share | Auto = "auto"
    """The share of the run with a sampled softmax. `auto` is 0.95 in a short or timed CPU run."""

    @model_validator(mode="after")
    def _rows_can_be_cut(self) -> Self:
        if self.short_rows not in ("auto", 0) and self.seq_len % SHORT_ROW:
            raise BadKeyError("short_rows", f"needs a seq_len that {SHORT_ROW} divides")
        return self

    @model_validator(mode="after")
    def _induction_head_has_counts(self) -> Self:
        if self.induction_head is True and self.count_init is False:
            raise BadKeyError("induction_head", "builds on count_init. Remove one of the two keys.")
        return self


class SftSettings(FromScratchSettings):
    """Supervised training on chats. With no length, it takes 2 epochs, or more if the model is new."""

    augment: bool | Auto = "auto"
    """Vary the prompts in each epoch, where the answers are labels or JSON. `auto` does so for a new model."""
    seq_len: Length | Auto = "auto"
    """The most tokens in a sequence. `auto` keeps every chat that fits the model's context."""
    batch_size: Execution[PositiveInt] = 8
    """Sequences per micro-batch and process."""
    snapshots: tuple[Annotated[float, Field(gt=0, le=100)], ...] = (0.6, 0.8, 1.0)
    """Where `ckpt_<percent>` folders are saved: fractions of the run, or percentages above 1."""

    @property
    def may_choose_int8(self) -> bool:
        """The 8-bit products keep two more copies of the weights, which would undo what `lora.quantize` saves."""
        return isinstance(self.lora, LoraSettings) and not self.lora.quantize


class DpoSettings(TrainSettings):
    """Direct preference optimisation (Rafailov et al.), after fine-tuning. With no length, it takes 2 epochs."""

    rows_per_example = 2

    beta: PositiveFloat = 0.1
    """The strength of DPO's implicit KL penalty. A higher value keeps the model closer to the reference."""
    optimizer: Literal["muon", "muon_sinkhorn", "adamw", "sgd", "mezo"] = "adamw"
    """The optimiser, with the same choices as in the other stages."""
    seq_len: Length | Auto = "auto"
    """A limit on the tokens of a prompt with its answer. `auto` keeps every pair that fits the model."""
    batch_size: Execution[PositiveInt] = 8
    """Pairs per micro-batch and process."""

    def unused(self) -> dict[str, str]:
        return super().unused() | ({"beta": "beside an objective of your own"} if self.objective else {})
