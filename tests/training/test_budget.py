"""Time budgets, on a clock that only the steps advance."""

import json
import logging
import random
import re

import pytest
import yaml

from pipeline.config.experiments import smoke
from pipeline.config.families import model_settings
from pipeline.config.loading import read_config
from pipeline.config.training import PretrainSettings
from pipeline.devices import runtime
from pipeline.errors import UserError
from pipeline.training import clock
from pipeline.training.backends.native import NativeBackend
from pipeline.training.backends.torch_backend import TorchBackend
from pipeline.training.plan.step_budget import StepBudget
from tests.projects import stories, write_jsonl
from tests.training.interruptions import crash


class Machine:
    def __init__(self):
        self.seconds = 0.0
        self.step_seconds = lambda: 0.3
        self.cut_at = None

    def stepping(self, real):
        def update(backend, *arguments):
            if self.cut_at and self.seconds >= self.cut_at:
                self.cut_at = None
                crash()
            self.seconds += self.step_seconds()
            return real(backend, *arguments)

        return update


@pytest.fixture
def machine(monkeypatch, caplog):
    caplog.set_level(logging.INFO, "pipeline")
    simulated = Machine()
    monkeypatch.setattr(clock, "now", lambda: simulated.seconds)
    monkeypatch.delenv(clock.STARTED_VARIABLE, raising=False)
    monkeypatch.setattr(runtime.Runtime, "matmul_flops", lambda _: 1e9)
    for kind in (NativeBackend, TorchBackend):
        monkeypatch.setattr(kind, "update", simulated.stepping(kind.update))
    return simulated


def timed(project, **sections):
    pretrain = {"minutes": 1, "seq_len": 32, "log_every": 1, "checkpoint_every": 10, "snapshots": [0.5, 1]}
    config = yaml.safe_load((project.folder / "my.yaml").read_text())
    config |= {"tokenizer": {}, "model": {"size": "auto"}, "pretrain": pretrain | {"batch_size": 2}} | sections
    (project.folder / "my.yaml").write_text(json.dumps(config))
    return config


@pytest.mark.parametrize(("change_at", "factor"), [(0, 1), (10, 2), (30, 2), (52, 2), (30, 0.5)])
def test_a_run_ends_on_time_with_its_learning_rate_decayed_when_the_speed_changes(project, machine, change_at, factor):
    noise = random.Random(0)
    machine.step_seconds = lambda: noise.uniform(0.27, 0.33) * (factor if machine.seconds > change_at else 1)
    timed(project)
    rates = [record["lr"] for record in project.build("pretrain").metrics("pretrain")[1:]]
    assert machine.seconds == pytest.approx(60, rel=0.05)
    decay = rates[rates.index(max(rates)) :]
    assert decay == sorted(decay, reverse=True)
    assert decay[-1] < 0.1 * decay[0]


def test_brief_slowdowns_seldom_change_the_number_of_steps(machine):
    timer = clock.Clock(3600)
    left, changes = 36_000, 0
    while left:
        fitting = timer.steps_that_fit(left, 1000)
        changes += fitting != left
        left = fitting - 1
        machine.seconds += 0.15 if machine.seconds // 30 % 2 else 0.08
    assert machine.seconds == pytest.approx(3600, rel=0.02)
    assert changes < 15


def test_time_before_a_kill_counts_and_the_printed_settings_repeat_the_run(project, machine, caplog):
    machine.step_seconds = lambda: 0.6 if machine.seconds > 20 else 0.3
    machine.cut_at = 40
    config = timed(project)
    with pytest.raises(RuntimeError, match="power cut"):
        project.build("pretrain")
    machine.seconds += 1000
    project.build("pretrain")
    assert machine.seconds - 1000 == pytest.approx(60, rel=0.05)
    assert re.search("earlier attempts took 4[01] s", caplog.text)
    weights = [project.weights("pretrain", name) for name in ("model", "ckpt_50", "ckpt_100")]

    (advice,) = [message for message in caplog.messages if "To repeat it" in message]
    printed = yaml.safe_load(advice.partition("\n")[2])
    assert len(printed["pretrain"]["replans"]) > 1
    printed["pretrain"]["snapshots"] = [0.5, 1]
    (project.folder / "my.yaml").write_text(json.dumps(config | printed))
    project.build("pretrain")
    assert project.json("pretrain/manifest.json")["settings"]["pretrain"]["minutes"] is None
    assert [project.weights("pretrain", name) for name in ("model", "ckpt_50", "ckpt_100")] == weights


def test_a_budget_too_short_for_a_step_is_refused(project, machine):
    machine.step_seconds = lambda: 100
    timed(project)
    with pytest.raises(UserError, match=r"pretrain\.minutes: 1.0 is too short"):
        project.build("pretrain")


class ChosenError(Exception):
    pass


@pytest.fixture
def chosen(project, machine, monkeypatch):
    """Gives the model that a run would train in so many minutes."""

    def stop_there(spec, choices, runtime):
        raise ChosenError(choices)

    def model_for(minutes, **keys):
        timed(project, pretrain={"minutes": minutes, "seq_len": 32}, model={"size": "auto"} | keys)
        with pytest.raises(ChosenError) as raised:
            project.build("pretrain")
        return model_settings(raised.value.args[0].model)

    monkeypatch.setattr("pipeline.training.run.Trainer", stop_there)
    monkeypatch.setattr(
        "pipeline.training.budget.steps_that_fit", lambda spec, guess, *_: guess.total_rows / guess.global_batch
    )
    monkeypatch.setattr(runtime.Runtime, "matmul_flops", lambda _: 2e11)
    return model_for


def test_the_size_grows_with_the_time_until_the_text_limits_it(project, chosen):
    limited = chosen(600).block_parameters
    write_jsonl(project.folder / "corpus" / "c.jsonl", [{"text": text} for text in stories(3000)])
    sizes = [chosen(minutes).block_parameters for minutes in (0.1, 1, 600, 60_000)]
    assert limited <= sizes[0] < sizes[1] < sizes[2] == sizes[3]


def test_size_auto_takes_lfm2_for_a_small_model_whose_family_and_shape_are_open(project, chosen, monkeypatch):
    assert chosen(1).arch == chosen(1, dropout=0.1).arch == "lfm2"
    assert smoke(read_config([project.folder / "my.yaml"])).validate().model.arch == "lfm2"
    assert chosen(1, arch="qwen3").arch == chosen(1, head_dim=16).arch == "qwen3"
    monkeypatch.setattr("pipeline.training.budget.MOST_PARAMETERS_PER_TOKEN", 1e6)
    assert (chosen(6000).arch, chosen(6001, arch="lfm2").arch) == ("qwen3", "lfm2")


def test_what_is_left_of_a_schedule_is_spread_over_the_steps_that_are_left():
    step_budget = StepBudget([(0, 100), (40, 70), (60, 80)])
    assert [step_budget.position(step) for step in (0, 40, 55, 60, 70, 80)] == [0, 40, 70, 80, 90, 100]


@pytest.mark.parametrize("replans", [[[1, 9]], [[0, 8]], [[0, 3], [5, 9]], [[0, 20], [9, 9]]])
def test_replans_that_no_run_could_have_made_are_refused(replans):
    with pytest.raises(ValueError, match="Copy both"):
        PretrainSettings(steps=9, replans=replans)
