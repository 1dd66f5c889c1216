"""The reward on held-out problems, and pass@k."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.config.own_code import module_of
from pipeline.config.rl import AnsweringSettings
from pipeline.data.seeding import stream_seed
from pipeline.evaluation.held_out import evenly_spaced
from pipeline.evaluation.uncertainty import mean_with_error, seeded_sample
from pipeline.models.folders import SavedModel
from pipeline.rl.problems import read_problems
from pipeline.rl.rewards import Rewards
from pipeline.rl.rollouts import Rollout, RolloutGenerator
from pipeline.store.code import CodeIndex
from pipeline.store.hashing import hash_value

ANSWERS_SHOWN = 8


def pass_at(k: int, answers: int, right: int) -> float:
    """The chance that at least one of k is right, without bias (Chen et al., 2021)."""
    return 1 - math.comb(answers - right, k) / math.comb(answers, k)


def _pass_rates(groups: Sequence[Sequence[Rollout]], rewards: Rewards) -> dict[str, float | None]:
    size = len(groups[0])
    counts = [sum(rewards.is_full(one.reward) for one in group) for group in groups]
    rates: dict[str, float | None] = {}
    for k in sorted({*(2**power for power in range(size.bit_length())), size}):
        rates |= mean_with_error(f"pass@{k}", (pass_at(k, size, right) for right in counts))
    return rates


def _identity(settings: AnsweringSettings, max_tokens: int) -> str:
    """Equal where two runs' rewards were measured alike."""
    code = CodeIndex().hashes([module_of(name) for name in settings.own_rewards])
    return hash_value([settings.reward, settings.json_schema, max_tokens, code])[:8]


def score_problems(
    saved: SavedModel, path: Path, settings: AnsweringSettings, most: int | None, most_sampled: int | None, seed: int
) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """The scores, and some greedy answers. Every model of a run gets the same problems and random numbers.

    `most` caps the problems, and `most_sampled` those of them that pass@k is taken on.
    """
    reasons = bool(saved.training.chat and saved.training.chat.include_reasoning)
    generator = RolloutGenerator(settings, saved.tokenizer, saved.model.settings.max_seq_len, reasons=reasons)
    prompts, _ = generator.tokenize(read_problems(path))
    max_tokens = generator.answer_limit(prompts)
    total = len(prompts)
    prompts = [prompts[index] for index in seeded_sample(total, most)]
    greedy = [group[0] for group in generator.rollouts(saved.model, prompts, max_tokens)]
    scores: dict[str, Any] = {
        **mean_with_error("reward", (one.reward for one in greedy)),
        "problems": len(prompts),
        "reward_id": _identity(settings, max_tokens),
    }
    if len(settings.reward) > 1:
        parts = {name: mean_with_error("mean", (one.parts[name] for one in greedy)) for name in settings.reward}
        scores["rewards"] = {name: part["mean"] for name, part in parts.items()}
        scores["rewards_standard_error"] = {name: part["mean_standard_error"] for name, part in parts.items()}
    some = seeded_sample(len(prompts), most_sampled)
    seeds = [stream_seed(seed, "pass at k", index) for index in some]
    groups = generator.rollouts(saved.model, [prompts[index] for index in some], max_tokens, seeds)
    scores |= _pass_rates(groups, generator.rewards) | {"problems_sampled": len(some)}
    scores |= {f"{count}_out_of": total for count in ("problems", "problems_sampled") if scores[count] < total}
    shown = [(prompts[index].problem, greedy[index]) for index in evenly_spaced(len(prompts), ANSWERS_SHOWN)]
    return scores, [
        {
            "prompt": problem.prompt,
            "reference": problem.expected,
            "answer": one.text,
            "ended": one.ended,
            "reward": one.reward,
            "full_marks": generator.rewards.is_full(one.reward),
        }
        for problem, one in shown
    ]
