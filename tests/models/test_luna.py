import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from pipeline.errors import UserError
from pipeline.generation.decoding import generate
from pipeline.generation.sampling import Sampling
from tests.models.families import tiny, tokens


def test_the_likelihood_is_the_syllable_and_its_flags_and_the_parts_add_a_tenth():
    model, tokenizer = tiny("luna")
    row = tokens(tokenizer, 21)
    losses = model(row[:, :-1], None, row[:, 1:])
    targets = row[0, 1:]
    terms = {name.removeprefix("loss_"): value for name, value in losses.extras.items()}
    assert set(terms) == {"syllable", "onset", "nucleus", "coda", "kind", "flags"}
    assert_close(terms["syllable"], F.cross_entropy(model.logits(row[:, :-1])[0], targets[:, 0], reduction="sum"))
    assert_close(losses.nll_BT.sum(), terms["syllable"] + terms["flags"])
    helpers = sum(terms[name] for name in ("onset", "nucleus", "coda", "kind")) / 4
    assert_close(losses.total, losses.nll_BT.sum() + 0.1 * helpers)


@torch.no_grad()
def test_the_probabilities_of_all_next_rows_sum_to_one():
    model, tokenizer = tiny("luna")
    rows = torch.from_numpy(tokenizer.table).long().repeat_interleave(12, 0)
    flags = torch.arange(12).repeat(tokenizer.vocab_size)
    rows[:, 5] = flags // 4
    rows[:, 7] = flags // 2 % 2
    rows[:, 8] = flags % 2
    nll = model(tokens(tokenizer, 1).expand(len(rows), 1, 9), None, rows[:, None]).nll_BT
    assert float((-nll).exp().sum()) == pytest.approx(1, rel=1e-4)


def test_fused_and_separate_heads_give_the_same_loss_and_column_0_decides_what_is_ignored():
    fused, tokenizer = tiny("luna")
    separate, _ = tiny("luna", fuse_output_heads=False)
    state = fused.state_dict()
    heads = state.pop("heads.0.weight").split(fused.head_sizes)
    separate.load_state_dict(state | {f"heads.{index}.weight": head for index, head in enumerate(heads)})
    row = tokens(tokenizer, 21)
    targets = row[:, 1:].clone()
    targets[:, 10:, 0] = -100
    assert_close(separate(row[:, :-1], None, targets).extras, fused(row[:, :10], None, row[:, 1:11]).extras)


def test_init_std_gives_the_gpt_2_start():
    model, _ = tiny("luna", randomised=False, init_std=0.02)
    sizes = [float(weight.detach().std()) for weight in (model.syllable.weight, model.blocks[0].mlp.down_proj.weight)]
    assert sizes == pytest.approx([0.02, 0.01], rel=0.05)


def test_generated_rows_are_all_possible():
    model, tokenizer = tiny("luna")
    rows = np.concatenate(list(generate(model, tokens(tokenizer, 3)[0].numpy(), (), Sampling(300, 2.0))))
    assert np.array_equal(rows[:, [1, 2, 3, 6]], tokenizer.table[rows[:, 0]][:, [1, 2, 3, 6]])
    assert np.array_equal(rows[1:, 4], np.where(rows[:-1, 8] == 1, 0, np.minimum(rows[:-1, 4] + 1, 7)))
    others = rows[rows[:, 6] != 0]
    assert (set(others[:, 5]), set(others[:, 8]), set(rows[:, 5])) == ({0}, {1}, {0, 1, 2})
    assert not rows[np.isin(rows[:, 6], (3, 5)), 7].any()


@pytest.mark.slow
def test_its_token_folder_has_the_inherited_format_and_serves_as_data_tokens(project):
    project.configure(model={"arch": "luna", "size": "micro"}, pretrain={"steps": 3}).build("pretrain")
    config = project.json("tokens/config.json")
    weights = project.weights("pretrain")
    assert (project.results / "tokens" / "train_tokens.dat").stat().st_size == 36 * config["train_tokens"]
    assert config["val_bytes"] == project.json("data/manifest.json")["counts"]["validation_bytes"]
    assert (list(config["vocab_sizes"]), config["n_features"]) == (["syllables", "onsets", "nuclei", "codas"], 9)
    assert {"loss_onset", "loss_flags"} <= set(project.metrics("pretrain")[-1])

    folder = shutil.copytree(project.results / "tokens", project.folder / "ready")
    assert project.configure(data={"text": None, "tokens": "ready"}).build("eval").weights("pretrain") == weights
    (folder / "val_tokens.dat").write_bytes(bytes(36 * 3 + 4))
    with pytest.raises(UserError, match="tokens of 36 bytes each"):
        project.build("tokens")


@pytest.mark.parametrize(("arch", "kind"), [("luna", "bpe"), ("qwen3", "syllable")])
def test_a_tokenizer_that_does_not_fit_is_refused_before_any_job(project, arch, kind):
    with pytest.raises(UserError, match=f"tokenizer.kind: '{kind}' doesn't fit {arch}"):
        project.configure(model={"arch": arch}, tokenizer={"kind": kind}).plan()
