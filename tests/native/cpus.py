"""Compiler flags that give any CPU the vector width, the blocking and the bf16 products of another."""

from pathlib import Path

import pytest

from pipeline.devices.native.library import OWN_CPU, load_library
from pipeline.models.native.kernels import DECODING_SOURCE, STEP_SOURCE
from pipeline.training.optim.native import SOURCE

HERE = Path(__file__).parent


def vectors(floats, registers):
    return (f"-DVECTOR_FLOATS={floats}", f"-DVECTOR_REGISTERS={registers}", "-Wno-psabi")


AMX = (*vectors(16, 32), "-include", str(HERE / "emulated_amx.h"))
EMULATED = {
    "avx2": (*vectors(8, 16), "-U__AVXVNNI__"),
    "avx512": (*vectors(16, 32), "-U__AVX512VNNI__"),
    "amx": AMX,
    "neon": vectors(4, 32),
}
CPUS = ["own", *(pytest.param(name, marks=pytest.mark.slow) for name in EMULATED)]


def library_for(cpu, *, decoding=False):
    sources = (DECODING_SOURCE,) if decoding else (STEP_SOURCE, SOURCE)
    if cpu == "own":
        return load_library(sources)
    return load_library(sources, (OWN_CPU, "-U__AMX_BF16__", "-Og", *EMULATED[cpu]))
