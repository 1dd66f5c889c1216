"""What a run records of itself in its manifest."""

from dataclasses import asdict
from typing import Any

from pipeline.devices.runtime import Runtime
from pipeline.training.checkpoints import History
from pipeline.training.plan.assembly import Assembly
from pipeline.training.plan.spec import Choices, TrainingSpec

KEYED = False


def run_flops(spec: TrainingSpec, run: Assembly) -> float:
    per_token = run.shape.flops_per_token(spec.tokenizer.vocab_size, spec.train.length)
    return per_token * run.batches.tokens(run.schedule.steps) * spec.backend.relative_work


def manifest_fields(
    spec: TrainingSpec, choices: Choices, run: Assembly, runtime: Runtime, history: History
) -> dict[str, Any]:
    schedule = run.schedule
    criterion = run.supervision.criterion.key
    continued = choices.continued and {"id": spec.settings.continue_from, "step": choices.continued.step}
    return {
        **({"continued_from": continued} if continued else {}),
        "device": runtime.name,
        "precision": runtime.precision,
        "threads": runtime.threads,
        "processes": spec.distributed.world_size,
        "sharding": "fsdp" if spec.sharded else "ddp",
        "compiled": run.kernels.compiled,
        "kernels": "native" if run.kernels.instructions else spec.settings.backend(spec.device),
        "instructions": run.kernels.instructions,
        **run.model.parameter_counts(),
        "steps": schedule.steps,
        "tokens": run.batches.tokens(schedule.steps),
        "epochs": round(run.batches.epoch(schedule.steps), 4),
        "flops": run_flops(spec, run),
        "seconds": round(history.seconds, 2),
        "best_step": history.best["step"],
        f"best_{criterion}": history.best[criterion],
        "peak_memory_bytes": runtime.peak_memory(),
        "resolved": {
            **asdict(choices),
            **asdict(run.shortcuts),
            "dropout": run.repetition.dropout,
            "replans": schedule.pace.plans,
            "seq_len": spec.train.length,
            "schedule": asdict(schedule.rates),
            "eval_every": schedule.eval_every,
            "eval_tokens": schedule.eval_rows * spec.train.length,
            "optimizer": {role.value: rule.describe() for role, rule in run.rules.items()},
        },
    }
