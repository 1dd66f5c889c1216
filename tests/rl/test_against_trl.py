"""The loss and the gradient of one step, against `GRPOTrainer` on the answers that it sampled."""

import pytest
import torch

from pipeline.config.rl import RlSettings
from pipeline.models.hub.adopting import adopt
from pipeline.rl.rollouts import Rollout, RolloutGenerator, TokenizedPrompt
from pipeline.training.grpo import GrpoSupervision, ProblemDataset, policy_gradient
from pipeline.training.spec import TrainingSpec
from tests.models.families import CPU, backend_for
from tests.models.foreign import foreign_folder

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytestmark = pytest.mark.slow

PROMPTS = ["Mia was a little", "One cold day the fox went to the", "All rewards are equal here"]
GROUP = 4


def reward_of(prompt, ids):
    return 1.0 if prompt == PROMPTS[2] else float(sum(ids) % 3)


def move(model):
    """Away from the start, so that the KL is not 0."""
    generator = torch.Generator().manual_seed(0)
    for _, weight in sorted(model.named_parameters()):
        weight.data += 0.02 * torch.randn(weight.shape, generator=generator)


def their_step(folder, settings):
    config = trl.GRPOConfig(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=GROUP * len(PROMPTS),
        num_generations=GROUP,
        max_completion_length=6,
        temperature=settings.temperature,
        beta=settings.kl,
        scale_rewards="group" if settings.scale_advantages else "none",
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
    )

    def reward(prompts, completion_ids, **_):
        return list(map(reward_of, prompts, completion_ids))

    data = datasets.Dataset.from_list([{"prompt": prompt} for prompt in PROMPTS])
    trainer = trl.GRPOTrainer(str(folder), reward, config, train_dataset=data)
    move(trainer.model.train())
    # Answers of several lengths, some of them equal.
    trainer.generation_config.suppress_tokens = list(range(4, trainer.model.config.vocab_size))
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions([{"prompt": prompt} for prompt in PROMPTS for _ in range(GROUP)])
    loss = trainer.compute_loss(trainer.model, inputs)
    loss.backward()
    return (
        inputs,
        loss.item(),
        {f"inner.{name}": weight - weight.grad for name, weight in trainer.model.named_parameters()},
    )


@pytest.mark.parametrize("keys", [{}, {"scale_advantages": False, "temperature": 2.0}, {"kl": 0.5, "temperature": 1.5}])
def test_a_step_has_the_loss_and_the_gradient_of_trl(tmp_path, monkeypatch, keys):
    settings = RlSettings(group_size=GROUP, batch_size=3, **keys)
    inputs, loss, stepped = their_step(foreign_folder(tmp_path), settings)
    prompts, answers = (
        [ids[mask.bool()].numpy() for ids, mask in zip(inputs[f"{part}_ids"], inputs[f"{part}_mask"], strict=True)]
        for part in ("prompt", "completion")
    )
    assert len(set(map(len, answers))) > 1
    groups = []
    for index, prompt in enumerate(PROMPTS):
        own = answers[index * GROUP : (index + 1) * GROUP]
        distinct = {ids.tobytes(): Rollout(ids, "", True, reward_of(prompt, ids), {}, 0.0) for ids in own}
        groups.append([distinct[ids.tobytes()] for ids in own])

    saved = adopt(str(tmp_path), chats=False)[0]
    generator = RolloutGenerator(settings, saved.tokenizer, 64, reasons=False)
    monkeypatch.setattr(generator, "rollouts", lambda *_: groups)
    rows = ProblemDataset(len(PROMPTS), 32, GROUP)
    spec = TrainingSpec("rl", settings, saved.model.settings, saved.tokenizer, rows, rows, 0)
    prompts = [TokenizedPrompt(None, prompt) for prompt in prompts[::GROUP]]
    supervision = GrpoSupervision(generator, prompts, [], 6, spec, saved.model, CPU)
    move(saved.model)
    backend = backend_for(saved.model, lr=1.0, objective=policy_gradient(settings.kl, settings.temperature))
    batch, figures = supervision.prepare_batch(backend, 0, rows.fetch([0, 1, 2], [0] * 3, 3))
    assert len(batch) == len(answers) if settings.kl else len(batch) <= 2 * GROUP
    assert figures["equal_groups"] >= 1 / 3
    assert float(backend.update(0, batch, 1.0)["loss"]) == pytest.approx(loss, abs=1e-5)
    torch.testing.assert_close(backend.weights(), stepped, atol=2e-5, rtol=0)
