"""Checks one device against the CPU. It runs in a process of its own, because a device's library can crash."""

import argparse
import copy
import logging
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.config.families import FAMILIES, FOREIGN_FAMILY, SAVED_FAMILIES, family
from pipeline.config.own_code import load_object
from pipeline.config.training import PretrainSettings
from pipeline.data.batch import Batch
from pipeline.devices.distributed import ONE_PROCESS
from pipeline.devices.runtime import Runtime, missing_compiler
from pipeline.doctor.tiny_models import sample_tokens, tiny_hub_model, tiny_model
from pipeline.errors import UnavailableError, UserError
from pipeline.generation.batching import continuations
from pipeline.generation.sampling import Sampling
from pipeline.models.base import LanguageModel
from pipeline.tokenization.base import TokenIds
from pipeline.training.backends.base import Backend
from pipeline.training.backends.native import NativeBackend
from pipeline.training.backends.registry import BACKENDS
from pipeline.training.objectives import CROSS_ENTROPY
from pipeline.training.optim.param_groups import param_group_configs

# The largest relative errors of the loss and of the gradient.
TOLERANCES = {"fp32": (1e-4, 2e-3), "bf16": (5e-3, 0.1), "fp16": (2e-3, 0.05)}
ROW = 128
CHAT_LENGTHS = (70, 18, 31)
PROMPT_LENGTHS = (3, 9, 14)
TRAINING_STEPS = 4
SGD_LEARNING_RATE = 1024.0  # So large that the gradient can be read from one step's change of the weights.
# The model's shape, the batch size and the sequence length of the speed test.
TIMED_ON_CPUS = {"layers": 4, "width": 256}, 8, 256
TIMED_ON_ACCELERATORS = {"layers": 6, "width": 768}, 8, 1024


class CheckFailedError(Exception):
    """The device's result differs from the CPU's."""


def _batch(chats: Sequence[TokenIds], *, packs: bool) -> Batch:
    batch = Batch.blank(1 if packs else len(chats), ROW, chats[0].shape[1:], documents=packs)
    end = 0
    for number, chat in enumerate(chats):
        start = end if packs else 0
        end = batch.put(0 if packs else number, start, chat)
        if batch.documents is not None:
            batch.documents[0, start:end] = number + 1
    return batch


def _plain_gradient(model: LanguageModel, chats: Sequence[TokenIds]) -> tuple[float, Tensor]:
    """The mean loss and its gradient on the CPU in float32, with each chat alone and no fused operation."""
    passes = [model(row[:, :-1], None, row[:, 1:]) for row in (torch.from_numpy(chat)[None] for chat in chats)]
    count = sum(len(chat) - 1 for chat in chats)
    total = torch.stack([one.total for one in passes]).sum() / count
    gradients = torch.autograd.grad(total, list(model.trained_parameters().values()), materialize_grads=True)
    loss = sum(float(one.nll_BT.detach().sum()) for one in passes) / count
    return loss, torch.cat([gradient.to_dense().flatten() for gradient in gradients])


