"""Evaluates the models of one run: it collects each one's outputs, and then its scores, baselines and samples."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any, NamedTuple

from pipeline.config.metrics import ANSWERS, TOKEN_LOSSES
from pipeline.config.outputs import SPLIT_OFF_SAMPLE, ScoringSettings
from pipeline.config.rl import AnsweringSettings
from pipeline.config.scores import read_scores
from pipeline.data.batches import PackedChats
from pipeline.evaluation.answers import Answer, chat_outputs
from pipeline.evaluation.baselines import EvalContext, commonest_answer
from pipeline.evaluation.classification import confusions, coverage, label_table
from pipeline.evaluation.held_out import HeldOut, evenly_spaced
from pipeline.evaluation.json_answers import field_table
from pipeline.evaluation.likelihood import loss_per_token, mean_loss
from pipeline.evaluation.preferences import pair_outputs
from pipeline.evaluation.rewarding import problem_outputs
from pipeline.evaluation.samples import ANSWERS_SHOWN, given_prompt, held_out_prompts, sample, trained_pieces
from pipeline.evaluation.scoring import OutputsByKind, compute_scores
from pipeline.evaluation.text import document_outputs, token_file_outputs
from pipeline.generation.text import summary
from pipeline.models.abilities import SupportsDiagnostics
from pipeline.models.folders import SavedModel, TrainingInfo
from pipeline.tokenization.chat import Chat

UNTRAINED_SAMPLE = 100
"""The chats that a model answers before it has learnt the labels or the JSON. Its score is only a rough reference."""
DIAGNOSED_ITEMS = 32
"""A family's diagnostics run the model on so many documents or rows."""


class EvalResult(NamedTuple):
    scores: dict[str, Any]
    """The model's entry in `metrics.json`."""
    samples: dict[str, Any]
    """Its entry in `samples.json`."""
    answers: Sequence[Answer] = ()


def _breakdown(answers: Sequence[Answer]) -> dict[str, list[dict[str, Any]]]:
    """The report's tables on labels or JSON."""
    mistakes = sorted((answer for answer in answers if not answer.is_exact), key=lambda answer: -answer.confidence)
    return {
        "coverage": coverage(answers),
        "labels": label_table(answers),
        "confusions": confusions(answers),
        "fields": field_table(answers),
        "mistakes": [answer.as_prediction() for answer in mistakes[:ANSWERS_SHOWN]],
    }


