"""What the rest of snakelm relies on in a model family, as tests for pytest. Our own families pass the same.

class TestMyFamily(FamilyContract):
    model = {"arch": "my_module:MySettings", "layers": 2, "width": 64}
"""

import copy
import shutil
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from pipeline.config.training import PretrainSettings
from pipeline.data.batch import Batch
from pipeline.devices.runtime import Runtime, best_precision
from pipeline.doctor.tiny_models import sample_tokens, tiny_model
from pipeline.errors import UserError
from pipeline.generation.batching import continuations
from pipeline.generation.decoding import generate
from pipeline.generation.sampling import Sampling
from pipeline.models.base import IGNORE, PLAIN, ForwardOptions, LanguageModel
from pipeline.models.folders import TrainingInfo, load_model, save_model
from pipeline.tokenization.base import Tokenizer
from pipeline.training.backends.torch_backend import TorchBackend, run_checkpointed
from pipeline.training.optim.param_groups import param_group_configs

__all__ = ["FamilyContract"]


WAYS = [ForwardOptions("fused"), ForwardOptions("recomputed", recompute=run_checkpointed, few_shapes=True)]


def _assert_near(found: Any, expected: Any) -> None:
    assert_close(found, expected, atol=2e-5, rtol=1e-4)


def _total(model: LanguageModel, row: Tensor, options: ForwardOptions = PLAIN) -> Tensor:
    return model(row[:, :-1], None, row[:, 1:], options).total


