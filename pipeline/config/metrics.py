"""The table of metrics. Evaluation, the terminal's summary, `snakelm runs` and the report all derive from it.

An entry names its functions as `module:function`, so that reading the table imports neither torch nor NumPy.
docs/development.md shows how to add one.
"""

from dataclasses import dataclass

DECIMAL = ".3f"
PERCENT = ".1%"


@dataclass(frozen=True)
class OutputKind:
    """A kind of model output on held-out data. Evaluation produces each kind once, for all the metrics that use it."""

    role: str
    """The role of the held-out data, such as `chats`."""
    count_key: str
    """The key in `metrics.json` that says how many items were scored."""
    noun: str
    """What that key counts."""


DOCUMENT_LOSSES = OutputKind("text", "documents", "document")
"""An `evaluation.text.TextLoss` for each validation document."""
TOKEN_LOSSES = OutputKind("text", "tokens", "token")
"""The same, for metrics that compare only between models with the same tokenizer."""
CHAT_LOSSES = OutputKind("chats", "chats", "chat")
"""An `evaluation.likelihood.SequenceLoss` for each held-out chat."""
ANSWERS = OutputKind("chats", "chats_answered", "chat")
"""An `evaluation.answers.Answer` for each held-out chat that the model answered."""
PAIR_LOG_PROBS = OutputKind("preferences", "pairs", "pair")
"""An `evaluation.preferences.PairLogProbs` for each held-out preference pair."""
GREEDY_ROLLOUTS = OutputKind("problems", "problems", "problem")
"""An `rl.rollouts.Rollout` for each held-out problem."""
SAMPLED_GROUPS = OutputKind("problems", "problems_sampled", "problem")
"""An `evaluation.rewarding.SampledGroup` for each held-out problem that answers were sampled for."""


@dataclass(frozen=True)
class Baseline:
    """What a metric comes to without a trained model."""

    name: str
    """Its key under `baselines` in `metrics.json`."""
    title: str
    """Its name inside a sentence: "…, where the xz compressor gets 2.555"."""
    compute: str
    """A function of an `EvalContext` and the metric's items. It returns a number, or None where it does not apply."""
    warning: str | None = None
    """What the report says when the model does not beat it."""
    is_rival: bool = False
    """Whether the user could use it in place of the model. When it wins, the terminal says so too."""

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]


@dataclass(frozen=True)
class Metric:
    name: str
    """Its key in `metrics.json`."""
    title: str
    """Its name inside a sentence."""
    outputs: OutputKind
    compute: str | None
    """A function of the list of all items of `outputs`. It returns an `Estimate`, or None where it does not apply.

    It may also return a dict of estimates, whose keys fill the `{}` in the title. They are stored as a dict under the
    name, or side by side if the name has a `{}` too. Only a metric outside this table, such as a benchmark's, has None.
    """
    higher_is_better: bool = True
    format: str = DECIMAL
    baselines: tuple[Baseline, ...] = ()
    """The terminal's summary shows the first of them."""
    headline: bool = True
    """False leaves it to the report's table of scores, except for a training stage whose main metric it is."""
    fallback_for: str | None = None
    """The metric whose place it takes where that one cannot be measured. Elsewhere it is stored, but not shown."""
    hidden_by: tuple[str, ...] = ()
    """Metrics that say the same or more. Beside one of them it is stored, but not shown."""

    @property
    def heading(self) -> str:
        return self.title[0].upper() + self.title[1:]

    def formatted(self, value: float) -> str:
        return format(value, self.format).replace(".0%", "%")

    def is_better(self, value: float, than: float) -> bool:
        return value > than if self.higher_is_better else value < than


