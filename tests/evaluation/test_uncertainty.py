"""Sets that the user names are scored whole, a cap takes a sample, and every score has its count and error."""

import logging
import math
import statistics

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline.engine.console.scores import Evaluation
from pipeline.evaluation import evaluator, held_out
from pipeline.evaluation.text import score_texts
from pipeline.evaluation.uncertainty import bootstrap, mean, ratio, seeded_sample
from tests.generation.test_chat import saved
from tests.projects import stories, write_jsonl
from tests.report.files import rows


@settings(max_examples=25, derandomize=True)
@given(st.integers(0, 500), st.integers(1, 500))
def test_a_sample_has_distinct_items_and_grows_with_its_cap(length, limit):
    sample = seeded_sample(length, limit)
    assert sample == sorted(set(sample) & set(range(length)))
    assert len(sample) == min(length, limit)
    assert set(sample) <= set(seeded_sample(length, limit + 1))


@pytest.mark.parametrize("label", [lambda row: row // 40, lambda row: row % 77], ids=["sorted", "in turn"])
def test_a_sample_covers_the_labels_however_the_file_is_ordered(label):
    # 200 random rows of 77 equal classes miss 77 × (76/77)^200 ≈ 6 of them.
    assert len(set(map(label, seeded_sample(3080, 200)))) >= 65


def test_the_error_of_a_share_is_the_binomial_one():
    assert mean([1] * 30 + [0] * 70) == pytest.approx((0.3, (0.21 / 99) ** 0.5))
    assert mean([1]) == bootstrap(statistics.median, [1]) == (1, None)


def test_the_bootstrapped_error_of_a_median_is_the_known_one_for_normal_values():
    samples = np.random.default_rng(0).normal(size=(10, 101)).tolist()
    errors = [bootstrap(statistics.median, values).standard_error for values in samples]
    assert statistics.fmean(errors) == pytest.approx(math.sqrt(math.pi / 2 / 101), rel=0.2)


def test_the_error_of_a_loss_per_token_is_that_of_a_bootstrap_over_documents():
    random = np.random.default_rng(0)
    sizes = random.integers(10, 1000, 200)
    totals = sizes * random.normal(3, 0.5, 200)
    draws = random.integers(200, size=(4000, 200))
    assert ratio(totals, sizes).standard_error == pytest.approx(
        (totals[draws].sum(1) / sizes[draws].sum(1)).std(), rel=0.05
    )


def test_the_error_of_bits_per_byte_follows_from_each_document_s_own_score():
    model = saved()
    texts = [story[:60] for story in stories(6)]
    each = [score_texts(model, [text])["bits_per_byte"] for text in texts]
    expected = statistics.stdev(each) / math.sqrt(6)
    assert score_texts(model, texts)["bits_per_byte_standard_error"] == pytest.approx(expected, rel=1e-3)
    assert score_texts(model, ["".join(texts)])["bits_per_byte_standard_error"] > 0


def test_a_token_file_is_read_to_its_end_in_whole_documents(tmp_path, monkeypatch):
    monkeypatch.setattr(held_out, "BLOCK_TOKENS", 16)
    tokenizer = saved().tokenizer
    documents = [[50 + number] * (1 + number % 11) for number in range(40)]
    tokens = [token for document in documents for token in (*document, tokenizer.end_of_text)]
    np.array(tokens, dtype=tokenizer.dtype).tofile(tmp_path / "val.bin")
    found = held_out.HeldOut(tokens=tmp_path / "val.bin").encoded(tokenizer, None)
    assert [ids.tolist() for ids, _ in found] == documents


@pytest.mark.slow
def test_a_named_set_is_answered_whole_and_each_place_shows_the_count_and_error(finished, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(evaluator, "SPLIT_OFF_SAMPLE", 2)
    split_off = finished.configure(eval={"max_chats": None}).build("eval").json("eval/metrics.json")["sft"]
    assert split_off["chats_answered"] == 2 < split_off["chats_answered_out_of"] == split_off["chats"]

    write_jsonl(finished.folder / "held.jsonl", [{"prompt": f"Who is {n}?", "answer": f"a fox {n}"} for n in range(12)])
    scores = finished.configure(data={"chat_validation": "held.jsonl"}).build().json("eval/metrics.json")["sft"]
    assert (scores["chats"], scores["chats_answered"]) == (12, 12)
    loss = f"{scores['chat_loss']:.3f} ± {scores['chat_loss_standard_error']:.3f}"
    assert f"chat loss {loss} on 12 chats" in caplog.text
    summary = Evaluation(finished.entry("evaluate")).scores_against(None, "sft")
    assert f"chat loss {loss} on 12 chats" in summary
    assert all("±" in line for line in summary)
    assert f"{loss}<small>n = 12</small>" in (finished.results / "report.html").read_text()
    for name in ("scores", "runs"):
        *_, row = rows(finished, name)
        assert row["Exact match (count)"] == row["Chat loss (count)"] == "12"
        assert float(row["Chat loss (standard error)"]) == scores["chat_loss_standard_error"]
