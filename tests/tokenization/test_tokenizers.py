import base64
import functools
import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from pipeline.config.tokenizers import BpeSettings, tokenizer_settings
from pipeline.data.documents import Document, write_documents
from pipeline.data.token_files import TokenStream, write_tokens
from pipeline.errors import UserError
from pipeline.tokenization.base import MARKERS, Corpus, build_tokenizer, load_tokenizer
from pipeline.tokenization.bpe import vocabulary_for
from pipeline.tokenization.ranks import RankTokenizer, token_to_bytes
from tests.projects import stories

WORDS = st.sampled_from([*stories(1)[0].split(), " ", "  ", "\n", "\r\n", "'s", "12", "é", "🙂", "<|", "|>"])
TEXT = st.text() | st.lists(WORDS).map("".join) | st.lists(WORDS).map(" ".join)


def build(**settings):
    return build_tokenizer(tokenizer_settings(settings), Corpus(0, lambda _: iter([])))


def ranks_file(path, tokens):
    path.write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens)))
    return str(path)


@pytest.fixture(scope="module", params=["bpe", "bytes", "tiktoken", "hub"])
def saved(request, tokenizer, tmp_path_factory):
    """Each kind, saved and loaded by us and by transformers."""
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "tiktoken":
        tokens = [tokenizer.decode_bytes([index]) for index in range(tokenizer.vocab_size - len(MARKERS))]
        tokenizer = build(kind="tiktoken", name=ranks_file(folder / "ranks", tokens))
    elif request.param == "hub":
        tokenizer.save(folder / "theirs")
        tokenizer = build(kind="hub", name=str(folder / "theirs"))
    elif request.param == "bytes":
        tokenizer = build(kind="bytes")
    tokenizer.save(folder)
    return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@given(TEXT)
def test_any_text_survives_and_transformers_gives_the_same_ids(saved, text):
    ours, theirs = saved
    assert ours.decode(ours.encode(text)) == text
    assert ours.encode(text).tolist() == theirs.encode(text, split_special_tokens=True)


def test_a_marker_in_text_stays_text(saved):
    ours, theirs = saved
    text = f"a{' '.join(MARKERS)}b"
    assert not set(ours.encode(text).tolist()) & set(ours.special_ids.values())
    assert ours.decode(ours.encode(text)) == text
    assert theirs.convert_tokens_to_ids(list(MARKERS)) == [ours.special_ids[marker] for marker in MARKERS]


def test_two_million_spaces_encode(tokenizer):
    text = "a" + " " * 2_000_000 + "b"
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_vocabulary_has_the_asked_size_or_follows_the_corpus(tokenizer):
    assert tokenizer.vocab_size == 500
    assert [vocabulary_for(size) for size in (10, 10**6, 2 * 10**7, 10**11)] == [512, 2048, 8192, 32_768]


@pytest.mark.parametrize(("size", "itemsize"), [(65_536, 2), (65_537, 4)])
def test_the_highest_id_survives_a_token_file(tmp_path, size, itemsize):
    pairs = (bytes(pair) for pair in itertools.product(range(256), repeat=2))
    tokens = [*(bytes([byte]) for byte in range(256)), *itertools.islice(pairs, size - 257 - len(MARKERS)), b"zzz"]
    ranks = {token: rank + len(MARKERS) for rank, token in enumerate(tokens)}
    tokenizer = RankTokenizer("tiktoken", ranks, r"\w+|\W", {marker: index for index, marker in enumerate(MARKERS)})
    write_documents(tmp_path / "documents", [Document("zzz", "", 3, True)])
    write_tokens(tmp_path / "documents", tokenizer, tmp_path / "tokens", 1)
    assert tokenizer.vocab_size == size
    assert np.fromfile(tmp_path / "tokens", dtype=f"<u{itemsize}").tolist() == [size - 1, 0]
    assert TokenStream([tmp_path / "tokens"], tokenizer).read(0, 9).tolist() == [size - 1, 0]


def test_a_bad_ranks_file_or_name_is_named(tmp_path):
    (tmp_path / "ranks").write_text("YQ== 0\nnot a rank\n")
    with pytest.raises(UserError, match="ranks:2: expected a token"):
        build(kind="tiktoken", name=str(tmp_path / "ranks"))
    with pytest.raises(UserError, match="Did you mean 'o200k_base'"):
        build(kind="tiktoken", name="o200k")


@functools.cache
def hub_reference(name):
    try:
        return PreTrainedTokenizerFast.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded here")


PROSE = "Hello  world, it's 2024!\n\n  naïve 数据 🙂  \n1234567 end  "


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M", "google-t5/t5-small"])
def test_a_hub_tokenizer_keeps_its_ids(name):
    assert build(kind="hub", name=name).encode(PROSE).tolist() == hub_reference(name).encode(
        PROSE, add_special_tokens=False
    )


@pytest.mark.slow
@pytest.mark.parametrize(("name", "size"), [("r50k_base", 50_256), ("cl100k_base", 2000), ("o200k_base", 2000)])
def test_a_named_encoding_keeps_its_pattern_and_its_special_ids(name, size, tmp_path, monkeypatch):
    """tiktoken's own definitions run. Only their download is replaced, by GPT-2's first ranks."""
    import tiktoken
    from tiktoken_ext import openai_public

    gpt2 = hub_reference("openai-community/gpt2")
    ranks = {token_to_bytes(token): rank for token, rank in gpt2.get_vocab().items() if rank < size}
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda *_, **__: ranks)
    monkeypatch.setattr(tiktoken.registry, "ENCODINGS", {})
    build(kind="tiktoken", name=name).save(tmp_path)
    ours, theirs, reference = (
        load_tokenizer(tmp_path),
        AutoTokenizer.from_pretrained(tmp_path),
        tiktoken.get_encoding(name),
    )
    assert ours.encode(PROSE).tolist() == reference.encode(PROSE) == theirs.encode(PROSE)
    assert ours.end_of_text == reference.eot_token == theirs.eos_token_id
    assert name != "r50k_base" or ours.encode(PROSE).tolist() == gpt2.encode(PROSE)


def test_a_filled_vocabulary_has_its_size_and_gives_the_same_text_ids_in_other_tools(tmp_path):
    corpus = Corpus(1, lambda _: iter([["a little fox"] * 3]))
    plain, filled = (build_tokenizer(BpeSettings(vocab_size=2048, fill=fill), corpus) for fill in (False, True))
    filled.save(tmp_path)
    text = "a little ÿ300 fox"
    assert plain.vocab_size < load_tokenizer(tmp_path).vocab_size == 2048
    assert (
        plain.encode(text).tolist()
        == filled.encode(text).tolist()
        == AutoTokenizer.from_pretrained(tmp_path).encode(text)
    )
