"""Trains on the rewards of the model's own answers (GRPO)."""

import logging
import sys
from functools import partial
from typing import TYPE_CHECKING, Any

from pipeline.config.data import DataSeedSettings
from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.rl import RlSettings
from pipeline.engine.planning.declarations import Task
from pipeline.engine.planning.variant import Variant
from pipeline.stages.planning import estimates
from pipeline.stages.planning.models import TOKENIZER_STAGES, tokenizer_job
from pipeline.stages.planning.rewards import reward_modules, rl_settings
from pipeline.stages.planning.roles import HOLDOUT_EDGES
from pipeline.stages.planning.training import add_training, training_stage
from pipeline.store.jobs import Job
from pipeline.store.manifests import add_counts
from pipeline.training.launch import main

if TYPE_CHECKING:
    from pipeline.rl.rollouts import RolloutGenerator, TokenizedPrompt

log = logging.getLogger("pipeline.stages")

FEW_HELD_OUT = 20


class RlJobSettings(TrainingJobSettings):
    rl: RlSettings
    data: DataSeedSettings
    include_reasoning: bool
    """Applies only if the model that the stage starts from has no chat style of its own."""


def plan(variant: Variant) -> Job:
    inputs = {"problems": variant.jobs("problems")[0].ref(), "tokenizer": tokenizer_job(variant).ref()}
    data = variant.config.data
    own = {"data": data.narrowed(DataSeedSettings), "include_reasoning": data.include_reasoning}
    return add_training(variant, "rl", inputs, reward_modules(variant), rl=rl_settings(variant), **own)


def _problems(
    task: Task[RlJobSettings], generator: "RolloutGenerator"
) -> tuple[list["TokenizedPrompt"], list["TokenizedPrompt"], dict[str, int]]:
    """The tokenised training problems, the held-out ones, and the number of dropped ones by reason."""
    from pipeline.data.chats.jobs import HELD_OUT
    from pipeline.rl.problems import describe_faults, read_problems

    train, faults = generator.tokenize(read_problems(task.input("problems") / "train.jsonl"))
    held_out, held_faults = generator.tokenize(read_problems(task.input("problems") / HELD_OUT))
    warnings = describe_faults(faults, len(train), "training") + describe_faults(
        held_faults, len(held_out), "held-out", 1
    )
    warnings = [f"{warning} They are dropped." for warning in warnings]
    if len(held_out) < FEW_HELD_OUT:
        warnings.append(
            f"only {len(held_out)} held-out problems choose the model and give its score, so both are partly chance. "
            "Raise data.chat_validation_fraction, or name data.problem_validation."
        )
    if not task.settings.rl.own_rewards and (columns := task.manifest("problems")["further_columns"]):
        warnings.append(
            f"only a reward of your own would use the problems' {', '.join(columns[:8])}. "
            "To show a column to the model, give the source columns: {context: NAME}"
        )
    for warning in warnings:
        log.warning(f"Warning: {warning}")
    dropped = add_counts({fault: len(origins) for fault, origins in own.items()} for own in (faults, held_faults))
    return train, held_out, dropped


def run(task: Task[RlJobSettings]) -> dict[str, Any]:
    from pipeline.rl.rollouts import RolloutGenerator
    from pipeline.tokenization.base import load_tokenizer
    from pipeline.training.grpo import GrpoSupervision, ProblemDataset, policy_gradient
    from pipeline.training.run import train_task
    from pipeline.training.start_model import answer_format, chat_style, context_length

    settings = task.settings.rl
    style = chat_style(task)
    reasons = style is not None and style.include_reasoning
    max_seq_len = context_length(task)
    generator = RolloutGenerator(
        settings, load_tokenizer(task.input("tokenizer")), max_seq_len, reasons=reasons, answers=answer_format(task)
    )
    train, held_out, dropped = _problems(task, generator)
    max_tokens = generator.answer_limit(train)
    length = min(generator.longest, max(len(one.prompt) for one in train) + max_tokens)
    fields = train_task(
        task,
        ProblemDataset(len(train), length, settings.group_size),
        ProblemDataset(len(held_out), length, 1),
        policy_gradient(settings.kl, settings.temperature),
        supervision=partial(GrpoSupervision, generator, train, held_out, max_tokens),
    )
    return fields | {"max_tokens": max_tokens, "problems": len(train), "dropped": dropped}


STAGE = training_stage(
    "rl", RlJobSettings, run, plan=plan, reads=TOKENIZER_STAGES, side_edges=HOLDOUT_EDGES, estimate=estimates.answering
)

if __name__ == "__main__":
    sys.exit(main(STAGE))
