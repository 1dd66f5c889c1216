"""A tiny model of every registered family."""

import importlib.util
import os

import numpy as np
import torch

from pipeline.config.families import FAMILIES
from pipeline.config.training import PretrainSettings
from pipeline.data.batch import Batch
from pipeline.devices.runtime import Runtime
from pipeline.training.backends.torch_backend import TorchBackend
from pipeline.training.optim.param_groups import param_group_configs
from snakelm.testing import sample_tokens, tiny_model

# `make test-oldest` has no TorchTitan, which needs a newer torch. In CI its absence fails the tests instead.
HAS_TITAN = bool(importlib.util.find_spec("torchtitan") or os.environ.get("SNAKELM_TEST_REQUIRE_PROGRAMS"))
ARCHS = [arch for arch in FAMILIES if arch != "torchtitan" or HAS_TITAN]
CPU = Runtime(torch.device("cpu"), "fp32", 1)


def tiny(arch, *, randomised=True, **keys):
    return tiny_model({"arch": arch, "size": "micro", **keys}, randomised=randomised)


def tokenizer_for(arch):
    return tiny(arch)[1]


tokens = sample_tokens


def backend_for(model, optimizer="sgd", *, kind=TorchBackend, runtime=CPU, keys=None, lr="auto", **options):
    rules = param_group_configs(PretrainSettings(optimizer=optimizer, lr=lr, **keys or {}), 64, 2048, 10, "random")
    return kind(model, rules, runtime, **{"micro_tokens": 64, "grad_clip": 0.0, "seed": 0} | options)


def uneven_batch(seed=0):
    rows = np.random.default_rng(seed).integers(300, size=(4, 17))
    targets = rows[:, 1:].copy()
    targets[0], targets[1, 2:], targets[2, :5] = -100, -100, -100
    return Batch(rows[:, :-1].copy(), targets)
