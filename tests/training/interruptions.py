"""Stops or crashes a training run at a chosen step, in this process."""

import os
import signal

from pipeline.training.backends.native import NativeBackend
from pipeline.training.backends.torch_backend import TorchBackend
from tests.projects import Project


def at_step(monkeypatch, wanted, action, kinds=(TorchBackend, NativeBackend)):
    """Calls `action` once, at the start of the first update that comes after `wanted` finished steps."""
    pending = [wanted]

    def interrupted(real):
        def update(self, step, *rest):
            if pending and step == pending[0]:
                pending.clear()
                action()
            return real(self, step, *rest)

        return update

    for kind in kinds:
        monkeypatch.setattr(kind, "update", interrupted(kind.update))


def stop():
    os.kill(os.getpid(), signal.SIGUSR1)


def crash():
    raise RuntimeError("power cut")


def untimed(records):
    return [{key: value for key, value in r.items() if key not in ("seconds", "tokens_per_second")} for r in records]


def resumable(folder, arch="qwen3", **pretrain):
    """A project whose two stages accumulate gradients and cross an epoch's end, with dropout if the family has it."""
    project = Project.create(folder)
    model = {"arch": arch, "size": "micro"} | ({"dropout": 0.1} if arch in ("qwen3", "llama", "luna") else {})
    if arch == "chimera":
        model |= {"layers": 4, "layer_pattern": "GD XM TM SK"}
    shared = {"batch_size": 2, "grad_accum": 2, "checkpoint_every": 3, "log_every": 1, "eval_tokens": 256}
    return project.configure(
        model=model,
        data={
            "text": {"path": "corpus/b.jsonl", "max_documents": 15},
            "chats": {"path": "chats.jsonl", "max_documents": 15},
        },
        pretrain=shared | {"steps": 14, "seq_len": 64, "snapshots": [0.3, 1]} | pretrain,
        sft=shared | {"epochs": 2.5},
    )
