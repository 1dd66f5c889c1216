"""Running out of memory gives advice."""

import resource
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from pipeline import cli
from pipeline.errors import UserError
from pipeline.models import folders
from pipeline.training import checkpoints
from tests.projects import ROOT


def with_no_free_memory(function):
    """While `function` runs, the kernel refuses to map more than another 32 MB."""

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
    return with_no_free_memory(lambda _: load_file(tmp_path / "large.safetensors"))


def test_training_that_cannot_map_its_best_weights_gives_advice(project, monkeypatch, map_too_much):
    monkeypatch.setattr(checkpoints, "load_file", map_too_much)
    with pytest.raises(UserError, match="pretrain: out of memory"):
        project.build("pretrain")


def test_a_model_that_the_host_cannot_build_is_refused_before_it_is_built(project):
    project.configure(model={"size": None, "layers": 4096, "width": 8192, "heads": 64, "kv_heads": 8})
    with pytest.raises(UserError, match=r"pretrain: out of memory: the model's weights need at least .* smaller model"):
        project.build("pretrain")


def test_a_model_that_cannot_be_mapped_is_not_called_damaged(monkeypatch, map_too_much):
    monkeypatch.setattr(folders, "load_file", map_too_much)
    model = ROOT / "tests" / "formats" / "v1" / "sft" / "model"
    monkeypatch.setattr(sys, "argv", ["snakelm", "generate", str(model), "--prompt", "Hello"])
    with pytest.raises(SystemExit, match="snakelm: error: out of memory"):
        cli.main()
