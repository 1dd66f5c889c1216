"""GRPO: the policy samples a group of rollouts for each prompt, and learns from those that beat the group's mean.

Each batch serves one update, so the importance ratio of GRPO (Shao et al.) is 1 and nothing is clipped. The loss is a
mean over all tokens of a step's rollouts (Yu et al., DAPO).
"""

import logging
import statistics
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from pipeline.config.rl import RlSettings
from pipeline.data.batch import IGNORE, Batch
from pipeline.data.batches import RowDataset
from pipeline.data.seeding import stream_seed
from pipeline.devices.runtime import Runtime
from pipeline.devices.transfer import to_device
from pipeline.models.base import ForwardOptions, LanguageModel, Losses, build_model
from pipeline.models.native.decoding import decode_in
from pipeline.rl.rollouts import Rollout, RolloutGenerator, TokenizedPrompt
from pipeline.tokenization.base import TokenIds
from pipeline.training.backends.base import Backend
from pipeline.training.objectives import Inputs, Objective, Sums
from pipeline.training.spec import TrainingSpec
from pipeline.training.supervision import BestModelMetric, Supervision

log = logging.getLogger(__name__)

LENGTH_STEP = 16  # On an accelerator each new shape has a cost, so lengths are rounded up to a multiple.
WATCHED_STEPS = 10
NEARLY_ALL = 0.95


def policy_gradient(kl_weight: float, temperature: float) -> Objective:
    """Per token, −advantage · ratio + weight · KL · ratio, with Schulman's estimate of the KL.

    `total` has the gradient of that at a ratio of 1, and changes with the weights as MeZO needs. `loss` has its value.
    """

    def sums(model: LanguageModel, inputs: Inputs) -> Sums:
        assert inputs.advantages is not None, "answers come with their advantages"
        nll_BT = replace(inputs, options=replace(inputs.options, temperature=temperature)).run(model).nll_BT
        metrics = {"total": (inputs.advantages * nll_BT).sum(), "loss": -inputs.advantages.sum()}
        if inputs.start_nll is None:
            return metrics
        log_ratio_BT = inputs.start_nll - nll_BT  # log(p / p of the start), and 0 where there is no target.
        kl = (torch.exp(-log_ratio_BT) + log_ratio_BT - 1).sum()
        # The gradient of KL · ratio is the log ratio times that of log p.
        total = metrics["total"] + kl_weight * log_ratio_BT.square().sum() / 2
        return {"total": total, "loss": metrics["loss"] + kl_weight * kl, "kl": kl}

    return Objective(sums, "recomputed", has_reference=True)


def advantages(rewards: Sequence[float], *, scaled: bool) -> list[float]:
    if len(set(rewards)) == 1:
        return [0.0] * len(rewards)
    group_advantages = np.array(rewards) - np.mean(rewards)
    return list(group_advantages / (np.std(rewards, ddof=1) + 1e-4) if scaled else group_advantages)


class ProblemDataset(RowDataset):
    """A row holds only a problem's index, as its target, and the epoch, as its input. Rollouts are sampled later."""

    def __init__(self, count: int, length: int, answers: int) -> None:
        self._count = count
        self.length = length
        self.rows_per_example = answers

    def __len__(self) -> int:
        return self._count

    def fetch(self, indices: Sequence[int], epochs: Sequence[int], rows: int) -> Batch:
        batch = Batch.blank(rows, 1, (), documents=False)
        batch.targets[: len(indices), 0] = indices
        batch.inputs[: len(indices), 0] = epochs
        return batch


class TrainingSample(NamedTuple):
    prompt: TokenIds
    answer: TokenIds
    advantage: float


def samples_of(
    prompt: TokenIds, group: Sequence[Rollout], group_advantages: Sequence[float], *, every: bool
) -> list[TrainingSample]:
    """Unless `every` rollout is needed, equal ones are merged, and those whose advantage is 0 are left out."""
    if every:
        return [
            TrainingSample(prompt, one.tokens, advantage)
            for one, advantage in zip(group, group_advantages, strict=True)
        ]
    copies = Counter(map(id, group))
    distinct = {
        id(one): TrainingSample(prompt, one.tokens, advantage * copies[id(one)])
        for one, advantage in zip(group, group_advantages, strict=True)
    }
    return [sample for sample in distinct.values() if sample.advantage]


