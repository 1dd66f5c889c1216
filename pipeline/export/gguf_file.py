"""Writes a stock Qwen3 or Llama folder as GGUF. llama.cpp's own converter rejects tokenizers that it doesn't know."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from safetensors import safe_open

from pipeline.errors import UserError
from pipeline.export.gguf_vocabulary import add_vocabulary
from pipeline.models.attention import pair_order
from pipeline.store.atomic import read_json

ARCHITECTURES = {"qwen3": gguf.MODEL_ARCH.QWEN3, "llama": gguf.MODEL_ARCH.LLAMA}
FILE_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
Q8_BLOCK = 32


def _add_shape(writer: gguf.GGUFWriter, config: dict[str, Any], head_dim: int) -> None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if (
        rope.get("rope_type", "default") != "default"
        or config.get("use_sliding_window")
        or config["hidden_act"] != "silu"
    ):
        raise UserError("export: this model has scaled RoPE, a sliding window or no SiLU. Use llama.cpp's converter.")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(head_dim)
    writer.add_rope_freq_base(rope.get("rope_theta") or config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_vocab_size(config["vocab_size"])


def write_gguf(folder: Path, path: Path, kind: str) -> None:
    config = read_json(folder / "config.json")
    if (name := config.get("model_type")) not in ARCHITECTURES:
        raise UserError(f"export: GGUF is written for qwen3 and llama models, and this is a {name} model")
    head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    writer, names = (
        gguf.GGUFWriter(path, name),
        gguf.get_tensor_name_map(ARCHITECTURES[name], config["num_hidden_layers"]),
    )
    writer.add_name(f"snakelm {name}")
    writer.add_file_type(FILE_TYPES[kind])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_shape(writer, config, head_dim)
    add_vocabulary(writer, folder, config["vocab_size"])
    with safe_open(folder / "model.safetensors", "pt") as file:
        for stock in sorted(file.keys()):
            tensor, theirs = file.get_tensor(stock).float(), names.get_name(stock, (".weight", ".bias"))
            if theirs is None:
                raise UserError(f"export: llama.cpp has no place for the tensor {stock}")
            if name == "llama" and stock.split(".")[-2] in ("q_proj", "k_proj"):  # Its Llama rotates neighbours.
                tensor = pair_order(tensor, head_dim, neighbours=True)
            array = tensor.contiguous().numpy()
            if array.ndim == 2 and kind == "q8_0" and array.shape[1] % Q8_BLOCK == 0:
                quantised = gguf.GGMLQuantizationType.Q8_0
                writer.add_tensor(theirs, gguf.quantize(array, quantised), raw_dtype=quantised)
            else:
                writer.add_tensor(theirs, array.astype(np.float16) if array.ndim == 2 else array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
