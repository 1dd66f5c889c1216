"""The data folder of the original Luna, which has no tokenizer."""

import json
import math
import shutil

import numpy as np
import pytest
import torch

import snakelm
from pipeline.config.syllables import FEATURES
from pipeline.errors import UserError

VOCABULARIES = {"syllables": 50, "onsets": 120, "nuclei": 7, "codas": 300}
SHUFFLED = ["kind", "syllable", "coda", "onset", "word_end", "position", "nucleus", "case", "space_before"]


def rows(count, sizes=(50, 120, 7, 300, 4, 2, 4, 2, 2)):
    """Each row follows from the one before it."""
    return (np.arange(count)[:, None] % 50 * np.array([1, 7, 3, 6, 1, 1, 3, 1, 1]) % sizes).astype("<i4")


def save(project, train, columns=FEATURES):
    order = [FEATURES.index(name) for name in columns]
    for name, content in (("train", train), ("val", train[:200])):
        content[:, order].tofile(project.folder / "data" / f"{name}_tokens.dat")


@pytest.fixture
def original(project):
    (project.folder / "data").mkdir()
    config = {"train_tokens": 2000, "val_tokens": 200, "vocab_sizes": VOCABULARIES}
    (project.folder / "data" / "config.json").write_text(json.dumps(config))
    save(project, rows(2000))
    data = {"text": None, "chats": None, "tokens": "data"}
    return project.configure(data=data, model={"arch": "luna", "size": "micro"}, tokenizer=None)


@pytest.mark.slow
def test_it_trains_and_is_validated_and_says_what_needs_the_tokenizer(original):
    records = original.build().metrics("pretrain")
    assert records[0]["val_loss"] == pytest.approx(math.log(50 * 12), abs=0.02)
    assert records[-1]["val_loss"] < math.log(50)  # Better than a guess among the 50 rows that occur.
    scores = original.json("eval/metrics.json")["pretrain"]
    assert (scores["loss"], scores["tokens"]) == (pytest.approx(records[-1]["val_loss"], rel=0.02), 199)
    assert "bits_per_byte" not in scores
    assert "Generation and bits per byte need it" in (original.results / "report.html").read_text()
    model = snakelm.load(original.results / "pretrain" / "model")
    for use in (model.generate, model.score, model.chat, lambda text: model.generate(text, chat=True)):
        with pytest.raises(UserError, match="came without their tokenizer"):
            use("Hello")


def test_the_config_gives_the_order_and_the_published_folder_remembers_it(original):
    weights = original.configure(pretrain={"steps": 3}).build("pretrain").weights("pretrain")
    save(original, rows(2000), SHUFFLED)
    with pytest.raises(UserError, match=r"token 2 has 12 in column 3 of 9, which is read as nucleus, .* from 0 to 6\."):
        original.build("tokens")
    assert original.configure(tokenizer={"columns": SHUFFLED}).build("pretrain").weights("pretrain") == weights
    shutil.copytree(original.results / "tokens", original.folder / "again")
    assert original.configure(data={"tokens": "again"}, tokenizer=None).build("pretrain").weights("pretrain") == weights


@torch.no_grad()
def test_the_config_gives_the_sizes_and_every_row_then_has_a_probability(original):
    save(original, rows(2000, (50, 120, 7, 300, 16, 4, 4, 3, 2)))
    with pytest.raises(UserError, match=r"read as space_before.*tokenizer\.sizes"):
        original.build("tokens")
    with torch.enable_grad():
        original.configure(tokenizer={"sizes": {"position": 16, "case": 4, "space_before": 3}}).build("pretrain")
    targets = torch.zeros(50 * 24, 1, 9, dtype=torch.long)
    targets[:, 0, [0, 5, 7, 8]] = torch.cartesian_prod(*map(torch.arange, (50, 4, 3, 2)))
    model = snakelm.load(original.results / "pretrain" / "model").saved.model
    assert float((-model(torch.zeros_like(targets), None, targets).nll_BT).exp().sum()) == pytest.approx(1, rel=1e-4)


def test_a_broken_config_is_named_with_its_line(original):
    (original.folder / "data" / "config.json").write_text('{"train_tokens": 2000,\n}')
    with pytest.raises(UserError, match=r"config\.json: is not a JSON object: .* line \d"):
        original.plan()


def test_the_counts_in_its_config_hold(original, caplog):
    save(original, rows(2010))
    assert original.build("tokens").json("tokens/manifest.json")["counts"]["tokens_left_out"] == 10
    assert "has 10 tokens beyond the 2,000" in caplog.text
    save(original, rows(1990))
    with pytest.raises(UserError, match=r"has 1,990 tokens, and the config\.json beside it says 2,000"):
        original.build("tokens")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"chats": "chats.jsonl"}}, "data.chats: needs the tokenizer"),
        ({"pretrain": {"mask_documents": True}}, "pretrain.mask_documents: needs the tokenizer"),
        ({"tokenizer": {"columns": SHUFFLED[1:]}}, "tokenizer.columns: must name each of these once"),
        ({"tokenizer": {"sizes": {"case": 5000}}}, "20,000 combinations"),
        ({"data": {"tokens": "corpus"}}, "needs a config.json whose vocab_sizes has syllables"),
    ],
)
def test_what_it_cannot_do_is_refused_before_any_job(original, changes, message):
    with pytest.raises(UserError, match=message):
        original.configure(**changes).plan()
