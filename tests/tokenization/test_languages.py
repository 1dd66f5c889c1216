import json
import random

import pytest
from transformers import AutoTokenizer

from pipeline.config.tokenizers import BpeSettings
from pipeline.evaluation.answers import token_f1
from pipeline.tokenization.base import Corpus, build_tokenizer


def learnt(texts, limits=None, size=None):
    def sample(limit):
        if limits is not None:
            limits.append(limit)
        return iter([texts])

    return build_tokenizer(BpeSettings(), Corpus(size or len("".join(texts).encode()), sample))


@pytest.mark.parametrize("word", ["हिन्दी", "ที่นี่", "தமிழ்", "cafe\u0301s"])
def test_a_word_with_combining_marks_is_one_token_also_in_transformers(tmp_path, word):
    tokenizer = learnt([f"{word}, {word}."] * 5)
    tokenizer.save(tmp_path)
    assert len(tokenizer.encode(word)) == 1
    assert AutoTokenizer.from_pretrained(tmp_path).encode(f"{word}, 1") == tokenizer.encode(f"{word}, 1").tolist()


def test_the_default_vocabulary_covers_the_common_characters_of_real_chinese(real_data):
    texts = [json.loads(line)["text"] for line in (real_data / "languages" / "chinese.jsonl").read_text().splitlines()]
    tokenizer = learnt(texts)
    characters = [one for one in "".join(texts) if "\u4e00" <= one <= "\u9fff"]
    whole = {one for one in set(characters) if len(tokenizer.encode(one)) == 1}
    assert sum(one in whole for one in characters) > 0.95 * len(characters)


@pytest.mark.parametrize(("gap", "least", "most"), [("", 4e6, 6e6), (" ", 100e6, 100e6)])
def test_only_text_without_spaces_gets_a_smaller_sample(gap, least, most):
    stream = random.Random(0)
    words = [chr(0x4E00 + number) * 2 for number in range(30)]
    limits = []
    learnt([gap.join(stream.choices(words, k=20)) + "。" for _ in range(100)], limits, 10**9)
    assert least <= limits[-1] <= most


@pytest.mark.parametrize(
    ("given", "reference", "score"),
    [
        ("北京大学。", "北京", 2 / 3),
        ("हिन्दी भाषा", "हिन्दी", 2 / 3),
        ("कि", "का", 0),
        ("ที่นี่", "ที่", 2 / 3),
        ("GPT模型", "gpt", 0.5),
    ],
)
def test_token_f1_counts_words_or_else_characters_with_their_marks(given, reference, score):
    assert token_f1(given, reference) == pytest.approx(score)
