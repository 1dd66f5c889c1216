"""A stock folder's network as GGUF fields and tensors. What llama.cpp would compute otherwise is refused."""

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
from pipeline.export.architectures import ARCHITECTURES
from pipeline.models.attention import pair_order
from pipeline.store.atomic import read_json

# Dynamic scaling sets in only past the model's context.
ROPES = ("default", "dynamic", "linear", "yarn")
USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale": None, "attention_factor": None}
# A model that also sees images keeps its text model under another name.
TEXT_MODEL = re.compile(r"^(language_model\.model|model\.language_model)\.")
VISION = re.compile(r"(model\.)?(vision_tower|multi_modal_projector)\.")
Keys = gguf.Keys


class Network:
    def __init__(self, folder: Path) -> None:
        values = read_json(folder / "config.json")
        self._kind = values.get("model_type")
        if self._kind not in ARCHITECTURES:
            raise UserError(f"export: GGUF is written for {', '.join(ARCHITECTURES)}, and this is a {self._kind} model")
        self._arch = ARCHITECTURES[self._kind]
        self._config = config = transformers.AutoConfig.for_model(**values).get_text_config()
        self._head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self._names = gguf.get_tensor_name_map(self._arch.theirs, config.num_hidden_layers)
        self.name: str = gguf.MODEL_ARCH_NAMES[self._arch.theirs]
        self.vocab_size: int = config.vocab_size
        self.context: int = config.max_position_embeddings
        """The longest that llama.cpp computes rightly."""
        self.fixed_context: int | None = None
        """A server that is set to a longer one computes even short texts otherwise."""
        self.fields: dict[str, Any] = {}
        """Their keys have `{arch}` for the architecture's name."""
        self.tables: dict[str, Tensor] = {}
        """Tensors that follow from the config."""
        self.caveats: list[str] = []
        self._check_layers()
        self._add_windows()
        self._add_rope()
        self._add_shape()

    def check_lora(self, targets: Iterable[str]) -> None:
        """An adapter on the embedding or the head parts the two."""
        ends = [target for target in targets if target.rpartition(".")[2] in ("lm_head", "embed_tokens")]
        if ends and not self._arch.own_head:
            raise UserError(f"export: llama.cpp cannot run a {self._kind} model with {ends[0]} in lora.targets")

    def _refuse(self, trait: str) -> NoReturn:
        raise UserError(f"export: llama.cpp cannot run a {self._kind} model with {trait} (see its config.json)")

    def _get(self, key: str) -> Any:
        return getattr(self._config, key, None)

    def _check_layers(self) -> None:
        arch, config = self._arch, self._config
        activation = self._get("hidden_activation") or config.hidden_act
        if activation not in arch.activations:
            self._refuse(f"the activation {activation}")
        if not arch.biases and (self._get("attention_bias") or self._get("mlp_bias")):
            self._refuse("attention_bias or mlp_bias")
        if self._get("use_bidirectional_attention"):
            self._refuse("use_bidirectional_attention")
        if not arch.own_head and not config.tie_word_embeddings:
            self._refuse("tie_word_embeddings: false")
        if not arch.any_head_dim and self._head_dim * config.num_attention_heads != config.hidden_size:
            self._refuse(f"head_dim: {self._head_dim}")
        if arch.soft_caps and not (config.attn_logit_softcapping and config.final_logit_softcapping):
            self._refuse("no attn_logit_softcapping or final_logit_softcapping")
        if arch.rope_period:
            has_rope = [bool(value) for value in config.no_rope_layers[: config.num_hidden_layers]]
            if has_rope != self._all_but_every(arch.rope_period):
                self._refuse(f"no_rope_layers other than every {arch.rope_period}th")

    def _all_but_every(self, period: int) -> list[bool]:
        return [layer % period != period - 1 for layer in range(self._config.num_hidden_layers)]

    def _add_windows(self) -> None:
        window, periods = self._get("sliding_window"), self._arch.window_periods
        slides = [kind == "sliding_attention" for kind in self._get("layer_types") or ["sliding_attention"]]
        if not periods:
            if window and any(slides) and window < self.context:
                self.context = window
                self.caveats.append(f"llama.cpp lacks this model's sliding window, so the context is cut to {window}.")
            return
        period = next((period for period in periods if slides == self._all_but_every(period)), None)
        if period is None or all(slides):  # It crashes unless some layer sees the whole context.
            self._refuse("these layer_types")
        self.fields[Keys.Attention.SLIDING_WINDOW] = window
        if period != periods[0]:
            self.fields[Keys.Attention.SLIDING_WINDOW_PATTERN] = period
            self.caveats.append(
                f"Ollama 0.24 computes it wrongly: it gives full attention to one layer in {periods[0]}."
            )

    def _add_rope(self) -> None:
        rope = self._config.rope_parameters
        if local := rope.get("sliding_attention"):
            if local["rope_type"] != "default":
                self._refuse("scaled RoPE in its sliding layers")
            # The second is Ollama's name.
            self.fields |= dict.fromkeys(
                (Keys.Rope.FREQ_BASE_SWA, "{arch}.rope.local.freq_base"), float(local["rope_theta"])
            )
            rope = rope["full_attention"]
        kind = rope["rope_type"]
        if kind not in ROPES + self._arch.ropes:
            self._refuse(f"the rope_type {kind}")
        rotated = (
            int(self._head_dim * rope.get("partial_rotary_factor", 1)) if self._arch.partial_rope else self._head_dim
        )
        self.fields |= {Keys.Rope.DIMENSION_COUNT: rotated, Keys.Rope.FREQ_BASE: float(rope["rope_theta"])}
        if kind in ("linear", "yarn"):
            self.fields |= {Keys.Rope.SCALING_TYPE: kind, Keys.Rope.SCALING_FACTOR: float(rope["factor"])}
        if kind in ("yarn", "longrope"):
            self.fields[Keys.Rope.SCALING_ORIG_CTX_LEN] = rope["original_max_position_embeddings"]
        if kind == "yarn":
            for key, usual in USUAL_YARN.items():
                if rope.get(key) not in (None, usual):
                    self._refuse(f"YaRN's {key}: {rope[key]}")
        elif kind == "llama3":
            # llama.cpp divides each frequency by a number of this table.
            plain = rope["rope_theta"] ** -(torch.arange(0, rotated, 2) / rotated)
            self.tables["rope_freqs.weight"] = plain / ROPE_INIT_FUNCTIONS[kind](self._config)[0]
        elif kind == "longrope":
            self.fields[Keys.Rope.SCALING_ATTN_FACTOR] = float(ROPE_INIT_FUNCTIONS[kind](self._config)[1])
            for reach in ("long", "short"):
                self.tables[f"rope_factors_{reach}.weight"] = torch.tensor(rope[f"{reach}_factor"], dtype=torch.float32)
            self.fixed_context = rope["original_max_position_embeddings"]
            self.caveats.append(
                f"With a context above {self.fixed_context}, llama.cpp takes the long RoPE factors for short texts too."
            )

    def _add_shape(self) -> None:
        config = self._config
        self.fields |= {
            Keys.LLM.VOCAB_SIZE: self.vocab_size,
            Keys.LLM.CONTEXT_LENGTH: self.context,
            Keys.LLM.EMBEDDING_LENGTH: config.hidden_size,
            Keys.LLM.BLOCK_COUNT: config.num_hidden_layers,
            Keys.LLM.FEED_FORWARD_LENGTH: config.intermediate_size,
            Keys.Attention.HEAD_COUNT: config.num_attention_heads,
            Keys.Attention.HEAD_COUNT_KV: config.num_key_value_heads,
            Keys.Attention.KEY_LENGTH: self._head_dim,
            Keys.Attention.VALUE_LENGTH: self._head_dim,
            Keys.Attention.LAYERNORM_RMS_EPS: float(config.rms_norm_eps),
        }
        if self._arch.soft_caps:
            self.fields[Keys.LLM.ATTN_LOGIT_SOFTCAPPING] = float(config.attn_logit_softcapping)
        if cap := self._get("final_logit_softcapping"):
            self.fields[Keys.LLM.FINAL_LOGIT_SOFTCAPPING] = float(cap)

    def tensor_name(self, stock: str) -> str | None:
        """None for a tensor that text doesn't need."""
        if VISION.match(stock):
            return None
        plain = TEXT_MODEL.sub("model.", stock).removeprefix("language_model.")
        name: str | None = self._names.get_name(plain, (".weight", ".bias"))
        if name is None:
            raise UserError(f"export: llama.cpp has no place for the tensor {stock}")
        return None if name == "output.weight" and self._config.tie_word_embeddings else name

    def converted(self, stock: str, tensor: Tensor) -> Tensor:
        arch, module = self._arch, stock.split(".")[-2]
        tensor = tensor.float()
        if arch.centred_norms and module.endswith("norm"):
            tensor = tensor + 1
        if arch.query_scale and module == arch.scaled_by:
            tensor = tensor * (arch.query_scale(self._config) / self._config.query_pre_attn_scalar) ** 0.5
        if arch.rotates_neighbours and module in ("q_proj", "k_proj"):
            tensor = pair_order(tensor, self._head_dim, neighbours=True)
        return tensor
