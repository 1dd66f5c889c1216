"""A process whose address space is too small for a model gives advice."""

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


def test_a_model_that_cannot_be_mapped_is_not_called_damaged(monkeypatch, map_too_much):
    monkeypatch.setattr(folders, "load_file", map_too_much)
    model = ROOT / "tests" / "formats" / "v1" / "sft" / "model"
    monkeypatch.setattr(sys, "argv", ["snakelm", "generate", str(model), "--prompt", "Hello"])
    with pytest.raises(SystemExit, match="snakelm: error: out of memory"):
        cli.main()
