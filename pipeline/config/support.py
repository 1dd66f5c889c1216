"""Refuses, before any job starts, the combinations of family, back end and processes that don't work."""

from pipeline.config.base import BadKeyError, suggestion
from pipeline.config.families import FAMILIES, family
from pipeline.config.model import ModelSettings
from pipeline.config.own_code import check_exists
from pipeline.config.training import INDUCTION_HEAD_NEEDS, LoraSettings, PretrainSettings, TrainSettings

KEYED = False


def _check_jax(name: str, stage: TrainSettings, model: ModelSettings, world: int) -> None:
    if "jax" not in model.backends:
        able = ", ".join(arch for arch in FAMILIES if "jax" in family(arch).backends)
        raise BadKeyError("device", f"{model.arch} models cannot run on JAX. Use a PyTorch device, or one of: {able}.")
    if world > 1:
        raise BadKeyError("processes", "JAX takes all its devices in one process. Remove processes and nodes.")
    if stage.optimizer not in ("muon", "adamw", "sgd"):
        raise BadKeyError(f"{name}.optimizer", f"JAX has muon, adamw and sgd, and not {stage.optimizer}")
    if stage.lora:
        raise BadKeyError(f"{name}.lora", "needs a PyTorch device")
    if stage.precision == "fp16":
        raise BadKeyError(f"{name}.precision", "fp16 needs a PyTorch device. Use bf16 or fp32.")


def _check_sharding(name: str, stage: TrainSettings, model: ModelSettings, world: int) -> None:
    if world == 1:
        raise BadKeyError("sharding", "fsdp splits a model over several processes. Set processes, or remove it.")
    if not model.can_shard:
        raise BadKeyError("sharding", f"fsdp cannot split {model.arch} models. Use sharding: ddp.")
    if stage.optimizer not in ("muon", "adamw", "sgd"):
        raise BadKeyError(f"{name}.optimizer", f"fsdp works with muon, adamw and sgd, and not {stage.optimizer}")
    if stage.lora:
        raise BadKeyError(f"{name}.lora", "doesn't work with fsdp. Use sharding: ddp.")


def _check_native(name: str, stage: TrainSettings, model: ModelSettings, device: str, *, sharded: bool) -> None:
    obstacle = stage.native_step_obstacle(model, sharded=sharded)
    if device not in ("auto", "cpu"):
        obstacle = f"the native step runs on a CPU, and the device is {device}"
    elif stage.kernels == "torch":
        obstacle = "kernels: torch asks for it"
    if obstacle:
        key = "kernels" if stage.kernels == "native" else "matmul"
        raise BadKeyError(f"{name}.{key}", f"this run needs PyTorch, because {obstacle}. Remove the key.")


def check_stage(
    name: str, stage: TrainSettings, model: ModelSettings, device: str, world: int, *, sharded: bool
) -> None:
    backend = stage.backend(device)
    if stage.objective:
        try:
            check_exists(stage.objective)
        except LookupError as error:
            raise BadKeyError(f"{name}.objective", str(error)) from None
    if backend == "jax":
        _check_jax(name, stage, model, world)
    if stage.kernels == "native" or stage.matmul.startswith("int"):
        _check_native(name, stage, model, device, sharded=sharded)
    if sharded:
        _check_sharding(name, stage, model, world)
    if world > 1 and (device == "mps" or device[-1].isdigit()):
        raise BadKeyError("device", f"{world} processes cannot share '{device}'. Use cuda, xpu or cpu.")
    if stage.lora and not model.stock:
        raise BadKeyError(f"{name}.lora", f"needs a model that transformers loads, and {model.arch} is none")
    if isinstance(stage.lora, LoraSettings) and stage.lora.targets and model.linear_layers:
        names = [target.rpartition(".")[2] for target in stage.lora.targets]
        if set(names).isdisjoint(model.linear_layers):
            nearest = suggestion(names[0], model.linear_layers)
            raise BadKeyError(f"{name}.lora.targets", f"{model.arch} models have no '{names[0]}'. {nearest}")
    if backend == "mezo" and stage.precision in ("bf16", "fp16"):
        raise BadKeyError(f"{name}.precision", f"MeZO's two losses differ too little for {stage.precision}. Use fp32.")
    if backend == "mezo" and stage.mezo.nonzero_mask and not model.ternary:
        raise BadKeyError(f"{name}.mezo.nonzero_mask", f"needs ternary weights, and {model.arch} has none")
    if isinstance(stage, PretrainSettings):
        if stage.lora and not stage.init:
            raise BadKeyError("pretrain.lora", "needs a trained model as pretrain.init")
        if stage.count_init is True and (stage.init or not model.has_own_head):
            raise BadKeyError("pretrain.count_init", "needs a new model with an embedding and a head of its own")
        if stage.induction_head is True and (stage.init or not model.induction_channels):
            raise BadKeyError("pretrain.induction_head", INDUCTION_HEAD_NEEDS)
        if stage.dropout not in ("auto", 0) and (stage.lora or not model.takes_dropout):
            rival = "LoRA" if stage.lora else f"this {model.arch} model"
            raise BadKeyError("pretrain.dropout", f"doesn't work with {rival}. Remove the key.")
        if stage.mask_documents and not model.packs:
            raise BadKeyError(
                "pretrain.mask_documents", f"the state of a {model.arch} model runs across a whole sequence"
            )
        if stage.sampled_softmax not in ("auto", 0) and (stage.objective or backend != "torch"):
            rival = stage.objective or backend
            raise BadKeyError("pretrain.sampled_softmax", f"doesn't work with {rival}. Remove the key.")
