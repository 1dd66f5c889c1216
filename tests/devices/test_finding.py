"""Which device and precision a machine gets, and how local jobs share its GPUs."""

import json
import os
import re
import sys
from importlib.util import find_spec

import pytest
import torch

from pipeline.devices.distributed import Distributed
from pipeline.devices.finding import pick_device
from pipeline.devices.runtime import Runtime, has_bf16, missing_compiler
from pipeline.devices.survey import survey
from pipeline.errors import UserError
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


# Planning's look at the machine finds two cards. A job notes which it was given, and when, and computes on the CPU.
TWO_CARDS = """
import atexit, json, os, sys, time
if "pipeline.devices.survey" in sys.orig_argv:
    from tests.devices.simulated import cuda_cards
    cuda_cards(setattr, 2)
elif "pipeline.stages.train.pretrain" in sys.orig_argv:
    started = time.time()
    def note():
        with open("cards.jsonl", "a") as file:
            print(json.dumps([os.environ["CUDA_VISIBLE_DEVICES"], started, time.time()]), file=file)
    atexit.register(note)
"""


def with_site(folder, code, **variables):
    (folder / "site").mkdir()
    (folder / "site" / "sitecustomize.py").write_text(code)
    return os.environ | {"PYTHONPATH": f"{folder / 'site'}:{ROOT}"} | variables


@pytest.mark.slow
def test_a_sweep_runs_one_job_on_each_card_however_many_cores_there_are(project, tmp_path):
    project.configure(device="auto", data={"chats": None}, sweep={"seed": [1, 2, 3]}, pretrain={"steps": 2})
    environment = with_site(tmp_path, TWO_CARDS, CUDA_VISIBLE_DEVICES="5,7")
    entries = [project.entry(slot) for slot in project.build("tokens").plan().slots if slot.endswith("pretrain")]
    targets = [str(entry.done.relative_to(project.folder)) for entry in entries]
    log = project.snakemake(*targets[:3], "--cores", "256", env=environment).log
    assert re.search(r"Provided resources: gpus=\D*2", log)
    jobs = sorted(map(json.loads, (project.folder / "cards.jsonl").read_text().splitlines()), key=lambda job: job[1])
    assert {jobs[0][0], jobs[1][0]} == {"5", "7"}
    assert jobs[1][1] < jobs[0][2]
    assert jobs[2][1] > min(job[2] for job in jobs[:2] if job[0] == jobs[2][0])

    refused = project.configure(processes=3, sweep=None).snakemake(check=False, env=environment)
    assert "processes: 3 need one cuda device each, but this machine has 2" in refused.output


@pytest.mark.slow
@pytest.mark.parametrize(("device", "message"), [("cuda:63", "finds no 'cuda:63'"), ("jax:tt", "finds no 'tt'")])
def test_an_absent_device_is_named_before_the_first_job(project, device, message):
    if device.startswith("jax"):
        pytest.importorskip("jax")
    refused = project.configure(device=device).snakemake(check=False)
    assert refused.status and message in refused.output and "Traceback" not in refused.output
    assert not list(project.results.glob(".store/*/*/done"))


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("torchtitan"), reason="without the extra, the run asks for that first")
def test_a_family_that_needs_linux_says_so_on_a_mac(project, tmp_path):
    site = "import pipeline.engine.snakemake.placement as it, types; it.sys = types.SimpleNamespace(platform='darwin')"
    project.configure(model={"arch": "torchtitan"})
    refused = project.snakemake("--dry-run", check=False, env=with_site(tmp_path, site))
    assert "torchtitan trains only on Linux. TorchTitan imports Triton" in refused.output
