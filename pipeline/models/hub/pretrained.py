"""Reads and writes the files of a `transformers` model."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from pipeline.config.foreign import ADAPTER_CONFIG
from pipeline.config.own_code import trusts_remote_code
from pipeline.models.hub.fast_kernels import use_reference_kernels_on_cpu
from pipeline.models.hub.parts import has_towers
from pipeline.models.hub.precision import upcast_all_but_matrices
from pipeline.store.atomic import read_json, write_json

GENERATION_CONFIG = "generation_config.json"
DEQUANTISED = ("fp8", "mxfp4", "compressed-tensors")


def loading_options() -> dict[str, Any]:
    """The options of every `from_pretrained`. Only the user's key or flag allows remote code, and never a folder."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return {"trust_remote_code": trusts_remote_code()}


def _auto_class(config: Any) -> Any:
    """`AutoModelForCausalLM` refuses some models with towers, and drops the towers of others."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    whole = config.model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES and has_towers(config)
    if whole and causal not in (config.architectures or ()):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


@contextmanager
def _without_adapter(name: str | Path) -> Iterator[str | Path]:
    """The folder without its adapter. `transformers` would load the adapter, and afterwards save nothing else."""
    if not Path(name, ADAPTER_CONFIG).is_file():
        yield name
        return
    with tempfile.TemporaryDirectory() as links:
        for path in Path(name).iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(links, path.name).symlink_to(path.absolute())
        yield links


def from_pretrained(name: str | Path, revision: str | None = None, *, keep_dtype: bool = False) -> Any:
    """Loads a model in float32. With `keep_dtype`, its matrices stay frozen in their stored dtype, `config.dtype`."""
    options = loading_options() | {"revision": revision}
    config = transformers.AutoConfig.from_pretrained(name, **options)
    quantisation = getattr(config, "quantization_config", None) or {}
    method = quantisation.get("quant_method")
    refusal = ValueError(f"it is quantised with {method}, which cannot be trained. Name its unquantised version.")
    if quantisation and method not in DEQUANTISED:
        raise refusal
    if quantisation:
        # By default `transformers` dequantises only if no GPU here supports the quantised format.
        config.quantization_config = quantisation | {"dequantize": True}
    dtype = "auto" if keep_dtype else torch.float32
    with _without_adapter(name) as weights:
        model, found = _auto_class(config).from_pretrained(
            weights, config=config, dtype=dtype, output_loading_info=True, **options
        )
    if found["missing_keys"]:
        raise ValueError(f"its weights lack {', '.join(sorted(found['missing_keys'])[:3])}")
    if any(weight.dtype.itemsize < 2 or not weight.is_floating_point() for weight in model.parameters()):
        raise refusal
    if quantisation:
        vars(model).pop("_weight_conversions", None)  # With these, transformers 5.17 quantises again when it saves.
    use_reference_kernels_on_cpu(model)
    if keep_dtype:
        upcast_all_but_matrices(model)
    return model


def from_tensors(saved_config: dict[str, Any], tensors: dict[str, Tensor]) -> Any:
    """A causal language model in float32, from the contents of its two files."""
    loading_options()  # It turns the progress bars off.
    config = transformers.AutoConfig.for_model(**saved_config)
    kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return kind.from_pretrained(None, config=config, state_dict=tensors, dtype=torch.float32)


def write_sampling_defaults(model: Any, folder: Path) -> None:
    defaults = model.generation_config.to_diff_dict()
    unwanted = ("_from_model_config", "transformers_version", "use_cache", "output_attentions", "output_hidden_states")
    write_json(folder / GENERATION_CONFIG, {key: value for key, value in defaults.items() if key not in unwanted})


def write_pretrained(model: Any, folder: Path, state: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Any]:
    """Saves the model with the weights in `state`, and returns the content of its `config.json`."""
    defaults = model.generation_config
    # `transformers` refuses to save some defaults that it loads, such as a temperature without `do_sample`.
    model.generation_config = transformers.GenerationConfig()
    try:
        model.save_pretrained(folder, state_dict=state, max_shard_size="1000GB")
    finally:
        model.generation_config = defaults
    write_sampling_defaults(model, folder)
    config = {key: value for key, value in read_json(folder / "config.json").items() if key != "snakelm"}
    for name in model.config.sub_configs:
        if config.get(name):
            config[name]["dtype"] = str(dtype).removeprefix("torch.")
    return config
