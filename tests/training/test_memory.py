"""Running out of memory gives advice."""

import resource
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline import cli
from pipeline.config.loading import RawConfig
from pipeline.errors import UserError
from pipeline.models import folders
from pipeline.training import checkpoints
from pipeline.training.plan import memory
from tests.projects import ROOT


def within_present_memory(function):
    """The real refusal of the kernel: no further 32 MB can be mapped while `function` runs."""

    def limited(*arguments):
        before = resource.getrlimit(resource.RLIMIT_AS)
        resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**25, before[1]))
        try:
            return function(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_AS, before)

    return limited


@pytest.fixture
def map_too_much(tmp_path):
    save_file({"large": torch.zeros(2**25)}, tmp_path / "large.safetensors")
    return within_present_memory(lambda _: load_file(tmp_path / "large.safetensors"))


def test_training_that_cannot_map_its_best_weights_gives_advice(project, monkeypatch, map_too_much):
    monkeypatch.setattr(checkpoints, "load_file", map_too_much)
    with pytest.raises(UserError, match="pretrain: out of memory"):
        project.build("pretrain")


def test_moth_s_full_batch_is_refused_on_24_gb_and_the_batch_that_was_measured_is_not(monkeypatch):
    monkeypatch.setattr(memory, "_host_memory", lambda: 24 * 10**9)
    config = RawConfig({"data": {"text": "a"}, "model": {"arch": "moth", "size": "112m"}}, {}).validate()
    shape = (config.model, config.model.parameters(32_768), 2048)
    memory.check_host_memory("pretrain", config.pretrain.model_copy(update={"batch_size": 2}), *shape)
    with pytest.raises(UserError, match=r"pretrain\.batch_size: 1 and pretrain\.grad_accum: 16"):
        memory.check_host_memory("pretrain", config.pretrain, *shape)


def test_a_model_that_cannot_be_mapped_is_not_called_damaged(monkeypatch, map_too_much):
    monkeypatch.setattr(folders, "load_file", map_too_much)
    model = ROOT / "tests" / "formats" / "v1" / "sft" / "model"
    monkeypatch.setattr(sys, "argv", ["snakelm", "generate", str(model), "--prompt", "Hello"])
    with pytest.raises(SystemExit, match="snakelm: error: out of memory"):
        cli.main()