def batch_of(samples: Sequence[TrainingSample], rows: int, length: int, features: Sequence[int], scale: float) -> Batch:
    batch = Batch.blank(rows, length, features, documents=False)
    advantages_BT = np.zeros((rows, length), dtype=np.float32)
    for row, (prompt, answer, advantage) in enumerate(samples):
        trained = np.arange(len(prompt) + len(answer)) >= len(prompt)
        end = batch.put(row, 0, np.concatenate([prompt, answer]), trained)
        advantages_BT[row, len(prompt) - 1 : end] = scale * advantage
    return batch.with_extras(advantages=advantages_BT)


class GrpoSupervision(Supervision):
    best_model_metric = BestModelMetric("val_reward", "held-out reward", higher_is_better=True)

    def __init__(
        self,
        generator: RolloutGenerator,
        train: Sequence[TokenizedPrompt],
        held_out: Sequence[TokenizedPrompt],
        max_tokens: int,
        spec: TrainingSpec,
        model: LanguageModel,
        runtime: Runtime,
    ) -> None:
        """It must be built before the back end, which may shard or compile the model."""
        assert isinstance(spec.settings, RlSettings)
        self._settings = spec.settings
        self._generator = generator
        self._train = train
        self._held_out = held_out
        self._max_tokens = max_tokens
        self._spec = spec
        self._runtime = runtime
        self._model = model
        can_generate = spec.backend.updates_model and not spec.sharded and model.settings.portable() == model.settings
        self._policy = model if can_generate else self._copy()
        self._reference = self._copy() if self._settings.kl else None
        self._reference_scorer: Callable[..., Losses] | None = None
        self._recent: dict[int, dict[str, float]] | None = {}

    def _copy(self) -> LanguageModel:
        """A copy of the model that can generate in one process. It shares the frozen weights."""
        model = self._model
        if model.settings.portable() == model.settings:
            copy = deepcopy(model, {id(weight): weight for weight in model.parameters() if not weight.requires_grad})
        else:
            copy = build_model(model.settings.portable(), self._spec.tokenizer)
            copy.load_state_dict(copy.import_weights(model.export_weights(model.state_dict())))
        return copy.to(self._runtime.device).eval()

    def _rollouts(
        self, backend: Backend, prompts: Sequence[TokenizedPrompt], seeds: Sequence[int] | None
    ) -> list[list[Rollout]]:
        policy = self._policy
        if policy is not self._model:
            policy.load_state_dict(policy.import_weights(self._model.export_weights(backend.weights())), strict=False)
        decode_in(policy, backend.matmul)
        # On a CPU, PyTorch's bf16 builds a kernel for each shape, and decoding has a new one at each token.
        precision = nullcontext() if policy.device.type == "cpu" else self._runtime.autocast()
        with precision, torch.compiler.set_stance("force_eager") if self._settings.compile is True else nullcontext():
            return self._generator.rollouts(policy.eval(), prompts, self._max_tokens, seeds)

    def _means(self, totals: dict[str, tuple[float, float]]) -> dict[str, float]:
        """Turns pairs of a sum and a count into means over all processes."""
        sums = torch.tensor(list(totals.values()), dtype=torch.float64)
        self._runtime.distributed.all_reduce([sums])
        return {name: total / max(1, count) for name, (total, count) in zip(totals, sums.tolist(), strict=True)}

    def _totals(self, groups: Sequence[Sequence[Rollout]]) -> dict[str, tuple[float, float]]:
        answers = [one for group in groups for one in group]
        totals = {
            "reward": sum(one.reward for one in answers),
            "answer_tokens": sum(len(one.tokens) for one in answers),
            "answers_ended": sum(one.ended for one in answers),
        }
        if len(names := self._settings.reward) > 1:
            totals |= {f"reward_{name}": sum(one.parts[name] for one in answers) for name in names}
        return {name: (total, len(answers)) for name, total in totals.items()}

    def _warn_of_equal_rewards(self, step: int, metrics: dict[str, float]) -> None:
        """Warns once if nearly all groups have equal rewards throughout, since those give no gradient."""
        if self._recent is None:
            return
        self._recent[step] = metrics
        self._recent.pop(step - WATCHED_STEPS, None)
        if len(self._recent) < min(WATCHED_STEPS, self._settings.steps or WATCHED_STEPS):
            return
        means = {name: statistics.fmean(one[name] for one in self._recent.values()) for name in metrics}
        if means["equal_groups"] < NEARLY_ALL:
            return
        self._recent = None
        found = f"by step {step + 1}, {means['equal_groups']:.0%} of the groups had one reward for all their answers"
        if means["reward"] >= NEARLY_ALL * self._generator.rewards.full_marks:
            log.info(f"{found}, nearly always full marks. The model has little left to learn from these problems.")
            return
        cut = f" {1 - means['answers_ended']:.0%} of the answers were cut off: raise rl.max_tokens."
        log.warning(
            f"Warning: {found}, so the model can learn nothing yet.{cut if means['answers_ended'] < 0.5 else ''} "
            "Fine-tune it on examples first (data.chats), add easier problems or a reward for part of an answer, or "
            "raise rl.group_size or rl.temperature."
        )

    @torch.no_grad()
    def _start_nll(self, backend: Backend, reference: LanguageModel, batch: Batch) -> np.ndarray:
        self._reference_scorer = self._reference_scorer or backend.scorer_for(reference)
        options = ForwardOptions(
            "recomputed", few_shapes=not self._runtime.on_cpu, temperature=self._settings.temperature
        )
        parts = []
        for micro in batch.split(backend.micro_tokens):
            with self._runtime.autocast():
                losses = self._reference_scorer(
                    to_device(micro.inputs, reference.device), None, torch.tensor(micro.targets), options
                )
            parts.append(losses.nll_BT.float().cpu().numpy())
        return np.concatenate(parts)

    def _batch(self, backend: Backend, samples: list[TrainingSample], tokens: int) -> Batch:
        """Builds a batch that has the same shape in all processes.

        The back end divides the loss by the batch's targets, but it should be a mean over all `tokens` of the rollouts,
        including those that were left out. So the advantages are scaled down to match.
        """
        distributed = self._runtime.distributed
        kept, tokens = distributed.sums([sum(len(one.answer) for one in samples), tokens])
        longest = max((len(one.prompt) + len(one.answer) - 1 for one in samples), default=1)
        rows, length = distributed.all_gather(torch.tensor([[len(samples), longest]])).amax(0).tolist()
        if not self._runtime.on_cpu:
            length = min(self._spec.train.length, length + -length % LENGTH_STEP)
        if not self._spec.backend.dynamic_shapes:
            length = self._spec.train.length
        samples = sorted(samples, key=lambda one: len(one.prompt) + len(one.answer))
        batch = batch_of(samples, rows, length, self._train[0].prompt.shape[1:], kept / tokens)
        return (
            batch.with_extras(start_nll=self._start_nll(backend, self._reference, batch)) if self._reference else batch
        )

    def prepare_batch(self, backend: Backend, step: int, rows: Batch) -> tuple[Batch, dict[str, float]]:
        settings = self._settings
        drawn = [
            (int(index), int(epoch))
            for index, epoch in zip(rows.targets[:, 0], rows.inputs[:, 0], strict=True)
            if index != IGNORE
        ]
        prompts = [self._train[index] for index, _ in drawn]
        groups = self._rollouts(
            backend, prompts, [stream_seed(self._spec.seed, "answers", step, *one) for one in drawn]
        )
        every = bool(settings.kl or settings.objective or not self._spec.backend.dynamic_shapes)
        samples = []
        equal = 0
        for one, group in zip(prompts, groups, strict=True):
            group_advantages = advantages([rollout.reward for rollout in group], scaled=settings.scale_advantages)
            equal += not any(group_advantages)
            samples += samples_of(one.prompt, group, group_advantages, every=every)
        if prompts and not samples:  # Every weight then has a gradient, if only of 0.
            samples = [TrainingSample(prompts[0].prompt, groups[0][0].tokens, 0.0)]
        totals = self._totals(groups)
        tokens = int(totals["answer_tokens"][0])
        totals["entropy"] = sum(one.entropy for group in groups for one in group), tokens
        metrics = self._means(totals | {"equal_groups": (equal, len(groups))})
        self._warn_of_equal_rewards(step, metrics)
        return self._batch(backend, samples, tokens), metrics

    def validate(self, backend: Backend, rows: Iterable[Batch]) -> dict[str, float]:
        """Rewards the greedy answer to each validation problem."""
        indices = np.concatenate([batch.targets[:, 0] for batch in rows])
        prompts = [self._held_out[index] for index in indices if index != IGNORE]
        return self._means(self._totals(self._rollouts(backend, prompts, None)))
