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
    """The chosen back end, and what the log says about the choice."""

    backend: type[Backend]
    instructions: str | None = None
    """The CPU instruction set that the native step uses, such as AMX. None for any other back end."""
    obstacle: str | None = None
    """Why a run on a CPU cannot use the native step. None under `kernels: torch`."""
    compiled: bool = False
    missing_for_compile: str | None = None
    """What `torch.compile` would need and this machine doesn't have, such as a C++ compiler."""

    @property
    def name(self) -> str:
        return f"the native step for {self.instructions}" if self.instructions else "PyTorch"


def _try_native(spec: TrainingSpec, model: LanguageModel, runtime: Runtime) -> Kernels:
    """The native back end if this process can use it. Otherwise the usual one, with the reason as `obstacle`."""
    settings = spec.settings.model_copy(update={"precision": runtime.precision})  # A resumed run keeps its first one.
    if obstacle := settings.native_step_obstacle(model.settings, sharded=spec.sharded):
        return Kernels(spec.backend, obstacle=obstacle)
    backend: Any = load_object(NATIVE)
    try:
        if spec.settings.kernels == "auto":
            backend.check_is_faster(model, runtime)
        return Kernels(backend, instructions=backend.check(model, spec.train.length))
    except UnavailableError as error:
        return Kernels(spec.backend, obstacle=str(error))


def choose_kernels(spec: TrainingSpec, resolved: ResolvedSettings, model: LanguageModel, runtime: Runtime) -> Kernels:
    """All processes call this together, and take the native step only if each of them can."""
    settings = spec.settings
    kernels = Kernels(spec.backend)
    if settings.kernels != "torch" and runtime.on_cpu and settings.backend(spec.device) == "torch":
        local = _try_native(spec, model, runtime)
        (any_process_failed,) = spec.distributed.any(local.instructions is None)
        if not any_process_failed:
            return local
        kernels = replace(kernels, obstacle=local.obstacle or "another process cannot run the native step")
    if spec.backend.compiles and (resolved.compile if settings.compile == "auto" else settings.compile):
        dtypes = {runtime.dtype, *(weight.dtype for weight in model.blocks.parameters())}
        missing = missing_compiler(runtime.device, dtypes)
        return replace(kernels, compiled=not missing, missing_for_compile=missing)
    return kernels