class Evaluator:
    """Gives every model of a run the same prompts in the same format, so that their scores and samples compare."""

    def __init__(
        self,
        held_out: HeldOut,
        settings: ScoringSettings,
        seed: int,
        last: TrainingInfo,
        rollout_settings: AnsweringSettings | None = None,
        *,
        named: Collection[str] = (),
        chat_count: int = 0,
    ) -> None:
        """`last` is that of the run's last model. All models get its chat style and its format of answers.

        `named` has the roles whose held-out sets the user named. Those are scored whole, unless a setting caps them.
        """
        self._held_out = held_out
        self._settings = settings
        self._seed = seed
        self._last = last
        self._rollout_settings = rollout_settings
        self._chat_count = chat_count
        self._max_answers = settings.max_chats or (None if "chats" in named or held_out.tests else SPLIT_OFF_SAMPLE)
        self._max_sampled_problems = None if "problems" in named else SPLIT_OFF_SAMPLE
        # The models of a run share their architecture and tokenizer, so each is computed once for each set of items.
        self._known_baselines: dict[tuple[str, str], float | None] = {}
        self._commonest_answer: str | None = None
        self._shown: list[Chat] = []

    def evaluate(self, saved: SavedModel, *, is_base: bool = False) -> EvalResult:
        """A model that `is_base` was only pretrained, and is not given the problems of reinforcement learning."""
        held_out = self._held_out
        settings = self._settings
        if held_out.tokens and not saved.tokenizer.has_text:
            seq_len = settings.fixed_seq_len or saved.training.seq_len
            scores = compute_scores(token_file_outputs(saved, held_out.tokens, seq_len, settings.max_documents))
            return EvalResult(scores, {"prompts": [], "answers": [], "trained_pieces": []})

        as_chat_model = self._as_chat_model(saved)
        outputs: OutputsByKind = {}
        samples: dict[str, Any] = {}
        if held_out.has_text:
            total = held_out.document_count(saved.tokenizer) if settings.max_documents else None
            documents = held_out.encoded(saved.tokenizer, settings.max_documents)
            outputs |= document_outputs(saved, documents, settings.fixed_seq_len, total)
        if held_out.chats or held_out.tests:
            max_answers = self._max_answers
            if as_chat_model.answers.is_structured and not saved.answers.is_structured:
                max_answers = min(max_answers or UNTRAINED_SAMPLE, UNTRAINED_SAMPLE)
            outputs |= chat_outputs(as_chat_model, held_out, self._chat_count, max_answers, settings.max_tokens)
        if held_out.pairs and held_out.reference and (saved.training.chat or not held_out.chats):
            outputs |= pair_outputs(saved, held_out.pairs, held_out.reference)
        if held_out.problems and self._rollout_settings and not is_base:
            rollouts, samples["problems"] = problem_outputs(
                as_chat_model,
                held_out.problems,
                self._rollout_settings,
                settings.max_problems,
                self._max_sampled_problems,
                self._seed,
            )
            outputs |= rollouts

        scores = compute_scores(outputs)
        if baselines := self._baselines(saved, outputs, scores):
            scores["baselines"] = baselines
        if isinstance(saved.model, SupportsDiagnostics) and (held_out.has_text or held_out.chats or held_out.pairs):
            scores["diagnostics"] = saved.model.diagnose(lambda: self._diagnostic_loss(saved))

        answers: list[Answer] = list(outputs[ANSWERS].items) if ANSWERS in outputs else []
        if settings.prompts == "auto":
            prompts = held_out_prompts(as_chat_model, held_out)
        else:
            prompts = [given_prompt(as_chat_model, text) for text in settings.prompts]
        samples["prompts"], completions = sample(as_chat_model, prompts, settings.max_tokens, self._seed)
        scores["generation"] = summary([*completions, *(answer.completion for answer in answers)])
        return EvalResult(scores, samples | self._chat_samples(saved, answers), answers)

    def _as_chat_model(self, saved: SavedModel) -> SavedModel:
        answers = self._last.answers
        if answers:  # A calibration holds only for the weights that it was fitted to.
            answers = replace(answers, calibration=saved.answers.calibration)
        return replace(saved, training=replace(saved.training, chat=self._last.chat, answers=answers))

    def _baselines(self, saved: SavedModel, outputs: OutputsByKind, scores: dict[str, Any]) -> dict[str, float]:
        """The baselines of the metrics that were measured."""
        context = EvalContext(saved, self._held_out, self._settings, self._seed)
        baselines = {}
        for score in read_scores(scores).values():
            for baseline in score.metric.baselines:
                own = outputs[score.metric.outputs]
                key = (baseline.name, own.measured_on)
                if key not in self._known_baselines:
                    self._known_baselines[key] = resolve_name(baseline.compute)(context, own.items)
                if (value := self._known_baselines[key]) is not None:
                    baselines[baseline.name] = float(value)
        return baselines

    def _diagnostic_loss(self, saved: SavedModel) -> float:
        """The loss on a small part of the held-out data."""
        held_out = self._held_out
        chats = held_out.chats or held_out.pairs
        if chats and not held_out.has_text:
            return mean_loss(saved.model, PackedChats.of(chats, "val"), DIAGNOSED_ITEMS)
        documents = held_out.encoded(saved.tokenizer, DIAGNOSED_ITEMS)
        return loss_per_token(
            document_outputs(saved, documents, self._settings.fixed_seq_len)[TOKEN_LOSSES].items
        ).value

    def _chat_samples(self, saved: SavedModel, answers: list[Answer]) -> dict[str, Any]:
        chats = self._held_out.chats
        if chats and answers and self._commonest_answer is None:
            self._commonest_answer = commonest_answer(saved.tokenizer, chats)
        # The first model may answer only a sample of the chats. The report shows all models' answers side by side.
        contexts = [answer.context for answer in answers]
        self._shown = self._shown or [contexts[index] for index in evenly_spaced(len(answers), ANSWERS_SHOWN)]
        return {
            "answers": [answers[contexts.index(shown)].as_sample() for shown in self._shown if shown in contexts],
            "commonest_answer": self._commonest_answer,
            "trained_pieces": trained_pieces(saved.tokenizer, chats) if chats else [],
        } | ({"breakdown": _breakdown(answers)} if answers and answers[0].kind != "text" else {})
