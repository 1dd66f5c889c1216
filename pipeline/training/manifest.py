"""What a run records of itself in its manifest."""

from dataclasses import asdict
from typing import Any

from pipeline.training.trainer import Trainer

KEYED = False


def run_flops(trainer: Trainer) -> float:
    spec = trainer.spec
    per_token = trainer.shape.flops_per_token(spec.tokenizer.vocab_size, spec.train.length)
    return per_token * trainer.batches.tokens(trainer.schedule.steps) * spec.backend.relative_work


def manifest_fields(trainer: Trainer) -> dict[str, Any]:
    spec = trainer.spec
    resolved = trainer.resolved
    runtime = trainer.runtime
    history = trainer.history
    schedule = trainer.schedule
    criterion = trainer.supervision.criterion.key
    continued = resolved.continued and {"id": spec.settings.continue_from, "step": resolved.continued.step}
    return {
        **({"continued_from": continued} if continued else {}),
        "device": runtime.name,
        "precision": runtime.precision,
        "threads": runtime.threads,
        "processes": spec.distributed.world_size,
        "sharding": "fsdp" if spec.sharded else "ddp",
        "compiled": trainer.kernels.compiled,
        "kernels": "native" if trainer.kernels.instructions else spec.settings.backend(spec.device),
        "instructions": trainer.kernels.instructions,
        **trainer.model.parameter_counts(),
        "steps": schedule.steps,
        "tokens": trainer.batches.tokens(schedule.steps),
        "epochs": round(trainer.batches.epoch(schedule.steps), 4),
        "flops": run_flops(trainer),
        "seconds": round(history.seconds, 2),
        "best_step": history.best["step"],
        f"best_{criterion}": history.best[criterion],
        "peak_memory_bytes": runtime.peak_memory(),
        "resolved": {
            **asdict(resolved),
            **asdict(trainer.shortcuts),
            "dropout": trainer.repetition.dropout,
            "replans": schedule.step_budget.plans,
            "seq_len": spec.train.length,
            "schedule": asdict(schedule.rates),
            "eval_every": schedule.eval_every,
            "eval_tokens": schedule.eval_rows * spec.train.length,
            "optimizer": {role.value: rule.describe() for role, rule in trainer.rules.items()},
        },
    }
