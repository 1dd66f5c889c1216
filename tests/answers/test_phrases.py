"""Labels and JSON keys as single tokens, which other tools must read and write as we do."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from pipeline.config.answers import AnswerFormat
from pipeline.config.tokenizers import BpeSettings
from pipeline.data.answers.json_values import key_phrases
from pipeline.data.sampling import corpus_of_chats
from pipeline.tokenization.base import build_tokenizer, load_tokenizer

SINGLE = ["lost_card", "lost_card_abroad", "top up", "配送 délai", "1.5"]
OTHERS = ["délai_long", "<|im_end|> x", "card"]


def tokenizer_for(answers, texts, **settings):
    def chats():
        for text in texts * 5:
            yield {"messages": [{"role": "user", "content": "my cards"}, {"role": "assistant", "content": text}]}

    return build_tokenizer(BpeSettings(**settings), corpus_of_chats(chats, answers, 0, 1))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    tokenizer_for(AnswerFormat("label", SINGLE + OTHERS), SINGLE + OTHERS).save(folder)
    return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


def test_a_label_is_one_token_that_is_not_special(saved):
    ours, theirs = saved
    assert [len(ours.encode(label)) for label in SINGLE] == [1] * len(SINGLE)
    assert len(ours.encode(" cards")) == 1
    for label in SINGLE + OTHERS:
        assert theirs.decode(ours.encode(label), skip_special_tokens=True) == label


@given(st.lists(st.sampled_from([*SINGLE, "délai_long", " ", "\n", "_abroad", "1"]) | st.text("acé 配5.", max_size=4)))
def test_transformers_gives_the_same_ids(saved, parts):
    ours, theirs = saved
    text = "".join(parts)
    assert ours.encode(text).tolist() == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text


def test_many_labels_stay_within_the_size_of_the_vocabulary():
    labels = [f"label_{number}" for number in range(200)]
    tokenizer = tokenizer_for(AnswerFormat("label", labels), labels, vocab_size=300)
    assert tokenizer.vocab_size <= 300
    assert len(tokenizer.encode(labels[0])) == 1 < len(tokenizer.encode(labels[-1]))


def test_a_key_is_one_token_with_the_punctuation_around_it():
    text = json.dumps({"name": 'A "b": c', "n": -1.5, "tags": ["x", "y"], "at": {"ok": True}})
    assert key_phrases(text) == ['{"name": "', '", "n": ', ', "tags": ["', '"], "at": {"ok": ']
    tokenizer = tokenizer_for(AnswerFormat("json", schema={"type": "object"}), [text])
    assert set(key_phrases(text)) <= {tokenizer.decode([token]) for token in tokenizer.encode(text)}
