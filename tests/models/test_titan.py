import pytest
import torch
from torch.testing import assert_close
from torchtitan.models.qwen3 import qwen3_configs
from transformers import AutoModelForCausalLM

from pipeline.config.families import model_settings
from pipeline.config.loading import RawConfig
from pipeline.errors import UserError
from pipeline.models.dense.network import Dense
from pipeline.models.folders import TrainingInfo, load_model, save_model
from pipeline.models.titan.network import Titan
from pipeline.models.titan.settings import FLAVORS
from tests.models.families import tiny, tokens


@pytest.mark.parametrize("flavor", FLAVORS)
@pytest.mark.slow
def test_each_flavour_has_the_shapes_of_torchtitan_s_own_preset(flavor):
    """All layers are alike, so only the first is built."""
    config = qwen3_configs[flavor](attn_backend="flex")
    assert model_settings({"arch": "torchtitan", "flavor": flavor}).layers == len(config.layers)
    settings = model_settings({"arch": "torchtitan", "flavor": flavor, "layers": 1})
    config.layers = config.layers[:1]
    with torch.device("meta"):
        theirs = config.build()
        ours = Titan(settings, config.vocab_size)
        dense = Dense(settings.portable(), config.vocab_size)
    assert sum(weight.numel() for weight in theirs.parameters()) == settings.parameters(config.vocab_size)
    assert config.layers[0].attention.rope.theta == settings.portable().rope_base
    shapes = [
        {name: weight.shape for name, weight in model.export_weights(model.state_dict()).items()}
        for model in (ours, dense)
    ]
    assert shapes[0] == shapes[1]


def test_its_logits_equal_those_of_its_export_in_transformers_and_in_the_dense_decoder(tmp_path):
    model, tokenizer = tiny("torchtitan", layers=2)
    save_model(tmp_path / "model", model, model.state_dict(), tokenizer, TrainingInfo("pretrain", 1, 1, 1.0, 32, None))
    row = tokens(tokenizer, 50)
    theirs = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    ours = load_model(tmp_path / "model")
    assert (type(theirs).__name__, type(ours.model)) == ("Qwen3ForCausalLM", Dense)
    for logits in (theirs(row).logits, ours.model.logits(row)):
        assert_close(logits, model.logits(row), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("keys", "message"), [({"flavor": "30B-A3B"}, "no dense flavour"), ({"width": 128}, "has 256")]
)
def test_another_shape_is_refused(keys, message):
    with pytest.raises(UserError, match=message):
        RawConfig({"data": {"text": "x"}, "model": {"arch": "torchtitan", **keys}}, {}).validate()