class FamilyContract:
    model: ClassVar[dict[str, Any]]
    """The config's `model:` section, for a model of about 2 layers of width 64."""
    device: ClassVar[str] = "cpu"
    """Where the tests run it."""

    def _tiny(self, *, randomised: bool = True, **keys: Any) -> tuple[LanguageModel, Tokenizer]:
        model, tokenizer = tiny_model(self.model | keys, randomised=randomised)
        return model.to(self.device), tokenizer

    def _tokens(self, tokenizer: Tokenizer, length: int, story: int = 0) -> Tensor:
        return sample_tokens(tokenizer, length, story).to(self.device)

    def test_later_tokens_and_other_rows_never_change_earlier_logits(self) -> None:
        model, tokenizer = self._tiny()
        first = self._tokens(tokenizer, 40)
        second = self._tokens(tokenizer, 40, story=7)
        before = model.logits(first)
        after = model.logits(torch.cat([torch.cat([first[:, :25], second[:, 25:]], dim=1), second]))
        _assert_near(after[:1, :25], before[:, :25])
        assert not torch.allclose(after[:1, 25:], before[:, 25:], atol=1e-3), "the logits ignore the tokens"

    def test_a_chat_has_the_same_logits_alone_and_packed(self) -> None:
        model, tokenizer = self._tiny()
        if not model.settings.packs:
            pytest.skip("this family gets one chat per row")
        second = self._tokens(tokenizer, 21, story=7)
        packed = torch.cat([self._tokens(tokenizer, 13), second], dim=1)
        documents = torch.tensor([[1] * 13 + [2] * 21], device=self.device)
        _assert_near(model.logits(packed, documents)[:, 13:], model.logits(second))
        assert not torch.allclose(model.logits(packed)[:, 13:], model.logits(second), atol=1e-3), "it has no context"

    @torch.no_grad()
    def test_cached_decoding_equals_the_full_pass_and_a_cache_can_be_forked(self) -> None:
        model, tokenizer = self._tiny()
        row = self._tokens(tokenizer, 90)
        cache = model.new_cache()
        parts = [model.logits(row[:, :5], cache=cache)]
        model.logits(self._tokens(tokenizer, 3, story=7), cache=copy.deepcopy(cache))
        parts += [model.logits(part, cache=cache) for part in row[:, 5:].split([*[1] * 70, 15], dim=1)]
        _assert_near(torch.cat(parts, dim=1), model.logits(row))

    def test_prompts_get_the_same_tokens_together_and_alone(self) -> None:
        model, tokenizer = self._tiny(max_seq_len=24, span_inference={"enabled": False})
        prompts = [sample_tokens(tokenizer, length, length)[0].numpy() for length in (19, 1, 7, 22, 7)]
        for sampling in (Sampling(10), Sampling(10, temperature=0.8, seed=1, repetition_penalty=1.3)):
            for prompt, found in zip(prompts, continuations(model, prompts, sampling), strict=True):
                np.testing.assert_array_equal(found, np.concatenate(list(generate(model, prompt, (), sampling))))

    def test_a_saved_and_moved_folder_gives_the_same_logits(self, tmp_path: Path) -> None:
        model, tokenizer = self._tiny()
        training = TrainingInfo("pretrain", 1, 1, 1.0, 32, None)
        save_model(tmp_path / "here", model, model.trained_state(), tokenizer, training)
        torch.manual_seed(1)
        saved = load_model(Path(shutil.move(tmp_path / "here", tmp_path / "there")), to_train=True)
        found = saved.model.to(self.device).logits(self._tokens(saved.tokenizer, 30))
        assert_close(found, model.logits(self._tokens(tokenizer, 30)), atol=0, rtol=0)

    def test_every_parameter_has_a_role_and_is_counted(self) -> None:
        model, tokenizer = self._tiny()
        assert not (odd := model.roles().keys() ^ dict(model.named_parameters()).keys()), f"roles() is wrong for {odd}"
        count = sum(weight.numel() for weight in model.parameters())
        assert count == model.settings.parameters(tokenizer.vocab_size), f"parameters() should give {count}"

    @pytest.mark.parametrize("options", WAYS)
    def test_every_parameter_has_the_same_gradient_however_the_pass_is_run(self, options: ForwardOptions) -> None:
        gradients = []
        for way in (PLAIN, options):
            model, tokenizer = self._tiny()
            _total(model.train(), self._tokens(tokenizer, 201), way).backward()
            weights = dict(model.named_parameters())
            found = {name: weight.grad.to_dense() for name, weight in weights.items() if weight.grad is not None}
            assert not (idle := [name for name in weights if name not in found or not found[name].any()]), idle
            gradients.append(found)
        assert_close(gradients[1], gradients[0], atol=1e-3, rtol=1e-3)

    def test_bf16_and_the_compiler_s_tracing_give_the_same_loss_under_the_same_names(self) -> None:
        model, tokenizer = self._tiny()
        row = self._tokens(tokenizer, 21)
        names = list(model.state_dict())
        expected = _total(model, row)
        half = torch.float16 if best_precision(row.device) == "fp16" else torch.bfloat16
        with torch.autocast(row.device.type, half):
            rough = _total(model, row)
        rough.backward()
        assert_close(rough, expected, rtol=0.02, atol=0)
        for block in model.blocks:
            block.compile(backend="aot_eager", fullgraph=True, dynamic=False)
        traced = _total(model, row)
        traced.backward()
        torch.compiler.reset()
        _assert_near(traced, expected)
        assert list(model.state_dict()) == names

    def test_ignored_targets_add_nothing(self) -> None:
        model, tokenizer = self._tiny()
        row = self._tokens(tokenizer, 21)
        targets = row[:, 1:].clone()
        targets[:, 5:] = IGNORE
        partial = model(row[:, :-1], None, targets)
        _assert_near(partial.nll_BT[:, :5], model(row[:, :-1], None, row[:, 1:]).nll_BT[:, :5])
        assert not partial.nll_BT[:, 5:].any()
        _assert_near(partial.total, _total(model, row[:, :6]))
        assert model(row[:, :-1], None, torch.full_like(targets, IGNORE)).total == 0

    def test_it_learns_a_sequence_and_generates_it_without_a_second_shift(self) -> None:
        model, tokenizer = self._tiny(randomised=False)
        row = sample_tokens(tokenizer, 33).numpy()
        param_groups = param_group_configs(PretrainSettings(optimizer="adamw", lr=5e-3), 64, 32, 60, "random")
        runtime = Runtime(torch.device(self.device), "fp32", 1)
        backend = TorchBackend(model, param_groups, runtime, micro_tokens=32, grad_clip=1, seed=0)
        for step in range(60):
            backend.update(step, Batch(row[:, :-1], row[:, 1:]), min(1, (60 - step) / 20))
        written = np.concatenate(list(generate(model.eval(), row[0, :5], (), Sampling(28))))
        np.testing.assert_array_equal(written, row[0, 5:])

    def test_a_sequence_beyond_max_seq_len_is_refused(self) -> None:
        model, tokenizer = self._tiny(max_seq_len=16)
        with pytest.raises(UserError, match="max_seq_len"):
            model.logits(self._tokens(tokenizer, 17))
