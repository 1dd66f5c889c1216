"""Chooses the code that runs a step: the native step if it can run the model, and else PyTorch, compiled or not."""

from dataclasses import dataclass, replace
from typing import Any

from pipeline.config.own_code import load_object
from pipeline.config.training import FromScratchSettings, TrainSettings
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
    matmul: str = "float"
    """What the native step multiplies the weights in, as in the config."""
    compiled: bool = False
    missing_for_compile: str | None = None
    """What `torch.compile` would need and this machine doesn't have, such as a C++ compiler."""

    @property
    def name(self) -> str:
        if not self.instructions:
            return "PyTorch"
        return f"the native step for {self.instructions}{'' if self.matmul == 'float' else f' in {self.matmul}'}"


def try_native(
    settings: TrainSettings, model: LanguageModel, runtime: Runtime, length: int, usual: type[Backend], *, sharded: bool
) -> Kernels:
    """The native back end if this process can use it. Otherwise the `usual` one, with the reason as `obstacle`."""
    # DPO and RL compare log-probabilities from passes that may round differently, so they stay exact.
    may_round = isinstance(settings, FromScratchSettings) and settings.precision == "auto"
    settings = settings.model_copy(update={"precision": runtime.precision})  # A resumed run keeps its first one.
    if obstacle := settings.native_step_obstacle(model.settings, sharded=sharded):
        return Kernels(usual, obstacle=obstacle)
    backend: Any = load_object(NATIVE[settings.backend("cpu")])
    try:
        instructions = backend.check(model, length, runtime.threads)
    except UnavailableError as error:
        return Kernels(usual, obstacle=str(error))
    if settings.optimizer == "mezo" or (settings.matmul == "int8" and not settings.lora):
        return Kernels(backend, instructions)
    if settings.matmul != "auto":
        return Kernels(backend, instructions, matmul=settings.matmul)
    if settings.may_choose_int8 and backend.int8_pays(model):
        return Kernels(backend, instructions, matmul="int8")
    in_int16 = may_round and runtime.precision == "fp32" and backend.int16_pays()
    return Kernels(backend, instructions, matmul="int16" if in_int16 else "float")


def wants_native(settings: TrainSettings, device: str, runtime: Runtime) -> bool:
    return settings.kernels != "torch" and runtime.on_cpu and settings.backend(device) in NATIVE


def choose_kernels(spec: TrainingSpec, resolved: ResolvedSettings, model: LanguageModel, runtime: Runtime) -> Kernels:
    """All processes call this together, and take the native step only if each of them can."""
    settings = spec.settings
    kernels = Kernels(spec.backend)
    if wants_native(settings, spec.device, runtime):
        if spec.objective.loss_form == "plain" and not (spec.objective.is_cross_entropy or settings.objective):
            local = Kernels(spec.backend, obstacle="this stage's objective may read the logits")
        else:
            local = try_native(settings, model, runtime, spec.train.length, spec.backend, sharded=spec.sharded)
        (any_process_failed,) = spec.distributed.any(local.instructions is None)
        if not any_process_failed:
            return local
        kernels = replace(kernels, obstacle=local.obstacle or "another process cannot run the native step")
    if spec.backend.compiles and (resolved.compile if settings.compile == "auto" else settings.compile):
        dtypes = {runtime.dtype, *(weight.dtype for weight in model.blocks.parameters())}
        missing = missing_compiler(runtime.device, dtypes)
        return replace(kernels, compiled=not missing, missing_for_compile=missing)
    return kernels
