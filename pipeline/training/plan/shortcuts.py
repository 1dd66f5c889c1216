"""The shortcuts of a short pretraining run: initial weights from token counts, short rows and a sampled softmax.

At 2 layers of width 128, on children's books with one seed, the counts save 0.06 bits per byte at 400,000 tokens and
0.03 at 1.3M. The sampled softmax costs 0.007, and saves about 30% of the time.
"""

from dataclasses import dataclass

from pipeline.config.training import INDUCTION_HEAD_NEEDS, SHORT_ROW, PretrainSettings
from pipeline.errors import UserError
from pipeline.models.base import LanguageModel
from pipeline.training.counts import token_matrices
from pipeline.training.spec import ResolvedSettings, TrainingSpec

SAMPLED_SHARE = 0.95
SAMPLED_SHARE_OF_CHATS = 0.9
# Shortcuts are for runs of this many tokens. A shorter one has too few to count, and a longer one gains little.
SHORTCUT_TOKENS = (2**18, 2**24)
MOST_SHORT_TOKENS = 800_000
MOST_INDUCTION_TOKENS = 2**28
"""A longer run is left to find induction heads by itself."""


@dataclass(frozen=True)
class Shortcuts:
    """What a new model's short run does to learn the easy things cheaply."""

    count_init: bool = False
    short_steps: int = 0
    sampled_steps: int = 0
    induction_head: bool = False


def _has_induction_head(
    spec: TrainingSpec, settings: PretrainSettings, resolved: ResolvedSettings, model: LanguageModel, tokens: int
) -> bool:
    """Within one epoch, the head and the channels that it takes cost a small model as much as they gain."""
    if resolved.continued:
        return resolved.continued.induction_head and settings.induction_head is not False
    is_possible = spec.start is None and model.settings.induction_channels > 0 and settings.count_init is not False
    if settings.induction_head is True and not is_possible:
        raise UserError(f"{spec.stage}.induction_head: {INDUCTION_HEAD_NEEDS}")
    if settings.induction_head != "auto":
        return settings.induction_head
    repeats_text = resolved.total_rows > len(spec.train)
    return is_possible and repeats_text and SHORTCUT_TOKENS[0] <= tokens <= MOST_INDUCTION_TOKENS


def choose_shortcuts(spec: TrainingSpec, resolved: ResolvedSettings, model: LanguageModel) -> Shortcuts:
    settings = spec.settings
    new = spec.start is None
    can_sample = spec.backend.samples_softmax and spec.objective.loss_form == "fused"
    sampling_pays = can_sample and resolved.cpu and spec.tokenizer.vocab_size >= 2048
    if not isinstance(settings, PretrainSettings):
        is_sampled = new and spec.train.is_augmented and sampling_pays  # For JSON, the head is a third of the work.
        return Shortcuts(sampled_steps=int(SAMPLED_SHARE_OF_CHATS * resolved.steps) if is_sampled else 0)
    can_count = bool(token_matrices(model))
    if settings.count_init is True and not (new and can_count):
        raise UserError(f"{spec.stage}.count_init: needs a new model with an embedding and a head of its own")
    steps = resolved.steps
    length = spec.train.length
    tokens = steps * resolved.global_batch * length
    short_run = new and SHORTCUT_TOKENS[0] <= tokens <= SHORTCUT_TOKENS[1]
    copies = _has_induction_head(spec, settings, resolved, model, tokens)
    short = settings.short_rows
    if short == "auto":  # A short row has too little to copy.
        is_cut = short_run and spec.backend.dynamic_shapes and length >= 4 * SHORT_ROW and not copies
        short = min(0.6, MOST_SHORT_TOKENS / tokens) if is_cut else 0.0
    sampled = settings.sampled_softmax
    if sampled == "auto":
        # A time budget always uses it, since it gains more steps than it costs, however long the run is.
        is_timed = new and tokens >= SHORTCUT_TOKENS[0] and bool(settings.minutes or settings.replans)
        sampled = SAMPLED_SHARE if (short_run or is_timed) and sampling_pays else 0.0
    counted = (short_run or copies) and can_count if settings.count_init == "auto" else settings.count_init
    if resolved.continued:
        counted = resolved.continued.count_init
    return Shortcuts(counted, int(short * steps) if length % SHORT_ROW == 0 else 0, int(sampled * steps), copies)
