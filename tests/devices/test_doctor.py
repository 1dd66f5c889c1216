import getpass
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from pipeline.doctor.checks import CheckFailedError, DeviceChecks
from pipeline.doctor.report import anonymize
from pipeline.models import packing
from pipeline.training.backends.torch_backend import TorchBackend
from tests.models.families import ARCHS, CPU
from tests.projects import ROOT


@pytest.mark.slow
def test_the_doctor_tries_every_family_reports_an_absent_device_and_names_no_path(project):
    found = project.snakelm("doctor", "--device", "cpu", "--device", "cuda:63", check=False)
    assert re.findall(r"^  (\w+) +ok ", found.output, re.MULTILINE) == [*ARCHS, "hub"]
    assert re.search(r"the native step: \d+% of the peak", found.output)
    assert found.status == found.output.count("FAILED") == 1
    assert "finds no 'cuda:63'" in found.output
    assert not re.search(r"(^|[ '])/\w", found.output)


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
def test_the_gpu_benchmark_fills_its_table_at_a_small_size():
    """Without the compiler, which would take minutes."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--small", "--device", "cpu"]
    environment = os.environ | {"TORCH_COMPILE_DISABLE": "1"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = re.findall(r"^(snakelm|transformers)(?:, compiled)? +[\d,]+ +\d+\.\d\d +[\d.]+%", done.stdout, re.MULTILINE)
    assert (rows.count("snakelm"), rows.count("transformers")) == (5, 6)
