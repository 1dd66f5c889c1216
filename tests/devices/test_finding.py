"""Which device and precision a machine gets, and how local jobs share its GPUs."""

import json
import os
import re
import sys
from importlib.util import find_spec
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import Mock

import pytest
import torch

from pipeline.devices.distributed import Distributed
from pipeline.devices.finding import pick_device
from pipeline.devices.runtime import Runtime, has_bf16, missing_compiler
from pipeline.devices.survey import survey
from pipeline.engine.jobs import gpus
from pipeline.engine.snakemake.placement import Placement
from pipeline.errors import UserError
from pipeline.store.entries import Entry
from pipeline.store.jobs import STORE
from tests.devices.simulated import cuda_cards
from tests.projects import ROOT


@pytest.mark.parametrize(
    ("capability", "precision", "compiles"), [((9, 0), "bf16", True), ((7, 5), "fp16", True), ((6, 0), "fp32", False)]
)
def test_each_card_gets_the_precision_of_its_tensor_cores_and_never_tf32(monkeypatch, capability, precision, compiles):
    cuda_cards(monkeypatch.setattr, capability=capability)
    runtime = Runtime.start()
    assert (runtime.name, runtime.precision) == ("cuda", precision)
    assert ("support" not in (missing_compiler(runtime.device) or "")) == compiles
    assert not (torch.backends.cuda.matmul.allow_tf32 or torch.backends.cudnn.allow_tf32)


@pytest.mark.parametrize("arguments", [("cuda:1",), ("auto", "auto", 1, Distributed(1, 2, 1, 2))])
def test_the_second_card_becomes_the_current_one_and_is_the_one_asked_about(monkeypatch, arguments):
    state = cuda_cards(monkeypatch.setattr, 2, [(7, 5), (8, 6)])
    runtime = Runtime.start(*arguments)
    assert (runtime.name, runtime.precision, state.current) == ("cuda:1", "bf16", 1)


@pytest.mark.parametrize(
    ("cards", "message"),
    [
        ({"driver": False}, r"too old \(found version 12040\).*pip install 'torch==[\d.]+\+cu126' --index-url"),
        ({"kernels": False, "capability": (7, 0)}, r"no kernels for the Tesla V100 \(capability 7.0\).*\+cu126"),
        ({"kernels": False, "capability": (12, 0)}, r"no kernels .*\+cu130"),
    ],
)
def test_an_unusable_cuda_build_stops_a_run_with_its_remedy_and_lets_a_chat_go_on(monkeypatch, caplog, cards, message):
    cuda_cards(monkeypatch.setattr, **cards)
    for device in ("auto", "cuda"):
        with pytest.raises(UserError, match=message):
            survey(device)
    assert pick_device("auto").type == "cpu"
    assert re.search(message, caplog.text)


def test_a_full_first_card_is_no_reason_to_refuse_the_second(monkeypatch):
    cuda_cards(monkeypatch.setattr, 2, busy=[0])
    assert survey("cuda:1")["kind"] == "cuda"
    with pytest.raises(UserError, match="whether it is busy"):
        survey("cuda:0")


def test_a_build_without_cuda_beside_nvidia_s_driver_trains_on_the_cpu_and_says_so(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr("pipeline.devices.finding.usable_count", lambda kind: 0)
    found = survey("auto")
    assert found["kind"] == "cpu"
    assert "built without CUDA. To use a GPU: pip install" in found["notice"]


def test_a_mac_s_cpu_takes_float32_although_it_has_bf16_instructions(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": True})
    for system in ("linux", "darwin"):
        monkeypatch.setattr(sys, "platform", system)
        assert has_bf16(torch.device("cpu")) == (system == "linux")


# This `sitecustomize` makes the survey find two cards. Each training job then notes which card it was given and when,
# instead of training. The first job waits until a second one runs beside it.
TWO_CARDS = """
import json, os, sys, time
from pathlib import Path

def note_card(stage, job, entry, threads):
    started = time.time()
    Path(f"{job.key}.started").touch()
    while len(list(Path().glob("*.started"))) < 2 and time.time() < started + 60:
        time.sleep(0.02)
    Path(f"{job.key}.card").write_text(json.dumps([started, time.time(), os.environ["CUDA_VISIBLE_DEVICES"]]))
    entry.done.touch()

if "pipeline.devices.survey" in sys.orig_argv:
    print(json.dumps({"kind": "cuda", "count": 2, "notice": None}), flush=True)
    os._exit(0)
if "pipeline.stages.train.pretrain" in sys.orig_argv:
    from pipeline.engine.jobs import runner
    runner.execute = note_card
"""


class Turn(NamedTuple):
    started: float
    ended: float
    card: str


@pytest.mark.end_to_end
def test_a_sweep_runs_one_job_on_each_card_however_many_cores_there_are(project, tmp_path):
    project.configure(device="auto", data={"chats": None}, sweep={"seed": [1, 2, 3]}).build("tokens")
    (tmp_path / "sitecustomize.py").write_text(TWO_CARDS)
    environment = os.environ | {"PYTHONPATH": f"{tmp_path}:{ROOT}", "CUDA_VISIBLE_DEVICES": "5,7"}
    jobs = [job for job in project.plan().slots.values() if job.stage == "pretrain"]
    targets = [str(Entry.of(STORE, job).done) for job in jobs[:3]]
    log = project.snakemake(*targets, "--cores", "256", env=environment).log
    assert re.search(r"Provided resources: gpus=\D*2", log)
    first, second, third = sorted(Turn(*json.loads(path.read_text())) for path in project.folder.glob("*.card"))
    assert {first.card, second.card} == {"5", "7"}
    assert second.started < first.ended
    assert third.started > (first if first.card == third.card else second).ended


def check_on_this_machine(project):
    """Checks the pretraining job as a local run of Snakemake does before it starts."""
    workflow = Mock(is_main_process=True, dryrun=False, non_local_exec=False, remote_exec=False)
    workflow.deployment_settings.deployment_method = []
    plan = project.plan()
    Placement(plan.pipeline, workflow, print).check(plan, plan.slots["pretrain"])


def test_more_processes_than_cards_are_refused(project, monkeypatch):
    cuda_cards(monkeypatch.setattr, 2)
    monkeypatch.setattr(gpus, "survey", lambda device: gpus.Survey(**survey(device)))
    with pytest.raises(UserError, match="processes: 3 need one cuda device each, but this machine has 2"):
        check_on_this_machine(project.configure(device="auto", processes=3))


@pytest.mark.slow
def test_an_absent_device_is_named_before_the_first_job(project):
    refused = project.configure(device="cuda:63").snakemake(check=False)
    assert refused.status
    assert "finds no 'cuda:63'" in refused.output
    assert "Traceback" not in refused.output
    assert not list(project.results.glob(".store/*/*/done"))


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("jax"), reason="JAX is not installed")
def test_an_absent_jax_platform_is_named_too(project):
    with pytest.raises(UserError, match="finds no 'tt'"):
        check_on_this_machine(project.configure(device="jax:tt"))


def test_a_family_that_needs_linux_says_so_on_a_mac(project, monkeypatch):
    monkeypatch.setattr("pipeline.engine.snakemake.placement.sys", SimpleNamespace(platform="darwin"))
    with pytest.raises(UserError, match=r"torchtitan trains only on Linux\. TorchTitan imports Triton"):
        check_on_this_machine(project.configure(model={"arch": "torchtitan"}))
