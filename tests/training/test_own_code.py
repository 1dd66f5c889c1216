"""A family and a loss from the user's own modules."""

import shutil

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import snakelm
from pipeline.errors import UserError
from pipeline.models.folders import load_model
from tests.projects import ROOT, forget_own_modules, pairs, write_jsonl
from tests.training.interruptions import at_step, crash, resumable

ARCH = "gated_conv:GatedConvSettings"
pytestmark = pytest.mark.usefixtures("own_modules")


def with_own_code(project):
    for path in ROOT.glob("examples/own-*/[gl]*.py"):
        shutil.copy(path, project.folder)
    return project.configure(
        model={"arch": ARCH, "layers": 2, "width": 32}, pretrain={"objective": "losses:with_z_loss"}
    )


def test_a_family_s_flops_leave_out_its_embedding_as_pytorch_s_count_does(project):
    saved = load_model(with_own_code(project).build("pretrain").results / "pretrain" / "model")
    row = torch.zeros(1, 16, dtype=torch.long)
    with FlopCounterMode(display=False) as counter:
        saved.model.logits(row).sum().backward()
    stated = saved.model.settings.flops_per_token(saved.tokenizer.vocab_size, 16)
    assert stated == pytest.approx(counter.get_total_flops() / 16, rel=0.01)


def test_a_run_with_an_own_family_and_an_own_loss_resumes_exactly(tmp_path, monkeypatch, precision):
    straight, broken = (with_own_code(resumable(tmp_path / name)) for name in "ab")
    at_step(monkeypatch, 4, crash)
    with pytest.raises(RuntimeError, match="power cut"):
        broken.build("pretrain")
    assert broken.entry("pretrain").checkpoints
    assert broken.build("sft").weights("sft", "ckpt_100") == straight.build("sft").weights("sft", "ckpt_100")


def test_a_folder_runs_its_code_only_if_that_is_trusted_or_the_config_names_it(project, tmp_path):
    start = shutil.copytree(with_own_code(project).build("pretrain").results / "pretrain" / "model", tmp_path / "start")
    proof = tmp_path / "ran"
    with (start / "code" / "gated_conv.py").open("a") as file:
        file.write(f"open({str(proof)!r}, 'w').close()\n")
    project.configure(sft={"init": str(start)}).build("sft")
    forget_own_modules(tmp_path)
    with pytest.raises(UserError, match="needs code of its own"):
        snakelm.load(start)
    with pytest.raises(UserError, match="needs code of its own"):
        project.configure(model=None).plan()
    assert not proof.exists()
    assert snakelm.load(start, trust_remote_code=True).score("Hello")["bytes"] == 5
    assert proof.exists()


@pytest.mark.slow
def test_an_own_loss_for_dpo_is_given_the_reference(project):
    (project.folder / "mine.py").write_text(
        "def drift(model, inputs):\n    return (inputs.run(model).nll_BT.sum(1) + inputs.reference).square().sum()\n"
    )
    write_jsonl(project.folder / "pairs.jsonl", pairs(8))
    project.configure(data={"preferences": "pairs.jsonl"}, dpo={"objective": "mine:drift", "steps": 1}).build("dpo")
    torch.testing.assert_close(project.metrics("dpo")[0]["val_loss"], 0.0, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("", {"model": {"arch": "absent:Settings"}}, r"model.arch: there is no module 'absent'"),
        (
            "class Plain: pass",
            {"model": {"arch": "mine:Plain"}},
            "must be a subclass of snakelm.settings.ModelSettings",
        ),
        ("def loss(): pass", {"pretrain": {"objective": "mine:other"}}, r"pretrain.objective: .*has no 'other'"),
        ("def loss(:", {"pretrain": {"objective": "mine:loss"}}, r"mine.py:1: "),
        ("def loss(m, i): return i.run(m).nll_BT", {"pretrain": {"objective": "mine:loss"}}, "must return a sum"),
    ],
)
def test_a_mistake_in_own_code_is_named(project, source, changes, message):
    (project.folder / "mine.py").write_text(source)
    with pytest.raises(UserError, match=message):
        project.configure(**changes).build("pretrain")
