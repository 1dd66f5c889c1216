"""The optimizer `muon_sinkhorn`, against its rules as written."""

import pytest
import torch
from torch.testing import assert_close

from pipeline.config.training import MuonSinkhornSettings, PretrainSettings
from pipeline.models.base import Role
from pipeline.training.optim.muon import Muon, newton_schulz
from pipeline.training.optim.optimizers import build_optimizers
from pipeline.training.optim.param_groups import ParamGroupConfig, param_group_configs
from pipeline.training.optim.sinkhorn import Sinkhorn
from tests.models.families import ARCHS, CPU, tiny

RULE = ParamGroupConfig("sinkhorn", 0.5, betas=(0.95, 0.0))


def plain_sinkhorn(weight, momentum, gradient):
    """The rule as written, on every row."""
    momentum.mul_(0.95).add_(0.05 * gradient)
    update = 0.95 * momentum + 0.05 * gradient
    norms = update.norm(dim=1)
    update[norms <= 0.1 * (norms[norms > 0].mean() if norms.any() else 0)] = 0
    for turn in range(5):
        update = update / (update.norm(dim=1 - turn % 2, keepdim=True) + 1e-8)
    weight -= 0.5 * 0.18 * weight.shape[1] ** 0.5 * update


@pytest.mark.parametrize("sparse", [False, True])
def test_lazy_momentum_equals_the_plain_rule(sparse):
    torch.manual_seed(0)
    ours, expected, momentum = (torch.zeros(300, 8, dtype=torch.float64) for _ in range(3))
    optimizer = Sinkhorn({"table": ours}, RULE)
    for _ in range(120):
        gradient = torch.zeros_like(ours).index_add_(
            0, torch.randint(300, (4,)), torch.randn(4, 8, dtype=torch.float64)
        )
        ours.grad = gradient.to_sparse(1) if sparse else gradient.clone()
        optimizer.step(1.0)
        plain_sinkhorn(expected, momentum, gradient)
    assert_close(ours, expected)


def test_a_surviving_row_moves_by_gamma_times_the_learning_rate_and_no_gradient_moves_nothing():
    weight = torch.zeros(4, 16)
    optimizer, weight.grad = Sinkhorn({"table": weight}, RULE), torch.zeros(4, 16)
    optimizer.step(1.0)
    assert not weight.any()
    weight.grad = torch.randn(4, 16) * torch.tensor([1, 3, 1e-3, 0])[:, None]
    optimizer.step(1.0)
    assert weight.square().mean(1).sqrt().tolist() == pytest.approx([0.09, 0.09, 0, 0], rel=1e-4)


def test_newton_schulz_takes_a_rank_one_matrix_to_0_6964():
    matrix = torch.randn(1, 20, 1) @ torch.randn(1, 1, 9)
    assert float(torch.linalg.matrix_norm(newton_schulz(matrix, torch.float32), 2)) == pytest.approx(0.6964, abs=1e-3)


def muon_step(gradient, heads=None):
    weight = torch.zeros_like(gradient)
    weight.grad = gradient.clone()
    Muon({"q": weight}, ParamGroupConfig("muon_rms", 1.0), torch.float32, heads).step(1.0)
    return weight


def test_a_muon_step_is_a_fifth_of_the_learning_rate_and_headwise_treats_each_block_alone():
    torch.manual_seed(0)
    gradient = torch.randn(32, 64)
    assert float(muon_step(gradient).square().mean().sqrt()) == pytest.approx(0.2, rel=0.2)
    assert_close(muon_step(gradient, {"q": 4}), torch.cat([muon_step(block) for block in gradient.chunk(4)]))
    assert not torch.allclose(muon_step(gradient, {"q": 4}), muon_step(gradient), atol=1e-2)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_family_trains_with_muon_sinkhorn_and_headwise_changes_only_the_queries(arch):
    results = []
    for headwise in (False, True):
        model, _ = tiny(arch)
        before = {name: weight.clone() for name, weight in model.named_parameters()}
        for weight in model.parameters():
            weight.grad = torch.randn_like(weight)
        settings = PretrainSettings(optimizer="muon_sinkhorn", muon_sinkhorn={"headwise": headwise})
        with torch.no_grad():
            for optimizer in build_optimizers(model, param_group_configs(settings, 64, 1, 1, "random"), CPU):
                optimizer.step(1.0)
        assert not any(torch.equal(weight, before[name]) for name, weight in model.named_parameters())
        results.append(dict(model.named_parameters()))
    differing = {name for name in results[0] if not torch.allclose(results[0][name], results[1][name], atol=1e-6)}
    assert differing == set(model.query_heads()) != set()


def test_engram_tables_have_their_own_learning_rate_and_an_even_number_of_passes_is_refused():
    rules = param_group_configs(
        PretrainSettings(optimizer="muon_sinkhorn", engram_lr_mult=5, weight_decay=0.1), 64, 1, 1, "random"
    )
    assert (rules[Role.TABLE].lr, rules[Role.HEAD].lr) == pytest.approx((0.015, 0.003))
    assert [role for role, rule in rules.items() if rule.weight_decay] == [Role.HIDDEN]
    with pytest.raises(ValueError, match="must be odd"):
        MuonSinkhornSettings(sinkhorn_passes=4)
