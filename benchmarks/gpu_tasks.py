"""The three tasks of `benchmarks.gpu`, each as snakelm and as `transformers` do it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from pipeline.config.training import PretrainSettings
from pipeline.data.batch import Batch
from pipeline.data.chats.packing import best_fit
from pipeline.devices.runtime import Runtime
from pipeline.devices.transfer import to_device
from pipeline.errors import UserError
from pipeline.generation.batching import continuations
from pipeline.generation.sampling import Sampling
from pipeline.models.dense.network import Dense, stock_config
from pipeline.models.dense.settings import DenseSettings
from pipeline.models.packing import Packing
from pipeline.training.backends.torch_backend import TorchBackend
from pipeline.training.optim.param_groups import param_group_configs

BATCHES = 4
GPT2_SMALL = DenseSettings(layers=12, width=768, intermediate_size=2048, tie_embeddings=True)
BYTES_PER_TOKEN = 2_000_000  # That `transformers` as shipped needs in training, with room to spare.


@dataclass(frozen=True)
class Size:
    device: str
    name: str
    precision: str
    model: DenseSettings
    vocabulary: int
    length: int
    """Of a row in pretraining. Those of fine-tuning are twice as long, and a chat has about a quarter of it."""
    micro_tokens: int
    step_tokens: int
    prompts: int
    new_tokens: int
    seconds: float

    @classmethod
    def for_device(cls, device: str, *, small: bool) -> "Size":
        runtime = Runtime.start(device)
        name = torch.cuda.get_device_name(runtime.device) if runtime.device.type == "cuda" else runtime.name
        if small:
            model = DenseSettings(layers=2, width=64, tie_embeddings=True)
            return cls(runtime.name, name, runtime.precision, model, 1001, 128, 512, 1024, 8, 16, 0.2)
        if (free := runtime.free_memory()) is None:
            raise UserError("torch finds no GPU here. `snakelm doctor` says why, and --small runs on a CPU.")
        micro_tokens = 2 ** int(np.clip(np.log2(free / BYTES_PER_TOKEN), 11, 15))
        return cls(
            runtime.name, name, runtime.precision, GPT2_SMALL, 50_257, 1024, micro_tokens, 4 * micro_tokens, 64, 128, 3
        )

    def describe(self) -> str:
        return (
            f"{self.name} in {self.precision}, torch {torch.__version__}: {self.model.parameters(self.vocabulary):,} "
            f"parameters, steps of {self.step_tokens:,} tokens in parts of {self.micro_tokens:,}. "
            "snakelm trains with Muon, and transformers with fused AdamW."
        )

    def theirs(self, runtime: Runtime) -> Qwen3ForCausalLM:
        config = Qwen3Config.from_dict(stock_config(self.model, self.vocabulary))
        return Qwen3ForCausalLM(config).to(runtime.device)


def _timed(size: Size, runtime: Runtime, work: Callable[[int], int], flops_per_token: float) -> dict[str, float]:
    """`work` returns the tokens that it got through. Its first two calls warm it up."""
    ends = [time.perf_counter()]
    tokens = []
    while len(tokens) < 3 or ends[-1] - ends[2] < size.seconds:
        tokens.append(work(len(tokens)))
        runtime.synchronize()
        ends.append(time.perf_counter())
    speed = sum(tokens[2:]) / (ends[-1] - ends[2])
    figures = {"speed": speed, "peak_memory": runtime.peak_memory(), "first_step": ends[1] - ends[0]}
    rate = runtime.matmul_flops(size.seconds / 10)
    return figures | {"rate": rate, "share": speed * flops_per_token / rate}


def _our_updates(size: Size, runtime: Runtime, compiled: bool) -> Callable[[int, Batch], object]:
    rules = param_group_configs(PretrainSettings(), size.model.width, size.step_tokens, 1000, "random")
    model = Dense(size.model, size.vocabulary)
    backend = TorchBackend(
        model, rules, runtime, micro_tokens=size.micro_tokens, grad_clip=1, seed=0, compiled=compiled
    )
    return lambda step, batch: backend.update(step, batch, 0.01)


def _their_updates(size: Size, runtime: Runtime, compiled: bool) -> Callable[[int, Batch], object]:
    model = size.theirs(runtime)
    forward = torch.compile(model) if compiled else model
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    scaler = torch.amp.GradScaler(runtime.device.type, enabled=runtime.precision == "fp16")

    def update(step: int, batch: Batch) -> None:
        parts = batch.split(size.micro_tokens)
        for part in parts:
            given = {"input_ids": part.inputs, "labels": part.inputs, "shift_labels": part.targets}
            if part.documents is not None:
                given["position_ids"] = Packing(torch.from_numpy(part.documents)).host_positions_BT
            tensors = {name: to_device(ids, runtime.device) for name, ids in given.items()}
            with runtime.autocast():
                loss = forward(**tensors, use_cache=False).loss
            scaler.scale(loss / len(parts)).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return update


def _training(size: Size, ours: bool, compiled: bool, batches: list[Batch], span: int) -> dict[str, float]:
    """`span` is how far attention reaches."""
    runtime = Runtime.start(size.device)
    update = (_our_updates if ours else _their_updates)(size, runtime, compiled)

    def work(step: int) -> int:
        update(step, batches[step % BATCHES])
        return int(batches[step % BATCHES].unpadded_lengths.sum())

    return _timed(size, runtime, work, size.model.flops_per_token(size.vocabulary, span))


def pretraining(size: Size, ours: bool, compiled: bool) -> dict[str, float]:
    shape = BATCHES, size.step_tokens // size.length, size.length + 1
    tokens = np.random.default_rng(0).integers(size.vocabulary, size=shape)
    return _training(
        size, ours, compiled, [Batch(one[:, :-1].copy(), one[:, 1:].copy()) for one in tokens], size.length
    )


def fine_tuning(size: Size, ours: bool, compiled: bool) -> dict[str, float]:
    """Chats of log-normal lengths, of which the second half is trained."""
    random = np.random.default_rng(0)
    length = 2 * size.length
    usual = size.length // 4
    lengths = random.lognormal(np.log(usual), 0.7, 2 * BATCHES * size.step_tokens // usual).clip(8, length).astype(int)
    rows = best_fit(lengths.tolist(), length)
    whole = Batch.blank(BATCHES * size.step_tokens // length, length, (), documents=True)
    for row, index in enumerate(random.permutation(len(rows))[: len(whole)]):
        start = 0
        for number, count in enumerate(lengths[rows[index]], 1):
            end = whole.put(
                row, start, random.integers(size.vocabulary, size=count + 1), np.arange(count + 1) > count / 2
            )
            whole.documents[row, start:end] = number
            start = end
    return _training(size, ours, compiled, whole.split(size.step_tokens), int(np.average(lengths, weights=lengths)))


def stock_continuations(model: Qwen3ForCausalLM, prompts: list[np.ndarray], count: int, **options: object) -> list:
    """Greedy, with the prompts padded at their start."""
    longest = max(map(len, prompts))
    rows = torch.from_numpy(np.stack([np.pad(one.astype(np.int64), (longest - len(one), 0)) for one in prompts]))
    mask = torch.arange(longest) >= torch.tensor([[longest - len(one)] for one in prompts])
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    given = {"input_ids": rows.to(model.device), "attention_mask": mask.long().to(model.device)}
    return model.generate(**given, max_new_tokens=count, do_sample=False, **options)[:, longest:].tolist()


def decoding(size: Size, ours: bool, compiled: bool) -> dict[str, float]:
    """With a static cache, `transformers` compiles its step on a GPU."""
    runtime = Runtime.start(size.device, "fp32")
    random = np.random.default_rng(0)
    prompts = [random.integers(size.vocabulary, size=count) for count in random.integers(8, 64, size.prompts)]
    model = (Dense(size.model, size.vocabulary).to(runtime.device) if ours else size.theirs(runtime)).eval()
    options = {"cache_implementation": "static"} if compiled else {}

    def work(_: int) -> int:
        if ours:
            return sum(map(len, continuations(model, prompts, Sampling(size.new_tokens))))
        return sum(map(len, stock_continuations(model, prompts, size.new_tokens, **options)))

    return _timed(size, runtime, work, size.model.flops_per_token(size.vocabulary, size.new_tokens) / 3)
