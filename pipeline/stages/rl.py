"""Trains on the rewards of the model's own answers, or goes on from the last checkpoint."""

import sys
from functools import partial
from typing import Any

from pipeline.config.data import DataSeedSettings
from pipeline.config.jobs import TrainingJobSettings
from pipeline.config.rl import RlSettings
from pipeline.errors import UserError
from pipeline.stages.planning import estimates
from pipeline.stages.planning.continuing import check_continuation
from pipeline.stages.planning.models import TOKENIZER_STAGES, tokenizer_job
from pipeline.stages.planning.rewards import reward_modules, rl_settings
from pipeline.stages.planning.sources import numbered
from pipeline.stages.planning.training import add_training, training_result
from pipeline.store.jobs import Job
from pipeline.store.manifests import read_versioned
from pipeline.training.launch import main
from pipeline.workflow.declarations import Stage, Task
from pipeline.workflow.variant import Variant


class RlJobSettings(TrainingJobSettings):
    rl: RlSettings
    data: DataSeedSettings
    include_reasoning: bool
    """For a start that has no chat style of its own."""

    @property
    def training(self) -> RlSettings:
        return self.rl


def plan(variant: Variant) -> list[Job]:
    if "rl" not in variant.config.stages:
        return []
    elsewhere = [*variant.jobs("chats"), *variant.jobs("held_out_pairs")]
    inputs = {"problems": variant.jobs("problems")[0].ref(), **numbered("held out elsewhere", elsewhere, "val.jsonl")}
    inputs["tokenizer"] = tokenizer_job(variant).ref()
    data = variant.config.data
    own = {"data": data.narrowed(DataSeedSettings), "include_reasoning": data.include_reasoning}
    return [add_training(variant, "rl", inputs, reward_modules(variant), rl=rl_settings(variant), **own)]


def run(task: Task[RlJobSettings]) -> dict[str, Any]:
    from pipeline.config.families import saved_settings
    from pipeline.data.chats.jobs import held_out_elsewhere
    from pipeline.data.chats.selection import share_prompts
    from pipeline.data.cleaning.verdicts import Verdict
    from pipeline.models.provenance import Training
    from pipeline.problems.attempts import Examiner
    from pipeline.problems.sets import read_problems
    from pipeline.tokenization.base import ChatStyle, load_tokenizer
    from pipeline.training.jobs import train_task
    from pipeline.training.reinforcing import ProblemRows, Reinforcement, policy_gradient

    job = task.settings
    settings = job.rl
    parent = task.model("parent")
    saved = read_versioned(parent / "config.json", "snakelm")
    style = Training.read(saved["training"]).chat or ChatStyle(include_reasoning=job.include_reasoning)
    longest = saved_settings(saved["model"], parent).max_seq_len if settings.seq_len == "auto" else settings.seq_len
    examiner = Examiner(settings, load_tokenizer(task.input("tokenizer")), longest, reasons=style.include_reasoning)

    problems = list(read_problems(task.input("problems") / "train.jsonl"))
    shared = share_prompts((problem.chat for problem in problems), held_out_elsewhere(task), job.data.seed)
    train, dropped = examiner.pose(
        (one for one, is_out in zip(problems, shared, strict=True) if not is_out), "training"
    )
    held_out, _ = examiner.pose(read_problems(task.input("problems") / "val.jsonl"), "held-out")
    if not train:
        raise UserError("data.problems: each of its prompts is held out for another stage's scores. Add problems.")
    if shared.any():
        dropped[Verdict.PROMPT_HELD_OUT_ELSEWHERE.reason] = int(shared.sum())

    max_tokens = examiner.answer_limit(train)
    length = min(longest, max(len(one.prompt) for one in train) + max_tokens)
    fields = train_task(
        task,
        ProblemRows(len(train), length, settings.group_size),
        ProblemRows(len(held_out), length, 1),
        chat=style,
        objective=policy_gradient(settings.kl, settings.temperature),
        supervision=partial(Reinforcement, examiner, train, held_out, max_tokens),
    )
    return fields | {"max_tokens": max_tokens, "problems": len(train), "dropped": dropped}


STAGE = Stage(
    name="rl",
    title="Reinforcement learning",
    settings=RlJobSettings,
    plan=plan,
    run=run,
    reads=("sft", "dpo", "adopt", *TOKENIZER_STAGES, "problems", "chats", "held_out_pairs"),
    side_edges=("held out elsewhere",),
    publishes=training_result("rl", "needs data.problems in the config"),
    check=check_continuation,
    trains=True,
    gpu=True,
    threads=None,
    estimate=estimates.answering,
)


if __name__ == "__main__":
    sys.exit(main(STAGE))
