"""Compiler flags that give any CPU the vector width, the blocking and the bf16 products of another."""

from pathlib import Path

import pytest

from pipeline.devices.native.library import OWN_CPU, load_library
from pipeline.models.dense.native import DenseStep
from pipeline.training.optim.native import SOURCE

HERE = Path(__file__).parent


def vectors(floats, registers):
    return (f"-DVECTOR_FLOATS={floats}", f"-DVECTOR_REGISTERS={registers}", "-Wno-psabi")


AMX = (*vectors(16, 32), "-include", str(HERE / "emulated_amx.h"))
EMULATED = {"avx2": vectors(8, 16), "avx512": vectors(16, 32), "amx": AMX, "neon": vectors(4, 32)}
CPUS = ["own", *(pytest.param(name, marks=pytest.mark.slow) for name in EMULATED)]


def library_for(cpu):
    sources = (DenseStep.source, SOURCE)
    if cpu == "own":
        return load_library(sources)
    return load_library(sources, (OWN_CPU, "-U__AMX_BF16__", "-Og", *EMULATED[cpu]))
