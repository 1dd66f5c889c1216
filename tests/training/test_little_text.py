"""The defaults of a run that sees its text many times."""

import pytest
import torch

from pipeline.config.families import model_settings
from pipeline.errors import UserError
from pipeline.models.dense.network import Dense
from pipeline.tokenization.bpe import vocabulary_for


def resolved(project, **pretrain):
    text = {"path": "corpus", "max_documents": 12}
    project.configure(data={"text": text}, pretrain={"steps": None, "batch_size": 8} | pretrain)
    return project.build("pretrain").json("pretrain/manifest.json")["resolved"]


def decays(run):
    return {role: rule["lr"] * rule["weight_decay"] for role, rule in run["optimizer"].items() if rule["weight_decay"]}


def test_weight_decay_and_dropout_grow_with_the_epochs_unless_the_config_sets_them(project):
    once = resolved(project, epochs=2)
    assert (once["dropout"], decays(once)) == (None, {})
    some, many = resolved(project, epochs=4), resolved(project, epochs=16)
    assert many["dropout"] > some["dropout"] > 0
    assert decays(many) == pytest.approx({"hidden": 0.7 / 40, "embedding": 1 / 40, "head": 1 / 40})
    assert project.json("pretrain/model/config.json")["snakelm"]["model"]["dropout"] == 0
    own = resolved(project, epochs=16, dropout=0, weight_decay=0)
    assert (own["dropout"], decays(own)) == (0, {})


@pytest.mark.slow
def test_the_default_dropout_and_weight_decay_lower_the_validation_loss_on_real_text(project, real_data):
    text = (real_data / "as-saved" / "tinyshakespeare.txt").read_text()
    (project.folder / "train.txt").write_text(text[:20_000])
    (project.folder / "val.txt").write_text(text[20_000:30_000])
    project.configure(data={"text": "train.txt", "validation": "val.txt"}, pretrain={"steps": None, "epochs": 16})
    project.configure(pretrain={"batch_size": 16, "log_every": 1000})
    guarded = project.build("pretrain").metrics("pretrain")[-1]["val_loss"]
    project.configure(pretrain={"dropout": 0, "weight_decay": 0}).build("pretrain")
    assert guarded < project.json("pretrain/manifest.json")["best_val_loss"] - 0.05


def test_dropout_reaches_the_embeddings_in_pytorch_and_only_in_training():
    model = Dense(model_settings({"size": "micro"}), 50)  # Its blocks start as the identity.
    tokens = torch.arange(20)[None]
    plain = model(tokens, None, tokens).nll_BT
    model.set_dropout(0.5)
    assert not torch.equal(model(tokens, None, tokens).nll_BT, plain)
    assert torch.equal(model.eval()(tokens, None, tokens).nll_BT, plain)


def test_a_family_without_dropout_refuses_the_key(project):
    with pytest.raises(UserError, match=r"pretrain\.dropout.*moth"):
        project.configure(model={"arch": "moth"}, pretrain={"dropout": 0.1}).plan()


@pytest.mark.parametrize(
    ("size", "usual", "timed"), [(10**6, 2048, 1024), (2 * 10**7, 8192, 8192), (10**9, 32_768, 8192)]
)
def test_a_time_budget_takes_a_smaller_vocabulary_for_little_text_and_for_little_time(size, usual, timed):
    assert (vocabulary_for(size), vocabulary_for(size, most_ids=8192)) == (usual, timed)


@pytest.mark.slow
def test_without_a_shape_the_size_follows_the_text(project):
    def shape(**changes):
        project.configure(pretrain={"steps": 1}, **changes).build("pretrain")
        config = project.json("pretrain/model/config.json")
        return config["num_hidden_layers"], config["hidden_size"], config["model_type"]

    assert shape(model=None) == (2, 64, "qwen3")
    more = {"synthetic": "stories", "max_documents": 2000}
    _, width, arch = shape(data={"text": more}, model={"arch": "llama"})
    assert 64 < width < 256 and arch == "llama"
    assert shape(model={"layers": 1}) == (1, 256, "llama")
