"""Prints the doctor's report: this machine, and the checks of each device. It contains no user names or paths."""

import getpass
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress

from pipeline.devices.description import describe_devices, describe_software
from pipeline.devices.finding import ACCELERATORS, cpu_build_hint, cuda_problem
from pipeline.store.code import python_path

# Between quotes a path may hold spaces.
PATH = re.compile(r"""(?<=['"])~?/[^'"]+|(?<![\w/:.])(?:~|\.{1,2})?/[^\s'"]+""")


def anonymize(line: str) -> str:
    """Replaces paths, the user's name and the host's name, so that the report can be pasted into a public issue."""
    line = PATH.sub("<path>", line.replace(os.path.expanduser("~/"), "/"))
    names = [platform.node()]
    with suppress(KeyError, OSError):  # A container's user may have no name.
        names.append(getpass.getuser())
    for name in filter(None, names):
        line = re.sub(rf"\b{re.escape(name)}\b", "<name>", line)
    return line


def _check_in_subprocess(device: str, *, compiled: bool) -> bool:
    command = [sys.executable, "-P", "-m", "pipeline.doctor.checks", device, *["--compile"] * compiled]
    environment = os.environ | {"PYTHONPATH": python_path(), "PYTHONIOENCODING": "utf-8"}
    has_reported_failure = False
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        with subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=errors, encoding="utf-8"
        ) as child:
            for line in child.stdout or ():
                has_reported_failure |= "FAILED" in line
                print(f"  {anonymize(line)}", end="", flush=True)
        if child.returncode and not (has_reported_failure and child.returncode == 1):
            errors.seek(0)
            last = errors.read().strip().rpartition("\n")[2]
            print(f"  FAILED  its process ended with status {child.returncode}: {anonymize(last)}")
    return child.returncode == 0


def examine(wanted: Sequence[str], *, compiled: bool = False) -> bool:
    """Prints the report, and returns whether all checks passed. By default it checks one device of each model."""
    problem = None if wanted else cuda_problem()  # A device that was asked for reports its own.
    devices = describe_devices([kind for kind in ACCELERATORS if not (kind == "cuda" and problem)])
    notes = []
    if problem:
        notes.append(f"FAILED  {problem}")
    elif hint := cpu_build_hint():
        notes.append(f"Note: {hint}.")
    for line in [*describe_software(), *(f"{name}: {words}" for name, words in devices.items()), *notes]:
        print(anonymize(line))
    print("\nEach pair of figures is the relative error of the loss and of the gradient, against float32 on the CPU.")
    makes = {words: name for name, words in reversed(devices.items())}
    results = []
    for device in wanted or [name for name in devices if name in makes.values()]:
        print(f"\n{device}", flush=True)
        results.append(_check_in_subprocess(device, compiled=compiled))
    passed = all(results) and not problem
    print("\nAll checks passed." if passed else "\nSome checks failed.")
    return passed
