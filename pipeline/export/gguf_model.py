"""Maps a `transformers` model to GGUF metadata and tensors. A model that llama.cpp would run wrongly is refused."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NoReturn

import gguf
import torch
import transformers
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.errors import UserError
from pipeline.export.architectures.base import all_but_every
from pipeline.export.architectures.registry import ARCHITECTURES, MULTIMODAL
from pipeline.store.atomic import read_json

YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None}
# A multimodal model keeps its text model under one of these names.
TEXT_MODEL = re.compile(r"^(language_model\.model|model\.language_model)\.")
HEAD = re.compile(r"(language_model\.)?lm_head\.")
# llama.cpp can only divide a RoPE frequency, so this divisor stands for a frequency of 0.
HUGE_DIVISOR = 1e30
Keys = gguf.Keys


class GgufModel:
    def __init__(self, folder: Path) -> None:
        values = read_json(folder / "config.json")
        self._kind = values.get("model_type")
        self._multimodal = self._kind in MULTIMODAL
        if self._kind not in ARCHITECTURES and not self._multimodal:
            known = ", ".join([*ARCHITECTURES, *MULTIMODAL])
            raise UserError(f"export: GGUF is written for {known}, and this is a {self._kind} model")
        whole = transformers.AutoConfig.for_model(**values)
        self._config = config = whole.get_text_config()
        if config.model_type not in ARCHITECTURES:
            self._refuse(f"a text model of the type {config.model_type}")
        self.architecture = ARCHITECTURES[config.model_type]
        for feature in self.architecture.unsupported_features(config):
            self._refuse(feature)
        self._tied = config.tie_word_embeddings and getattr(whole, "tie_word_embeddings", True)
        self._names = gguf.get_tensor_name_map(self.architecture.gguf_arch, config.num_hidden_layers)
        self.name: str = gguf.MODEL_ARCH_NAMES[self.architecture.gguf_arch]
        self.vocab_size: int = config.vocab_size
        self.context: int = config.max_position_embeddings
        """The longest context that llama.cpp computes correctly."""
        self.fields: dict[str, Any] = {}
        """The GGUF metadata. `{arch}` in a key stands for the architecture's name."""
        self.tables: dict[str, Tensor] = {}
        """Tensors that are computed from the config, such as RoPE's frequency factors."""
        self.caveats: list[str] = []
        self._add_windows()
        self._add_rope()
        self.fields |= self.architecture.fields(config) | {Keys.LLM.CONTEXT_LENGTH: self.context}

    def check_lora(self, targets: Iterable[str]) -> None:
        """Refuses LoRA on the embedding or the head, which unties them, if llama.cpp needs them tied."""
        adapted = [target for target in targets if target.rpartition(".")[2] in ("lm_head", "embed_tokens")]
        if adapted and not self.architecture.untied_head:
            raise UserError(f"export: llama.cpp cannot run a {self._kind} model with {adapted[0]} in lora.targets")

    def _refuse(self, feature: str) -> NoReturn:
        raise UserError(f"export: llama.cpp cannot run a {self._kind} model with {feature} (see its config.json)")

    def _add_windows(self) -> None:
        config = self._config
        periods = self.architecture.window_periods
        window = getattr(config, "sliding_window", None)
        slides = [kind == "sliding_attention" for kind in getattr(config, "layer_types", None) or ["sliding_attention"]]
        if not periods and not self.architecture.lists_windows:
            if window and any(slides) and window < self.context:
                self.context = window
                self.caveats.append(f"llama.cpp lacks this model's sliding window, so the context is cut to {window}.")
            return
        if all(slides) or not any(slides):  # llama.cpp crashes unless there are layers of both kinds.
            self._refuse("these layer_types")
        self.fields[Keys.Attention.SLIDING_WINDOW] = window
        if self.architecture.lists_windows:
            self.fields[Keys.Attention.SLIDING_WINDOW_PATTERN] = slides
            return
        period = next((period for period in periods if slides == all_but_every(period, len(slides))), None)
        if period is None:
            self._refuse("these layer_types")
        if period != periods[0]:
            self.fields[Keys.Attention.SLIDING_WINDOW_PATTERN] = period
            self.caveats.append(f"Use Ollama 0.30 or newer: older ones give one layer in {periods[0]} full attention.")

    def _add_rope(self) -> None:
        rope = self._config.rope_parameters
        layer_type = None
        if local := rope.get("sliding_attention"):
            if local["rope_type"] != "default":
                self._refuse("scaled RoPE in its sliding layers")
            # The second key is the one that Ollama reads.
            self.fields |= dict.fromkeys(
                (Keys.Rope.FREQ_BASE_SWA, "{arch}.rope.local.freq_base"), float(local["rope_theta"])
            )
            layer_type = "full_attention"
            rope = rope[layer_type]
        kind = rope["rope_type"]
        if kind not in self.architecture.ropes:
            self._refuse(f"the rope_type {kind}")
        rotated = self.architecture.rotated_dim(self._config)
        self.fields |= {Keys.Rope.DIMENSION_COUNT: rotated, Keys.Rope.FREQ_BASE: float(rope["rope_theta"])}
        if kind in ("linear", "yarn"):
            self.fields |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: float(rope["factor"])}
        if kind == "yarn":
            self._add_yarn(rope)
        elif kind == "longrope":
            self._add_long_rope(rope)
        elif kind in ("llama3", "proportional"):
            # llama.cpp divides each frequency by a number of this table.
            plain = rope["rope_theta"] ** -(torch.arange(0, rotated, 2) / rotated)
            scaled = ROPE_INIT_FUNCTIONS[kind](self._config, layer_type=layer_type)[0]
            self.tables["rope_freqs.weight"] = (plain / scaled).clamp(max=HUGE_DIVISOR)

    def _add_yarn(self, rope: dict[str, Any]) -> None:
        for key, default in YARN_DEFAULTS.items():
            if rope.get(key) not in (None, default):
                self._refuse(f"YaRN's {key}: {rope[key]}")
        mscales = (rope.get("mscale"), rope.get("mscale_all_dim"))
        if mscales not in self.architecture.yarn_mscales:
            self._refuse(f"YaRN's mscale: {mscales[0]} and mscale_all_dim: {mscales[1]}")
        self.fields[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope["original_max_position_embeddings"]

    def _add_long_rope(self, rope: dict[str, Any]) -> None:
        """llama.cpp picks the factors by the size of its context, and `transformers` by the length of the text."""
        original = rope["original_max_position_embeddings"]
        self.fields[Keys.Rope.SCALING_ORIG_CTX_LEN] = original
        self.fields[Keys.Rope.SCALING_ATTN_FACTOR] = float(ROPE_INIT_FUNCTIONS["longrope"](self._config)[1])
        for reach in ("long", "short"):
            self.tables[f"rope_factors_{reach}.weight"] = torch.tensor(rope[f"{reach}_factor"], dtype=torch.float32)
        if original < self.context:
            self.context = original
            self.caveats.append(
                f"The context is cut to {original}: with more, llama.cpp takes LongRoPE's long factors for short texts."
            )

    def tensor_name(self, hf_name: str) -> str | None:
        """llama.cpp's name for a tensor. None for one that is left out: a tied head, or a vision or audio weight."""
        if HEAD.match(hf_name):
            if self._tied:
                return None
        elif self._multimodal and not TEXT_MODEL.match(hf_name):
            return None
        plain = TEXT_MODEL.sub("model.", hf_name).removeprefix("language_model.")
        for ending, known in self.architecture.renames.items():
            if plain.endswith(f".{ending}"):
                plain = plain.removesuffix(ending) + known
                break
        name: str | None = self._names.get_name(plain, (".weight", ".bias", ".scale"))
        if name is None:
            raise UserError(f"export: llama.cpp has no place for the tensor {hf_name}")
        return name

    def converted(self, hf_name: str, tensor: Tensor) -> Tensor:
        return self.architecture.converted(self._config, hf_name, tensor)
