"""A tiny model of every registered family."""

import importlib.util
import os
from functools import cache

import numpy as np
import torch

from pipeline.config.families import FAMILIES
from pipeline.config.training import PretrainSettings
from pipeline.data.batch import Batch
from pipeline.devices.runtime import Runtime
from pipeline.doctor import checks
from pipeline.doctor.tiny_models import sample_tokens, tiny_hub_model, tiny_model
from pipeline.training.backends.torch_backend import TorchBackend
from pipeline.training.optim.param_groups import param_group_configs

# `make test-oldest` has no TorchTitan, which needs a newer torch. In CI its absence fails the tests instead.
HAS_TITAN = bool(importlib.util.find_spec("torchtitan") or os.environ.get("SNAKELM_TEST_REQUIRE_PROGRAMS"))
ARCHS = [arch for arch in FAMILIES if arch != "torchtitan" or HAS_TITAN]
CPU = Runtime(torch.device("cpu"), "fp32", 1)


# Chimera's `micro` has eight layers. These four still have every mixer, both kinds of FFN and a loop.
SMALLEST = {"chimera": {"layers": 4, "layer_pattern": "GD XM TM SK"}}


def tiny(arch, *, randomised=True, **keys):
    return tiny_model({"arch": arch, "size": "micro", **keys}, randomised=randomised)


def smallest(arch, **keys):
    """As `tiny`, with as few layers as have every part of the family. `hub` gives a model of `transformers`."""
    return tiny_hub_model() if arch == "hub" else tiny(arch, **SMALLEST.get(arch, {}) | keys)


def shrink_the_doctor_s_models(monkeypatch):
    def tiny_and_shallow(keys, **options):
        return tiny_model(keys | SMALLEST.get(keys.get("arch"), {}), **options)

    monkeypatch.setattr(checks, "tiny_model", tiny_and_shallow)
    monkeypatch.setattr(checks, "TRAINING_STEPS", 2)
    monkeypatch.setattr(checks, "TIMED_ON_CPUS", ({"layers": 1, "width": 64}, 2, 32))


@cache
def tokenizer_for(arch):
    return tiny(arch)[1]


tokens = sample_tokens


def backend_for(model, optimizer="sgd", *, kind=TorchBackend, runtime=CPU, keys=None, lr="auto", **options):
    groups = param_group_configs(PretrainSettings(optimizer=optimizer, lr=lr, **keys or {}), 64, 2048, 10, "random")
    return kind(model, groups, runtime, **{"micro_tokens": 64, "grad_clip": 0.0, "seed": 0} | options)


def uneven_batch(seed=0):
    rows = np.random.default_rng(seed).integers(300, size=(4, 17))
    targets = rows[:, 1:].copy()
    targets[0] = -100
    targets[1, 2:] = -100
    targets[2, :5] = -100
    return Batch(rows[:, :-1].copy(), targets)
