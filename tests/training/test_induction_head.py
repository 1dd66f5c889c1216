import numpy as np
import pytest
import torch

from pipeline.config.families import model_settings
from pipeline.errors import UserError
from pipeline.models.lfm2.network import Lfm2
from pipeline.training.counts import Counts, counted_weights
from pipeline.training.plan import shortcuts
from tests.projects import Project
from tests.training.interruptions import at_step, stop
from tests.training.test_continuing import id_of

SHAPE = {"arch": "lfm2", "layers": 2, "width": 96, "heads": 3, "intermediate_size": 32}
FEW_DOCUMENTS = {"text": {"path": "corpus/b.jsonl", "max_documents": 20}}


@pytest.mark.parametrize("keys", [{}, {"layers": 3, "width": 128, "heads": 2, "kv_heads": 1, "conv_size": 4}])
def test_untrained_weights_copy_what_followed_a_token_before(keys):
    ids = 3000
    rng = np.random.default_rng(0)
    text = torch.from_numpy(rng.integers(ids, size=20_000))
    counts = Counts(text[:-1], text[1:], torch.full((ids,), 1 / ids))
    model = Lfm2(model_settings(SHAPE | keys), ids)
    initial = {name: weight.clone() for name, weight in model.state_dict().items()}
    row = torch.from_numpy(rng.choice(ids, 100, replace=False)).repeat(2)[None]
    gains = []
    for induction_head in (False, True):
        model.load_state_dict(counted_weights(model, initial, counts, 0, induction_head=induction_head))
        losses = model(row[:, :-1], None, row[:, 1:]).nll_BT[0].detach()
        gains.append(float(losses[:99].mean() - losses[100:].mean()))
    assert gains[0] == pytest.approx(0, abs=0.01)
    assert gains[1] > 2


@pytest.mark.parametrize(
    ("model", "pretrain", "is_used"),
    [
        ({}, {"epochs": 1.5}, True),
        ({}, {"epochs": 1}, False),
        ({}, {"epochs": 1, "induction_head": True}, True),
        ({}, {"epochs": 1.5, "count_init": False}, False),
        ({"attention_layers": [0, 1]}, {"epochs": 1.5}, False),
    ],
)
def test_auto_needs_repeated_text_and_a_shape_that_suits(project, monkeypatch, model, pretrain, is_used):
    monkeypatch.setattr(shortcuts, "SHORTCUT_TOKENS", (0, 1))
    project.configure(data=FEW_DOCUMENTS, model=SHAPE | model, pretrain=pretrain).build("pretrain")
    resolved = project.json("pretrain/manifest.json")["resolved"]
    assert resolved["induction_head"] == resolved["count_init"] == is_used


def test_a_run_with_made_up_words_resumes_bit_identically_and_keeps_them_when_continued(tmp_path, monkeypatch):
    pretrain = {"steps": 12, "seq_len": 64, "induction_head": True, "mask_documents": True}
    straight, broken = (Project.create(tmp_path / name).configure(model=SHAPE, pretrain=pretrain) for name in "ab")
    straight.build("pretrain")
    at_step(monkeypatch, 5, stop)
    with pytest.raises(UserError, match="stopped"):
        broken.build("pretrain")
    assert broken.build("pretrain").weights("pretrain") == straight.weights("pretrain")
    straight.configure(pretrain={"steps": 14, "induction_head": "auto", "continue_from": id_of(straight)})
    assert straight.build("pretrain").json("pretrain/manifest.json")["resolved"]["induction_head"]
