"""A model's rollouts on held-out problems, with their mean reward and pass@k."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.config.metrics import GREEDY_ROLLOUTS, SAMPLED_GROUPS
from pipeline.config.own_code import module_of
from pipeline.config.rl import AnsweringSettings
from pipeline.data.seeding import stream_seed
from pipeline.evaluation.held_out import evenly_spaced
from pipeline.evaluation.samples import ANSWERS_SHOWN
from pipeline.evaluation.scoring import Outputs, OutputsByKind, identify
from pipeline.evaluation.uncertainty import Estimate, mean, seeded_sample
from pipeline.models.folders import SavedModel
from pipeline.rl.problems import Problem, read_problems
from pipeline.rl.rollouts import Rollout, RolloutGenerator
from pipeline.store.code import CodeIndex
from pipeline.store.hashing import hash_value


class SampledGroup(NamedTuple):
    """The answers that were sampled for one problem."""

    size: int
    correct: int
    """How many of them got the full reward."""


def mean_reward(rollouts: Sequence[Rollout]) -> Estimate:
    return mean(rollout.reward for rollout in rollouts)


def reward_parts(rollouts: Sequence[Rollout]) -> dict[str, Estimate] | None:
    """The mean of each reward function, where there are several."""
    names = list(rollouts[0].parts)
    if len(names) < 2:
        return None
    return {name: mean(rollout.parts[name] for rollout in rollouts) for name in names}


def pass_at(k: int, size: int, correct: int) -> float:
    """The unbiased estimate of the chance that at least one of k answers is correct (Chen et al., 2021)."""
    return 1 - math.comb(size - correct, k) / math.comb(size, k)


def pass_at_each_k(groups: Sequence[SampledGroup]) -> dict[str, Estimate]:
    """For each power of two up to the group size, and for that size."""
    size = groups[0].size
    ks = sorted({*(2**power for power in range(size.bit_length())), size})
    return {str(k): mean(pass_at(k, size, group.correct) for group in groups) for k in ks}


def _reward_id(settings: AnsweringSettings, max_tokens: int) -> str:
    """A hash of the reward functions, with their code, and of the limit on an answer."""
    code = CodeIndex().hashes([module_of(name) for name in settings.own_rewards])
    return hash_value([settings.reward, settings.json_schema, max_tokens, code])[:8]


def _content(problem: Problem) -> Any:
    """All that the model or a reward function can see of a problem."""
    return problem.chat, problem.accepted, problem.record


def problem_outputs(
    saved: SavedModel,
    path: Path,
    settings: AnsweringSettings,
    max_problems: int | None,
    max_sampled: int | None,
    seed: int,
) -> tuple[OutputsByKind, list[dict[str, Any]]]:
    """The rollouts, and a few greedy ones for `samples.json`. Every model of a run gets the same problems and seeds.

    `max_problems` caps the problems, and `max_sampled` those among them that pass@k is computed on.
    """
    reasons = bool(saved.training.chat and saved.training.chat.include_reasoning)
    generator = RolloutGenerator(
        settings, saved.tokenizer, saved.model.settings.max_seq_len, reasons=reasons, answers=saved.training.answers
    )
    is_correct = generator.rewards.is_full
    all_prompts, _ = generator.tokenize(read_problems(path))
    max_tokens = generator.answer_limit(all_prompts)
    reward_id = _reward_id(settings, max_tokens)

    prompts = [all_prompts[index] for index in seeded_sample(len(all_prompts), max_problems)]
    greedy = [group[0] for group in generator.rollouts(saved.model, prompts, max_tokens)]
    same_problems = identify([_content(prompt.problem) for prompt in prompts], reward_id)

    sampled = seeded_sample(len(prompts), max_sampled)
    seeds = [stream_seed(seed, "pass at k", index) for index in sampled]
    rollouts = generator.rollouts(saved.model, [prompts[index] for index in sampled], max_tokens, seeds)
    groups = [SampledGroup(len(group), sum(is_correct(rollout.reward) for rollout in group)) for group in rollouts]
    same_sampling = identify(same_problems, sampled, settings.temperature)

    outputs: OutputsByKind = {
        GREEDY_ROLLOUTS: Outputs(greedy, same_problems, len(greedy), len(all_prompts), {"reward_id": reward_id}),
        SAMPLED_GROUPS: Outputs(groups, same_sampling, len(groups), len(all_prompts)),
    }
    samples = [
        {
            "prompt": prompts[index].problem.prompt,
            "reference": prompts[index].problem.expected,
            "answer": greedy[index].text,
            "ended": greedy[index].ended,
            "reward": greedy[index].reward,
            "full_marks": is_correct(greedy[index].reward),
        }
        for index in evenly_spaced(len(prompts), ANSWERS_SHOWN)
    ]
    return outputs, samples
