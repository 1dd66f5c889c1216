import random
import re

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.data.cleaning import verdicts
from pipeline.data.cleaning.ngrams import Words
from pipeline.errors import UserError
from tests.projects import Project, write_jsonl


def prose(seed, words=200):
    stream = random.Random(seed)
    return " ".join("".join(stream.choices("abcdefgh", k=stream.randint(3, 8))) for _ in range(words))


def edited(text, every):
    return " ".join("changed" if index % every == every - 1 else word for index, word in enumerate(text.split()))


def clean(project, sources, validation=None, **data):
    for name, documents in {**sources, **({"val": validation} if validation else {})}.items():
        write_jsonl(project.folder / f"{name}.jsonl", [{"text": text} for text in documents])
    data |= {"text": [f"{name}.jsonl" for name in sources], "validation": "val.jsonl" if validation else None}
    project.configure(data=data | {"chats": None}, sft=None).build("data")

    def read(pattern):
        return [
            text for path in sorted(project.results.glob(pattern)) for text in pq.read_table(path)["text"].to_pylist()
        ]

    counts = project.json("data/manifest.json")["counts"]
    assert counts["read"] == counts["kept"] + sum(counts["dropped"].values())
    assert counts["kept"] == len(read("data/*.parquet"))
    return read("data/train*.parquet"), read("data/val.parquet"), counts["dropped"]


@given(st.lists(st.text(alphabet="abC .,\n’", max_size=40), min_size=1, max_size=5), st.integers(1, 4))
def test_ngram_hashes_are_equal_exactly_where_the_words_are(texts, n):
    words = [re.findall("[a-c]+", text.lower()) for text in texts]
    expected = [(index, "".join(own[at : at + n])) for index, own in enumerate(words) for at in range(len(own) - n + 1)]
    hashes, owners = Words(texts).ngrams(n)
    assert owners.tolist() == [index for index, _ in expected]
    grams = [gram for _, gram in expected]
    assert len(set(zip(hashes.tolist(), grams, strict=True))) == len(set(grams)) == len(set(hashes.tolist()))


@pytest.mark.parametrize("bucket_rows", [2_000_000, 2])
def test_duplicates_go_across_sources_and_the_named_validation_set_stays(project, monkeypatch, bucket_rows):
    monkeypatch.setattr(verdicts, "BUCKET_ROWS", bucket_rows)
    a, b, c, held = map(prose, range(4))
    sources = {
        "first": [a, b, a, "tiny", held],
        "second": [edited(b, 100).upper(), edited(a, 4), c, edited(held, 100), c * 3],
    }
    train, validation, dropped = clean(project, sources, [held, held, "x"], clean={"min_chars": 5, "max_chars": 2000})
    assert train == [a, b, edited(a, 4), c]
    assert validation == [held, held, "x"]
    assert dropped == {"exact duplicate": 2, "near duplicate": 2, "too short": 1, "too long": 1}
    assert project.json("data/manifest.json")["sources"]["text: second.jsonl"]["dropped"] == {
        "near duplicate": 2,
        "too long": 1,
    }


def test_minhash_agrees_with_the_true_jaccard_similarity(project):
    originals = [prose(seed, 300) for seed in range(60)]
    # One changed word in k spoils 5/k of the 5-grams: similarities of about 0.92 and 0.6.
    close, far = [edited(text, 120) for text in originals[:30]], [edited(text, 20) for text in originals[30:]]
    assert clean(project, {"all": originals + close + far}, ["other"])[0] == originals + far


def test_cleaning_can_be_turned_off(project):
    texts, off = [prose(0)] * 3, {"exact_duplicates": False, "near_duplicates": False, "decontaminate": False}
    assert clean(project, {"all": texts}, [prose(0)], clean=off)[0] == texts


def test_texts_without_words_are_no_near_duplicates(project):
    assert clean(project, {"all": ["!!!", "???", "a", "…"]}, ["*"])[0] == ["!!!", "???", "a", "…"]


def test_text_that_overlaps_the_validation_set_or_a_benchmark_is_dropped(project):
    held, long_held, question, short = prose("held", 60), prose("long", 2000), prose("question", 30), prose("short", 9)
    write_jsonl(project.folder / "bench.jsonl", [{"q": question, "choices": [short, "yes"], "gold": 1}])
    innocent = [prose(1) + " yes", f"{prose(2)} {' '.join(long_held.split()[:20])}"]
    leaks = [f"{prose(3)} {held} {prose(4)}", " ".join(long_held.split()[500:600])]
    cheats = [f"{prose(5)}\n{', '.join(question.split()[5:20]).title()}", f"{short}? {prose(6)}"]
    train, _, dropped = clean(
        project, {"all": leaks + innocent + cheats}, [held, long_held], clean={"benchmarks": "bench.jsonl"}
    )
    assert train == innocent
    assert dropped == {"overlaps validation": 2, "overlaps benchmark": 2}


def test_the_split_is_by_document_seeded_capped_and_free_of_duplicates(project):
    texts = [prose(seed, 50) for seed in range(400)]
    train, validation, _ = clean(project, {"all": texts + texts[:200]}, validation_fraction=0.1)
    assert sorted(train + validation) == sorted(texts)
    assert 36 <= len(validation) <= 44
    assert clean(project, {"all": texts[::-1]})[1] == validation[::-1]
    assert set(clean(project, {"all": texts}, seed=1)[1]) != set(validation)
    assert 0 < sum(map(len, clean(project, {"all": texts}, max_validation_mb=0.001)[1])) <= 1000


def test_one_short_document_still_gives_a_split(project):
    text = "\n\n".join(prose(seed, 30) for seed in range(30))
    train, validation, _ = clean(project, {"all": [text]})
    assert validation
    assert sum(map(len, train + validation)) == len(text)


def test_nothing_left_on_one_side_is_an_error(project):
    with pytest.raises(UserError, match="no validation data is left"):
        clean(project, {"all": ["same", "same"]})
    with pytest.raises(UserError, match=r"cleaning leaves no document \(2 exact duplicate\)"):
        clean(project, {"all": ["a", "b"]}, ["a", "b"])


@pytest.mark.slow
def test_the_tokens_are_the_same_for_any_sharding(tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.data.documents.GROUP_BYTES", 2**20 // 20)
    outputs = []
    for shard_mb in (256, 0.045):
        project = Project.create(tmp_path / str(shard_mb))
        for part in range(2):
            write_jsonl(project.folder / "big" / f"{part}.jsonl", [{"text": prose(part * 45 + i)} for i in range(50)])
        project.configure(data={"text": "big", "shard_mb": shard_mb}, tokenizer={"sample_mb": 0.02}).build("tokens")
        shards = sorted(project.results.glob("tokens/train*.bin"))
        outputs.append(
            (len(shards), b"".join(path.read_bytes() for path in shards), project.json("tokenizer/tokenizer.json"))
        )
    assert [count for count, _, _ in outputs] == [1, 4]
    assert outputs[0][1:] == outputs[1][1:]
    assert len(np.frombuffer(outputs[0][1], "<u2")) > 25_000
