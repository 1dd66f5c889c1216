"""Device placement without a GPU: any tensor that is left on the host fails an operation on the meta device."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pipeline.config.loading import read_config
from pipeline.data.batch import Batch
from pipeline.devices.runtime import Runtime
from pipeline.models.base import build_model
from pipeline.training.objectives import CROSS_ENTROPY, preference
from tests.models.families import backend_for, tiny, tokenizer_for, tokens
from tests.projects import ROOT

aten = torch.ops.aten


class MetaRuntime(Runtime):
    def autocast(self):
        return torch.autocast("cpu", enabled=False)


class OneDevice(TorchDispatchMode):
    """Refuses what CUDA would: operands on two devices, but for scalars, copies and indices."""

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        devices = {
            leaf.device.type for leaf in tree_leaves((arguments, options)) if torch.is_tensor(leaf) and leaf.ndim
        }
        assert len(devices) < 2 or operation in (aten.copy_.default, aten.index.Tensor), operation
        return None if operation is aten._fused_adamw_.default else operation(*arguments, **options or {})


def step(model, row, optimizer, objective=CROSS_ENTROPY, reference=None):
    targets = row[:, 1:].copy()
    targets[:, :3] = -100
    batch = Batch(row[:, :-1], targets, np.ones(targets.shape[:2], dtype=np.int64))
    if reference is not None:
        batch = replace(batch, extras={"reference": reference}, rows_per_example=2)
    backend = backend_for(
        model, optimizer, runtime=MetaRuntime(torch.device("meta"), "bf16", 1), micro_tokens=2048, objective=objective
    )
    with OneDevice():
        figures = backend.update(0, batch, 1.0)
    assert {tensor.device.type for tensor in (*figures.values(), *backend._state().values())} == {"meta"}


@pytest.fixture(autouse=True)
def no_autocast_on_meta(monkeypatch):
    real = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda kind, *rest, **keys: real("cpu", *rest, **keys))


@pytest.mark.parametrize("arch", ["qwen3", "luna", "torchtitan"])
def test_a_step_stays_on_its_device_and_never_reads_a_value_back(arch):
    model, tokenizer = tiny(arch)
    row = tokens(tokenizer, 17).numpy().repeat(2, 0)
    step(model, row, "muon")
    step(tiny(arch)[0], row, "adamw", preference(0.1), np.float32([-1, -2]))


def test_the_gpu_recipes_have_103m_parameters_and_one_global_batch():
    one, eight = (read_config([ROOT / "config" / f"fineweb-103m{name}.yaml"]).validate() for name in ("", "-8gpu"))
    assert (one.pretrain.rows, one.sft.rows) == (8 * eight.pretrain.rows, 8 * eight.sft.rows)
    tokenizer = tokenizer_for("qwen3")
    tokenizer.vocab_size = one.tokenizer.vocab_size
    with torch.device("meta"):
        model = build_model(one.model, tokenizer)
    assert model.parameter_counts()["parameters"] == pytest.approx(103e6, rel=0.01)
    step(model, np.zeros((2, one.pretrain.seq_len + 1), dtype=np.int64), one.pretrain.optimizer)
