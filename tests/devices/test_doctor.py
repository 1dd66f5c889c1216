import getpass
import multiprocessing
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks import gpu
from pipeline.devices.runtime import Runtime
from pipeline.doctor.checks import CheckFailedError, DeviceChecks, try_device
from pipeline.doctor.report import anonymize
from pipeline.models import packing
from pipeline.training.backends.torch_backend import TorchBackend
from tests.models.families import ARCHS, CPU, shrink_the_doctor_s_models


@pytest.fixture
def one_core(monkeypatch):
    """PyTorch's threads spin while they wait, which is very slow beside other tests. The core's speed is fixed too."""
    monkeypatch.setattr("pipeline.devices.runtime.available_cpus", lambda: 1)
    monkeypatch.setattr(Runtime, "matmul_flops", lambda self, seconds: 1e11)


@pytest.mark.slow
@pytest.mark.usefixtures("one_core")
def test_the_doctor_checks_every_family_and_times_the_native_step(monkeypatch, capsys):
    shrink_the_doctor_s_models(monkeypatch)
    assert try_device("cpu", compiled=False)
    output = capsys.readouterr().out
    assert re.findall(r"^(\w+) +ok ", output, re.MULTILINE) == [*ARCHS, "hub"]
    assert re.search(r"the native step: \d+% of the peak 0.1 TFLOP/s", output)


@pytest.mark.slow
def test_the_report_has_the_failure_of_a_device_s_own_process_and_names_no_path(project):
    found = project.snakelm("doctor", "--device", "cuda:63", check=False)
    assert found.status == found.output.count("FAILED") == 1
    assert "finds no 'cuda:63'" in found.output
    assert not re.search(r"(^|[ '])/\w", found.output)


@pytest.mark.parametrize(
    ("script", "status", "line"),
    [
        ("echo qwen3 ok in /home/me", 0, "  qwen3 ok in <path>\n\nAll checks passed."),
        ("echo no /lib/a.so >&2; exit 139", 1, "FAILED  its process ended with status 139: no <path>"),
    ],
)
def test_the_report_follows_how_that_process_ends(project, tmp_path, monkeypatch, script, status, line):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\n{script}\n")
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    found = project.snakelm("doctor", "--device", "cpu", check=False)
    assert found.status == status
    assert line in found.output


def test_the_doctor_finds_a_kernel_that_lets_chats_see_each_other(monkeypatch):
    checks = DeviceChecks(TorchBackend, CPU, compiled=False)
    assert checks.check_family("luna").startswith("ok")
    monkeypatch.setattr(packing.Packing, "attend", lambda self, q, k, v: packing.masked_attention(q, k, v, None))
    with pytest.raises(CheckFailedError, match="the gradient differs from the CPU's"):
        checks.check_family("luna")


def test_an_error_loses_its_paths_and_the_user_s_name_and_keeps_its_links():
    line = f"{getpass.getuser()} at '{Path.home()}/my work/a.so', /opt/x/y.py or ~/z: 3 tokens/s, see https://a.org/b"
    assert "a.so" not in anonymize(line)
    assert anonymize(line).endswith("<path> or <path> 3 tokens/s, see https://a.org/b")
    assert anonymize(line).startswith("<name> at '<path>")


@pytest.mark.slow
@pytest.mark.usefixtures("one_core")
def test_the_gpu_benchmark_fills_its_table_at_a_small_size(monkeypatch, capsys):
    """In this process, for the fewest steps, and without the compiler, which would take minutes."""

    def measured(seconds, task, size, *arguments):
        return gpu.TASKS[task](replace(size, seconds=1e-9, step_tokens=512, new_tokens=2), *arguments)

    monkeypatch.setattr(gpu, "_measured", measured)
    monkeypatch.setattr(sys, "argv", ["gpu", "--small", "--device", "cpu"])
    with torch.compiler.set_stance("force_eager"):
        gpu.main()
    row = r"^(snakelm|transformers)(?:, compiled)? +[\d,]+ +\d+\.\d\d +[\d.]+%"
    rows = re.findall(row, capsys.readouterr().out, re.MULTILINE)
    assert (rows.count("snakelm"), rows.count("transformers")) == (5, 6)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_the_gpu_benchmark_gets_a_result_from_a_contender_s_own_process(monkeypatch):
    forking = multiprocessing.get_context("fork")  # A new interpreter would import torch again.
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: forking)
    monkeypatch.setitem(gpu.TASKS, "probe", lambda size: {"pid": os.getpid()})
    assert gpu._measured(60, "probe", SimpleNamespace(device="cpu"))["pid"] != os.getpid()
