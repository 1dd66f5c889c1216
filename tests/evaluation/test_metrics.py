"""The table of metrics, and how a score is stored, read back and compared."""

import json
import tarfile
from pkgutil import resolve_name

import pytest

from pipeline.config.metrics import METRICS
from pipeline.config.outputs import ScoringSettings
from pipeline.config.scores import headline_scores, read_scores, shown_scores, store_score
from pipeline.config.training_stages import TRAINING_STAGES
from pipeline.evaluation.evaluator import Evaluator
from pipeline.evaluation.held_out import EncodedDocument, HeldOut
from pipeline.evaluation.scoring import compute_scores
from pipeline.evaluation.text import document_outputs
from pipeline.models.folders import load_model
from tests.generation.test_chat import saved
from tests.projects import ROOT

FORMATS = ROOT / "tests" / "formats"


def stored_evaluations():
    yield json.loads((FORMATS / "v1" / "eval" / "metrics.json").read_text())
    for path in (FORMATS / "release-0.1.0" / "finished.tar.xz", FORMATS / "release-0.2.0" / "rl.tar.xz"):
        with tarfile.open(path) as archive:
            member = next(member for member in archive if member.name.endswith("/metrics.json"))
            yield json.load(archive.extractfile(member))


def comparable(first, second):
    """The names of the scores that compare between two entries of `metrics.json`."""
    theirs = read_scores(second)
    return {name for name, score in read_scores(first).items() if score.compares_with(theirs[name])}


def test_every_function_and_metric_that_the_tables_name_exists():
    assert all(
        callable(resolve_name(one.compute)) for metric in METRICS.values() for one in (metric, *metric.baselines)
    )
    assert {stage.main_metric for stage in TRAINING_STAGES.values()} <= set(METRICS)


def test_a_metric_with_several_scores_is_stored_flat_or_nested_and_read_back():
    stored = {}
    store_score(stored, METRICS["pass@{}"], "4", 0.5, 0.1, "a")
    store_score(stored, METRICS["rewards"], "my.rewards:short", 0.25, None, "b")
    assert stored == {
        "pass@4": 0.5,
        "pass@4_standard_error": 0.1,
        "rewards": {"my.rewards:short": 0.25},
        "rewards_standard_error": {"my.rewards:short": None},
        "measured_on": {"pass@4": "a", "rewards.my.rewards:short": "b"},
    }
    assert [(score.described, score.measured_on) for score in shown_scores(stored)] == [
        ("reward: my.rewards:short 0.250", "b"),
        ("pass@4 0.500 ± 0.100", "a"),
    ]


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        ("pretrain", "bits_per_byte"),
        ("sft/ckpt_60", "chat_loss exact_match bits_per_byte reward"),
        ("dpo", "preference_accuracy bits_per_byte chat_loss exact_match reward"),
        ("rl", "reward bits_per_byte chat_loss exact_match"),
        ("start", "bits_per_byte chat_loss exact_match reward"),
    ],
)
def test_a_model_is_summed_up_by_its_stage_s_main_metric_first(model, expected):
    names = ["bits_per_byte", "loss", "chat_loss", "exact_match", "answers_ended", "preference_accuracy", "reward"]
    assert [score.metric.name for score in headline_scores(dict.fromkeys(names, 0.5), model)] == expected.split()


def test_the_loss_takes_the_place_of_bits_per_byte_only_where_those_are_missing():
    assert [score.described for score in headline_scores({"loss": 2.0}, "pretrain")] == ["nats per token 2.000"]


def test_the_scores_of_earlier_releases_are_shown_with_what_they_have_and_compare_with_none():
    first, *others = stored_evaluations()
    assert [score.described for score in headline_scores(first["sft"], "sft")] == [
        "chat loss 5.574",
        "exact match 0% on 1 chat",
        "token F1 0.000 on 1 chat",
        "bits per byte 6.470 on 1 document",
    ]
    for models in others:
        for model, stored in models.items():
            assert headline_scores(stored, model)[0].value == stored[TRAINING_STAGES[model].main_metric]
            assert comparable(stored, stored) == set()


def score_texts(saved, texts, seq_len):
    documents = [EncodedDocument(saved.tokenizer.encode(text), text.encode()) for text in texts]
    return compute_scores(document_outputs(saved, documents, seq_len))


def test_bits_per_byte_compare_across_tokenizers_but_not_across_texts_or_windows(finished_once):
    model = saved()
    other_tokenizer = load_model(finished_once.results / "pretrain" / "model")
    texts = ["Mia was a little fox.", "Ben ran."]
    scores = score_texts(model, texts, 16)
    assert comparable(scores, score_texts(saved("llama"), texts, 16)) == {"bits_per_byte", "loss"}
    assert comparable(scores, score_texts(other_tokenizer, texts, 16)) == {"bits_per_byte"}
    assert comparable(scores, score_texts(model, texts, 8)) == set()
    for other_texts in (["Mia was a little owl.", "Ben ran."], ["Mia was a little fox.Ben", " ran."]):
        assert comparable(scores, score_texts(model, other_texts, 16)) == set()


@pytest.mark.parametrize("change", [{"max_chats": 2}, {"max_tokens": 3}])
def test_another_sample_or_limit_makes_the_answers_incomparable_but_not_the_chat_loss(finished_once, change):
    model = load_model(finished_once.results / "sft" / "model")
    held_out = HeldOut(chats=finished_once.results / "chats")
    settings = ScoringSettings(max_chats=1, max_tokens=2, prompts=())
    first, second = (
        Evaluator(held_out, own, 0, model.training).evaluate(model).scores
        for own in (settings, settings.model_copy(update=change))
    )
    assert comparable(first, second) == {"chat_loss"}
