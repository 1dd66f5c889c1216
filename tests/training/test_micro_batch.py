"""The micro-batch fits the device. The peak is that of a real update, counted tensor by tensor."""

import copy
import shutil

import numpy as np
import peft
import pytest
from torch.testing import assert_close

from pipeline.data.batches import PreferencePairs
from pipeline.doctor.tiny_models import tiny_hub_model
from pipeline.errors import UserError
from pipeline.models.hub.network import HubModel
from pipeline.training.backends.torch_backend import TorchBackend
from pipeline.training.plan import micro_batch
from tests.devices.simulated import PeakMemory, accelerator, on_an_accelerator
from tests.models.families import CPU, tiny
from tests.training.test_accelerators import Chats, trainer_for


def model_and_tokenizer(kind):
    if kind in ("qwen3", "moth", "chimera"):
        return tiny(kind)
    model, tokenizer = tiny_hub_model()
    if kind == "lora":
        peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules="all-linear"), model.inner)
    return HubModel(model.settings, model.inner, plain_head=kind != "held logits"), tokenizer


def full_rows(stage, length=128):
    chats = Chats(32, length)
    chats.all.inputs[:] = chats.all.targets[:] = np.random.default_rng(0).integers(300, size=(32, length))
    chats.all.documents[:] = 1
    return chats if stage == "sft" else PreferencePairs(chats, np.full(32, -700, dtype=np.float32))


def update(model, tokenizer, rows, runtime):
    """The run, and the peak of its first update."""
    run = trainer_for(copy.deepcopy(model), tokenizer, rows, runtime, optimizer="sgd", lr=0.01)
    with PeakMemory(run.model) as memory:
        run.backend.update(0, run.batches.batch(0), 1.0)
    return run, memory.peak


@pytest.mark.parametrize(
    ("kind", "stage"),
    [
        ("qwen3", "sft"),
        ("qwen3", "dpo"),
        ("moth", "sft"),
        pytest.param("chimera", "dpo", marks=pytest.mark.slow),
        ("hub", "dpo"),
        ("lora", "sft"),
        ("held logits", "sft"),
    ],
)
def test_a_batch_that_overflows_a_gpu_is_split_to_fit_and_gives_the_same_update(kind, stage):
    given = (*model_and_tokenizer(kind), full_rows(stage))
    whole, needed = update(*given, accelerator())
    split, peak = update(*given, accelerator(memory=0.9 * needed))
    assert whole.micro_rows == 8 > split.micro_rows
    assert peak < 0.9 * needed
    assert_close(split.backend.weights(), whole.backend.weights(), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["qwen3", "lora"])
def test_a_batch_that_fills_less_than_a_third_of_a_gpu_stays_whole(kind):
    given = (*model_and_tokenizer(kind), full_rows("sft"))
    needed = update(*given, accelerator())[1]
    assert update(*given, accelerator(memory=3 * needed))[0].fitted == micro_batch.MicroBatch(8, False)


def test_a_row_that_does_not_fit_alone_gets_gradient_checkpointing():
    given = (*tiny("qwen3", layers=12, width=32, max_seq_len=1024), full_rows("sft", 1024))
    one_row = trainer_for(copy.deepcopy(given[0]), *given[1:], accelerator(), batch_size=1)
    with PeakMemory(one_row.model) as memory:
        one_row.backend.update(0, one_row.batches.batch(0), 1.0)
    run = trainer_for(*given, accelerator(memory=0.9 * memory.peak), batch_size=1)
    with PeakMemory(run.model) as checkpointed:
        run.backend.update(0, run.batches.batch(0), 1.0)
    assert checkpointed.peak < 0.9 * memory.peak
    assert_close(run.backend.weights(), one_row.backend.weights())


def test_a_cpu_s_batch_is_split_too(monkeypatch):
    given = (*model_and_tokenizer("lora"), full_rows("sft"))
    needed = update(*given, CPU)[1]
    monkeypatch.setattr(micro_batch, "host_memory", lambda: int(0.9 * needed))
    assert update(*given, CPU)[1] < 0.9 * needed


@pytest.mark.parametrize(
    ("bytes_per_weight", "message"),
    [(10, "weights and training state need .* LoRA"), (13, r"one sequence of 1,024 tokens need .* sft\.seq_len")],
)
def test_what_cannot_fit_a_gpu_is_refused_before_training(bytes_per_weight, message):
    model, tokenizer = tiny("qwen3", max_seq_len=1024)
    card = accelerator(memory=bytes_per_weight * model.parameter_counts()["parameters"])
    with pytest.raises(UserError, match=f"sft: out of memory: .*{message}"):
        trainer_for(model, tokenizer, full_rows("sft", 1024), card)


def test_scoring_takes_fewer_pairs_on_a_small_gpu():
    model = model_and_tokenizer("held logits")[0]
    cards = (accelerator(), accelerator(memory=12e6))
    rows = [micro_batch.scoring_rows("dpo", model, card, TorchBackend, full_rows("dpo"), 8) for card in cards]
    assert rows[0] == 8 > rows[1]


@pytest.mark.slow
def test_a_run_on_a_small_gpu_says_that_it_splits_its_batch_and_ends_at_the_same_loss(project, monkeypatch, caplog):
    caplog.set_level("INFO", "pipeline")
    losses = []
    for number, memory in enumerate((80e9, 12e6)):
        on_an_accelerator(monkeypatch, memory=memory)
        project.configure(pretrain={"steps": 3, "batch_size": 16, "seq_len": 64, "dropout": 0, "short_rows": 0})
        losses.append(project.build("pretrain").metrics("pretrain")[-1]["val_loss"])
        assert ("to fit the memory" in caplog.text) == bool(number)
        shutil.rmtree(project.results)
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