@dataclass(frozen=True)
class DeviceChecks:
    kind: type[Backend]
    runtime: Runtime
    compiled: bool

    def _backend(self, model: LanguageModel, precision: str, tokens: int, **keys: Any) -> Backend:
        """A back end for a copy of the model, with the kernels that `kernels: auto` would choose."""
        kind = self.kind
        if kind.compiles and self.runtime.on_cpu and model.settings.native_step and not self.compiled:
            try:
                NativeBackend.check(model, ROW)
                kind = NativeBackend
            except UnavailableError:
                pass
        return kind(
            copy.deepcopy(model),
            param_group_configs(PretrainSettings(**keys), model.settings.width, tokens, 100, "pretrained"),
            replace(self.runtime, precision=precision),
            micro_tokens=tokens,
            grad_clip=0,
            seed=0,
            compiled=self.compiled and model.settings.repays_compiling,
            objective=replace(CROSS_ENTROPY, has_reference=True),  # Turns off dropout and random depths.
        )

    def _compare(self, model: LanguageModel, batch: Batch, precision: str, expected: tuple[float, Tensor]) -> str:
        backend = self._backend(model, precision, len(batch) * ROW, optimizer="sgd", lr=SGD_LEARNING_RATE)
        loss = float(backend.update(0, batch, 1.0)["loss"])
        after = backend.weights()
        changes = [(weight.detach() - after[name]).flatten() for name, weight in model.trained_parameters().items()]
        errors = (
            abs(loss / expected[0] - 1),
            float((torch.cat(changes) / SGD_LEARNING_RATE - expected[1]).norm() / expected[1].norm()),
        )
        words = f"{precision} {errors[0]:.0e}, {errors[1]:.0e}"
        if not all(error <= limit for error, limit in zip(errors, TOLERANCES[precision], strict=True)):
            raise CheckFailedError(f"the loss or the gradient differs from the CPU's: {words}")
        return words

    def _learn(self, model: LanguageModel, batch: Batch) -> str:
        backend = self._backend(model, self.runtime.precision, len(batch) * ROW)
        losses = [float(backend.update(step, batch, 1.0)["loss"]) for step in range(TRAINING_STEPS)]
        if not losses[-1] < losses[0]:
            raise CheckFailedError(f"training doesn't lower the loss: {losses}")
        return f"loss {losses[0]:.2f} to {losses[-1]:.2f}"

    def _decode(self, model: LanguageModel, text: TokenIds) -> None:
        prompts = [text[:length] for length in PROMPT_LENGTHS]
        alone = [continuations(model, [prompt], Sampling(6))[0] for prompt in prompts]
        together = continuations(copy.deepcopy(model).to(self.runtime.device), prompts, Sampling(6))
        if not all(map(np.array_equal, alone, together)):
            raise CheckFailedError("it decodes other tokens than the CPU")

    def check_family(self, arch: str) -> str:
        try:
            model, tokenizer = tiny_model({"arch": arch, "size": "micro"}) if arch in FAMILIES else tiny_hub_model()
        except UserError:
            if extra := family(arch, SAVED_FAMILIES).extra:
                return f"left out: it needs the extra '{extra}', on Linux"
            raise
        chats = [sample_tokens(tokenizer, length, story)[0].numpy() for story, length in enumerate(CHAT_LENGTHS)]
        batch = _batch(chats, packs=model.settings.packs)
        expected = _plain_gradient(model, chats)
        precisions = dict.fromkeys(["fp32", self.runtime.precision])
        errors = "; ".join(self._compare(model, batch, precision, expected) for precision in precisions)
        learnt = self._learn(model, batch)
        self._decode(model, chats[0])
        return f"ok  {errors}; {learnt}; same tokens"

    def measure_speed(self) -> str:
        shape, rows, length = TIMED_ON_CPUS if self.runtime.on_cpu else TIMED_ON_ACCELERATORS
        model, tokenizer = tiny_model(shape, randomised=False)
        tokens = np.random.default_rng(0).integers(tokenizer.vocab_size, size=(rows, length + 1))
        backend = self._backend(model, self.runtime.precision, rows * length)
        peak_flops = self.runtime.matmul_flops(0.5)
        times = []
        for step in range(5):
            started = time.perf_counter()
            float(backend.update(step, Batch(tokens[:, :-1], tokens[:, 1:]), 0.1)["grad_norm"])
            self.runtime.synchronize()
            times.append(time.perf_counter() - started)
        speed = rows * length / min(times)
        peak_flops = max(peak_flops, self.runtime.matmul_flops(0.5))
        utilization = speed * model.settings.flops_per_token(tokenizer.vocab_size, length) / peak_flops
        code = (
            "the native step" if isinstance(backend, NativeBackend) else "compiled" if self.compiled else "uncompiled"
        )
        return (
            f"{speed:,.0f} tokens/s at {shape['layers']} × {shape['width']}, {code}: "
            f"{utilization:.0%} of the peak {peak_flops / 1e12:.3g} TFLOP/s"
        )


def _report(name: str, check: Callable[[], str]) -> bool:
    try:
        print(f"{name:11} {check()}", flush=True)
    except Exception as error:  # Whatever a device's library raises belongs in the report.
        print(f"{name:11} FAILED  {type(error).__name__}: {' '.join(str(error).split())[:400]}", flush=True)
        return False
    return True


def try_device(device: str, *, compiled: bool) -> bool:
    name = PretrainSettings().backend(device)
    kind: type[Backend] = load_object(BACKENDS[name])
    runtime = kind.start(device, "auto", 0, ONE_PROCESS)
    missing = missing_compiler(runtime.device)
    print(f"{'precision':11} {runtime.precision}")
    if kind.compiles:
        print(
            f"{'compile':11} {f'lacks {missing}' if missing else 'on' if compiled else 'possible; --compile tries it'}"
        )
    checks = DeviceChecks(kind, runtime, compiled and kind.compiles and not missing)
    supported = [arch for arch in (*FAMILIES, FOREIGN_FAMILY) if name in family(arch, SAVED_FAMILIES).backends]
    results = [_report(arch, partial(checks.check_family, arch)) for arch in supported]
    return all([*results, _report("speed", checks.measure_speed)])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--compile", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    try:
        sys.exit(0 if try_device(arguments.device, compiled=arguments.compile) else 1)
    except UserError as error:
        print(f"FAILED  {error}")
        sys.exit(1)
