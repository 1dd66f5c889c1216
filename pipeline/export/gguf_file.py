"""Writes a `transformers` model folder as a GGUF file.

llama.cpp's own converter is in no Python package, and it rejects tokenizers that it doesn't know.
"""

import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from numpy.typing import NDArray
from safetensors import safe_open
from torch import Tensor

from pipeline.config.outputs import QUANTIZER
from pipeline.errors import UserError
from pipeline.export.gguf_model import GgufModel

Type = gguf.GGMLQuantizationType
DIRECT_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
Q8_BLOCK = 32
ROWS_PER_CHUNK = 4096
# llama.cpp convolves only in float32, and rounding would make a router choose other experts.
FLOAT32_TENSORS = re.compile(r"\.(ssm_conv1d|shortconv\.conv|ffn_gate_inp)\.")


def _add_fields(writer: gguf.GGUFWriter, fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key.format(arch=writer.arch), value, kind)


def _tensor_type(name: str, shape: Sequence[int], kind: str) -> Any:
    if len(shape) == 1 or FLOAT32_TENSORS.search(name):
        return Type.F32
    return Type.Q8_0 if kind == "q8_0" and shape[-1] % Q8_BLOCK == 0 else Type.F16


def _encoded(hf_name: str, tensor: Tensor, stored: Any) -> NDArray[np.uint8]:
    """Quantises a tensor in chunks of rows, because one embedding can take 10 GB in float32."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, stored), np.uint8)
    for start in range(0, len(rows), ROWS_PER_CHUNK):
        part = slice(start, start + ROWS_PER_CHUNK)
        array = rows[part].float().contiguous().numpy()
        if stored == Type.F16 and np.abs(array).max() > np.finfo(np.float16).max:
            raise UserError(f"export.type: {hf_name} has weights that are too large for f16. Take q8_0.")
        encoded[part] = gguf.quantize(array, stored).view(np.uint8)
    return encoded


def _write(folder: Path, gguf_model: GgufModel, fields: dict[str, Any], path: Path, kind: str) -> None:
    """Writes one tensor at a time, so that the model need not fit in memory."""
    writer = gguf.GGUFWriter(path, gguf_model.name)
    writer.add_file_type(DIRECT_TYPES[kind])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_fields(writer, gguf_model.fields | fields)
    for name, table in gguf_model.tables.items():
        writer.add_tensor_info(name, table.shape, np.dtype(np.float32), table.nbytes)
    with safe_open(folder / "model.safetensors", "pt") as file:
        types = {}
        for hf_name in sorted(file.keys()):
            if gguf_name := gguf_model.tensor_name(hf_name):
                shape = gguf_model.converted(
                    hf_name, torch.empty(file.get_slice(hf_name).get_shape(), device="meta")
                ).shape
                types[hf_name] = _tensor_type(gguf_name, shape, kind)
                in_bytes = gguf.quant_shape_to_byte_shape(shape, types[hf_name])
                writer.add_tensor_info(gguf_name, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), types[hf_name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for table in gguf_model.tables.values():
            writer.write_tensor_data(table.numpy())
        for hf_name, stored in types.items():
            writer.write_tensor_data(_encoded(hf_name, gguf_model.converted(hf_name, file.get_tensor(hf_name)), stored))
    writer.close()


def write_gguf(
    folder: Path, gguf_model: GgufModel, fields: dict[str, Any], path: Path, kind: str, threads: int = 1
) -> None:
    """Writes f16 and q8_0 directly, and other types through llama-quantize.

    `fields` is the metadata of the tokenizer and of the sampling defaults.
    """
    if kind in DIRECT_TYPES:
        _write(folder, gguf_model, fields, path, kind)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        whole = Path(scratch) / path.name
        _write(folder, gguf_model, fields, whole, "f16")
        command = [QUANTIZER, str(whole), str(path), kind, str(threads)]
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        except OSError as error:
            raise UserError(f"export.type: {kind} needs llama.cpp's {QUANTIZER} on the PATH: {error}") from None
    if done.returncode:
        last_lines = " ".join(done.stdout.decode(errors="replace").splitlines()[-3:])
        raise UserError(f"export.type: {QUANTIZER} failed with status {done.returncode}: {last_lines}")
