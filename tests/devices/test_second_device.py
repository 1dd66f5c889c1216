"""Nothing is left on the host: training, scoring and decoding on a simulated device give the CPU's results."""

import copy

import numpy as np
import pytest
import torch

from pipeline.config.rl import RlSettings
from pipeline.devices.runtime import Runtime
from pipeline.doctor.checks import DeviceChecks
from pipeline.evaluation.text import score_texts
from pipeline.generation.batching import continuations
from pipeline.generation.sampling import Sampling
from pipeline.models.folders import SavedModel, TrainingInfo
from pipeline.rl.rollouts import RolloutGenerator, TokenizedPrompt
from pipeline.training.backends.torch_backend import TorchBackend
from pipeline.training.grpo import GrpoSupervision, ProblemDataset, policy_gradient
from pipeline.training.spec import TrainingSpec
from tests.devices.second_device import DEVICE, second_device
from tests.models.families import ARCHS, CPU, backend_for, shrink_the_doctor_s_models, smallest, tokens
from tests.projects import stories

NETWORKS = [arch for arch in (*ARCHS, "hub") if arch != "llama"]  # Llama is Qwen3 without QK-norm.


@pytest.fixture(autouse=True)
def device(monkeypatch):
    real = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda kind, *rest, **keys: real("cpu", *rest, **keys))
    # A tensor subclass in Python cannot be sparse, or make views in inference mode.
    monkeypatch.setattr(
        torch.nn.Embedding, "forward", lambda self, ids: torch.nn.functional.embedding(ids, self.weight)
    )
    for name in ("__enter__", "__exit__"):
        monkeypatch.setattr(torch.inference_mode, name, getattr(torch.no_grad, name))
    with second_device():
        yield


def test_the_device_refuses_an_operand_on_the_host():
    assert float(torch.ones(3).to(DEVICE).sum()) == 3
    with pytest.raises(AssertionError, match="on the host"):
        torch.ones(3, device=DEVICE) + torch.ones(3)


@pytest.mark.slow
@pytest.mark.parametrize("arch", NETWORKS)
def test_the_doctor_s_checks_pass(monkeypatch, arch):
    shrink_the_doctor_s_models(monkeypatch)
    monkeypatch.setattr("pipeline.doctor.checks.CHAT_LENGTHS", (35, 18))
    assert DeviceChecks(TorchBackend, Runtime(DEVICE, "fp32", 1), compiled=False).check_family(arch).startswith("ok")


@pytest.mark.slow
@pytest.mark.parametrize("arch", NETWORKS)
def test_scores_and_samples_are_those_of_the_cpu(arch):
    model, tokenizer = smallest(arch, max_seq_len=40)
    prompts = [tokens(tokenizer, length)[0].numpy() for length in (38, 2, 9)]
    results = []
    for one in (model, copy.deepcopy(model).to(DEVICE)):
        saved = SavedModel(one, tokenizer, TrainingInfo("pretrain", 1, 1, 1.0, 20, None))
        made = [*continuations(one, prompts, Sampling(4, 1.0)), *continuations(one, prompts[1:2], Sampling(3))]
        results.append((score_texts(saved, stories(1))["loss"], np.concatenate(made).tolist()))
    assert results[1] == (pytest.approx(results[0][0]), results[0][1])


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["qwen3", "moth", "luna", "hub"])
def test_a_step_of_reinforcement_learning_is_that_of_the_cpu(arch):
    model, tokenizer = smallest(arch, max_seq_len=40)
    settings = RlSettings(group_size=3, batch_size=2, kl=0.1, temperature=0.7)
    generator = RolloutGenerator(settings, tokenizer, 40, reasons=False)
    generator.rewards.parts = lambda problem, answer, ended: {"exact": len(answer)}
    prompts = [TokenizedPrompt(None, tokens(tokenizer, length)[0].numpy()) for length in (9, 4)]
    rows = ProblemDataset(2, 20, 3)
    spec = TrainingSpec("rl", settings, model.settings, tokenizer, rows, rows, 0)
    results = []
    for runtime in (CPU, Runtime(DEVICE, "fp32", 1)):
        own = copy.deepcopy(model)
        supervision = GrpoSupervision(generator, prompts, prompts, 4, spec, own, runtime)
        backend = backend_for(own, runtime=runtime, objective=policy_gradient(0.1, 0.7))
        batch, figures = supervision.prepare_batch(backend, 0, rows.fetch([0, 1], [0, 0], 2))
        results.append(figures | {name: float(value) for name, value in backend.update(0, batch, 1.0).items()})
    assert results[1] == pytest.approx(results[0], rel=1e-3, abs=1e-5)
    assert results[0]["grad_norm"] > 0
