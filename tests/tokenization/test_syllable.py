import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.syllables import agreement
from pipeline.config.syllables import SyllableSettings
from pipeline.tokenization.base import MARKERS, Corpus, build_tokenizer, load_tokenizer
from pipeline.tokenization.syllabification import syllabify


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("syllable")
    build_tokenizer(SyllableSettings(), Corpus(1, lambda _: iter([["A wonderful table, the table."]]))).save(folder)
    return load_tokenizer(folder)


CUTS = "won-der-ful ta-ble make litt-le mon-ster ad-mit hap-py be-yond queen strengths ex-tra hmm"
ENDINGS = "walked wan-ted makes hor-ses ta-bles go-ing"


@pytest.mark.parametrize("expected", CUTS.split() + ENDINGS.split())
def test_words_are_cut_by_their_spelling(expected):
    assert "-".join(syllabify(expected.replace("-", ""))) == expected


@given(st.text() | st.text(alphabet="abeiytAEQu '\n\t\x1c1é") | st.text(alphabet="aAbB", min_size=60))
def test_any_text_survives(tokenizer, text):
    rows = tokenizer.encode(text)
    assert tokenizer.decode(rows) == text
    assert rows.shape[1:] == (9,)
    assert tokenizer.check(rows) is None


def test_the_columns_are_those_worked_out_on_paper(tokenizer):
    rows = tokenizer.encode("The  WONDERFUL tat1,\n")
    pieces = [tokenizer.pieces[index] for index in rows[:, 0]]
    assert pieces == [b"the", b" ", b"won", b"der", b"ful", b"ta", b"t", b"1", b",", b"\n"]
    assert rows[:, 4:].T.tolist() == [
        [0, 0, 0, 1, 2, 0, 1, 0, 0, 0],  # position
        [1, 0, 2, 2, 2, 0, 0, 0, 0, 0],  # case
        [0, 3, 0, 0, 0, 0, 0, 1, 2, 3],  # kind
        [0, 0, 1, 0, 0, 1, 0, 0, 0, 0],  # space before
        [1, 1, 0, 0, 1, 0, 1, 1, 1, 1],  # word end
    ]
    assert rows[7, 1:4].tolist() == [0, 0, 0]
    assert (rows[0, 3], rows[0, 2] == rows[3, 2], rows[5, 1] == rows[6, 1]) == (1, True, True)


def test_ties_are_alphabetical_and_a_marker_stays_text(tokenizer):
    assert tokenizer.pieces[-6:] == [b"ble", b"ta", b"der", b"ful", b"the", b"won"]
    assert not np.isin(tokenizer.encode("".join(MARKERS))[:, 0], list(tokenizer.special_ids.values())).any()


def test_syllable_counts_agree_with_the_cmu_dictionary(real_data):
    assert agreement(real_data / "books" / "val.jsonl", real_data / "lexicon" / "cmudict.dict")[0] >= 0.95
