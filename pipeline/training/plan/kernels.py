"""Chooses the code that runs a step: the family's native step if it is faster, and else PyTorch, compiled or not."""

from dataclasses import dataclass, replace
from typing import Any

from pipeline.config.own_code import load_object
from pipeline.devices.runtime import Runtime, missing_compiler
from pipeline.errors import UnavailableError
from pipeline.models.base import LanguageModel
from pipeline.training.backends.base import Backend
from pipeline.training.backends.registry import NATIVE
from pipeline.training.spec import ResolvedSettings, TrainingSpec


@dataclass(frozen=True)
class Kernels:
    backend: type[Backend]
    instructions: str | None = None
    """The instruction set of a native step."""
    obstacle: str | None = None
    """Why a run on a CPU cannot use the native step. None under `kernels: torch`."""
    compiled: bool = False
    compiling_lacks: str | None = None
    """What `torch.compile` would need and this machine doesn't have, such as a C++ compiler."""

    @property
    def name(self) -> str:
        return f"the native step for {self.instructions}" if self.instructions else "PyTorch"


def _native(spec: TrainingSpec, model: LanguageModel, runtime: Runtime) -> Kernels:
    settings = spec.settings.model_copy(update={"precision": runtime.precision})  # A resumed run keeps its first one.
    if obstacle := settings.against_native(model.settings, sharded=spec.sharded):
        return Kernels(spec.backend, obstacle=obstacle)
    backend: Any = load_object(NATIVE)
    try:
        if spec.settings.kernels == "auto":
            backend.check_that_it_wins(model, runtime)
        return Kernels(backend, instructions=backend.check(model, spec.train.length))
    except UnavailableError as error:
        return Kernels(spec.backend, obstacle=str(error))


def choose_kernels(spec: TrainingSpec, resolved: ResolvedSettings, model: LanguageModel, runtime: Runtime) -> Kernels:
    """All processes call this together, and take the native step only if each of them can."""
    settings = spec.settings
    kernels = Kernels(spec.backend)
    if settings.kernels != "torch" and runtime.on_cpu and settings.backend(spec.device) == "torch":
        own = _native(spec, model, runtime)
        if not spec.distributed.any(own.instructions is None)[0]:
            return own
        kernels = replace(kernels, obstacle=own.obstacle or "another process cannot run the native step")
    if spec.backend.compiles and (resolved.compile if settings.compile == "auto" else settings.compile):
        dtypes = {runtime.dtype, *(weight.dtype for weight in model.blocks.parameters())}
        lacks = missing_compiler(runtime.device, dtypes)
        return replace(kernels, compiled=not lacks, compiling_lacks=lacks)
    return kernels
