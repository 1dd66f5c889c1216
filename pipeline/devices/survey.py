"""Prints as JSON which devices a config's `device` resolves to on this machine.

Planning must not import torch, so it runs this module in a process of its own before the first job.
"""

import argparse
import json
from typing import Any

from pipeline.devices.finding import cpu_build_hint, cuda_problem, pick_device, usable_count
from pipeline.errors import UserError


def survey(device: str) -> dict[str, Any]:
    if device.startswith("jax:"):
        from pipeline.devices.jax_devices import start_jax

        start_jax(device, "auto", 1)
        return {"kind": "jax", "count": 0, "notice": None}
    if device == "auto" and (problem := cuda_problem()):
        raise UserError(f"device: {problem}\nOr set device: cpu.")
    kind = pick_device(device).type
    if kind == "cpu":
        return {"kind": kind, "count": 0, "notice": cpu_build_hint()}
    return {"kind": kind, "count": usable_count(kind), "notice": None}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    try:
        print(json.dumps(survey(parser.parse_args().device)))
    except UserError as error:
        print(json.dumps({"error": str(error)}))