_TABLE = (
    Metric(
        "bits_per_byte",
        "bits per byte",
        DOCUMENT_LOSSES,
        "pipeline.evaluation.text:bits_per_byte",
        higher_is_better=False,
        baselines=(
            Baseline(
                "xz",
                "the xz compressor",
                "pipeline.evaluation.baselines:xz_bits_per_byte",
                "The model predicts held-out text no better than the xz compressor. Train it longer, or on more text.",
            ),
            Baseline("untrained", "the untrained model", "pipeline.evaluation.baselines:untrained_bits_per_byte"),
        ),
    ),
    Metric(
        "loss",
        "nats per token",
        TOKEN_LOSSES,
        "pipeline.evaluation.likelihood:loss_per_token",
        higher_is_better=False,
        fallback_for="bits_per_byte",
    ),
    Metric(
        "chat_loss", "chat loss", CHAT_LOSSES, "pipeline.evaluation.likelihood:loss_per_token", higher_is_better=False
    ),
    Metric(
        "accuracy",
        "accuracy",
        ANSWERS,
        "pipeline.evaluation.classification:accuracy",
        format=PERCENT,
        baselines=(
            Baseline(
                "tfidf",
                "the TF-IDF baseline",
                "pipeline.evaluation.tfidf:tfidf_accuracy",
                "Use that baseline instead, add chats, or start from a stronger model with sft.init.",
                is_rival=True,
            ),
        ),
    ),
    Metric("macro_f1", "macro F1", ANSWERS, "pipeline.evaluation.classification:macro_f1"),
    Metric(
        "exact_match",
        "exact match",
        ANSWERS,
        "pipeline.evaluation.answers:exact_match_rate",
        format=PERCENT,
        baselines=(
            Baseline(
                "commonest_answer",
                "always giving the commonest answer",
                "pipeline.evaluation.baselines:commonest_answer_match_rate",
                "The model's exact match is no higher than that of always giving the commonest training answer.",
            ),
        ),
        hidden_by=("accuracy",),
    ),
    Metric("field_f1", "field F1", ANSWERS, "pipeline.evaluation.json_answers:field_f1"),
    Metric(
        "valid_json",
        "valid JSON",
        ANSWERS,
        "pipeline.evaluation.json_answers:valid_json",
        format=PERCENT,
        headline=False,
    ),
    Metric(
        "calibration_error",
        "calibration error",
        ANSWERS,
        "pipeline.evaluation.classification:calibration_error",
        higher_is_better=False,
        headline=False,
    ),
    Metric(
        "token_f1", "token F1", ANSWERS, "pipeline.evaluation.answers:mean_token_f1", hidden_by=("accuracy", "field_f1")
    ),
    Metric(
        "answers_ended",
        "answers that end",
        ANSWERS,
        "pipeline.evaluation.answers:eos_rate",
        format=PERCENT,
        headline=False,
        hidden_by=("accuracy",),
    ),
    Metric(
        "preference_accuracy",
        "preference accuracy",
        PAIR_LOG_PROBS,
        "pipeline.evaluation.preferences:preference_accuracy",
        format=PERCENT,
        headline=False,
    ),
    Metric(
        "chosen_likelier",
        "chosen is likelier",
        PAIR_LOG_PROBS,
        "pipeline.evaluation.preferences:chosen_is_likelier",
        format=PERCENT,
        headline=False,
    ),
    Metric("reward", "reward", GREEDY_ROLLOUTS, "pipeline.evaluation.rewarding:mean_reward"),
    Metric("rewards", "reward: {}", GREEDY_ROLLOUTS, "pipeline.evaluation.rewarding:reward_parts", headline=False),
    Metric("pass@{}", "pass@{}", SAMPLED_GROUPS, "pipeline.evaluation.rewarding:pass_at_each_k", headline=False),
)
METRICS = {metric.name: metric for metric in _TABLE}


def metric_modules() -> list[str]:
    """The modules that the table names. They belong in the key of the evaluation, which imports them by name."""
    functions = [metric.compute for metric in METRICS.values()]
    functions += [baseline.compute for metric in METRICS.values() for baseline in metric.baselines]
    return sorted({function.partition(":")[0] for function in functions if function})
