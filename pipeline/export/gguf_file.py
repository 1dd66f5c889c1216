"""Writes a stock folder as GGUF. No package has llama.cpp's own converter, which also rejects unknown tokenizers."""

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
from pipeline.export.gguf_network import Network

Type = gguf.GGMLQuantizationType
OWN_TYPES = {"f16": gguf.LlamaFileType.MOSTLY_F16, "q8_0": gguf.LlamaFileType.MOSTLY_Q8_0}
Q8_BLOCK = 32
ROWS_AT_ONCE = 4096
# llama.cpp convolves only in float32, and rounding would make a router choose other experts.
UNROUNDED = re.compile(r"\.(ssm_conv1d|shortconv\.conv|ffn_gate_inp)\.")


def _add_fields(writer: gguf.GGUFWriter, fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key.format(arch=writer.arch), value, kind)


def _tensor_type(name: str, shape: Sequence[int], kind: str) -> Any:
    if len(shape) == 1 or UNROUNDED.search(name):
        return Type.F32
    return Type.Q8_0 if kind == "q8_0" and shape[-1] % Q8_BLOCK == 0 else Type.F16


def _encoded(stock: str, tensor: Tensor, stored: Any) -> NDArray[np.uint8]:
    """Some rows at a time: one table of embeddings can take 10 GB in float32."""
    rows = tensor.reshape(-1, tensor.shape[-1])
    encoded = np.empty(gguf.quant_shape_to_byte_shape(rows.shape, stored), np.uint8)
    for start in range(0, len(rows), ROWS_AT_ONCE):
        part = slice(start, start + ROWS_AT_ONCE)
        array = rows[part].float().contiguous().numpy()
        if stored == Type.F16 and np.abs(array).max() > np.finfo(np.float16).max:
            raise UserError(f"export.type: {stock} has weights that are too large for f16. Take q8_0.")
        encoded[part] = gguf.quantize(array, stored).view(np.uint8)
    return encoded


def _write(folder: Path, network: Network, fields: dict[str, Any], path: Path, kind: str) -> None:
    """One tensor at a time, so that the model need not fit in memory."""
    writer = gguf.GGUFWriter(path, network.name)
    writer.add_file_type(OWN_TYPES[kind])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _add_fields(writer, network.fields | fields)
    for name, table in network.tables.items():
        writer.add_tensor_info(name, table.shape, np.dtype(np.float32), table.nbytes)
    with safe_open(folder / "model.safetensors", "pt") as file:
        types = {}
        for stock in sorted(file.keys()):
            if theirs := network.tensor_name(stock):
                shape = network.converted(stock, torch.empty(file.get_slice(stock).get_shape(), device="meta")).shape
                types[stock] = _tensor_type(theirs, shape, kind)
                in_bytes = gguf.quant_shape_to_byte_shape(shape, types[stock])
                writer.add_tensor_info(theirs, in_bytes, np.dtype(np.uint8), int(np.prod(in_bytes)), types[stock])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for table in network.tables.values():
            writer.write_tensor_data(table.numpy())
        for stock, stored in types.items():
            writer.write_tensor_data(_encoded(stock, network.converted(stock, file.get_tensor(stock)), stored))
    writer.close()


def write_gguf(folder: Path, network: Network, fields: dict[str, Any], path: Path, kind: str, threads: int = 1) -> None:
    """`fields` are those of the tokenizer and the sampling."""
    if kind in OWN_TYPES:
        _write(folder, network, fields, path, kind)
        return
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        whole = Path(scratch) / path.name
        _write(folder, network, fields, whole, "f16")
        command = [QUANTIZER, str(whole), str(path), kind, str(threads)]
        try:
            done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False)
        except OSError as error:
            raise UserError(f"export.type: {kind} needs llama.cpp's {QUANTIZER} on the PATH: {error}") from None
    if done.returncode:
        last_lines = " ".join(done.stdout.decode(errors="replace").splitlines()[-3:])
        raise UserError(f"export.type: {QUANTIZER} failed with status {done.returncode}: {last_lines}")
