"""A model folder's sampling defaults, for llama.cpp and Ollama. Both apply top-k and top-p unless told not to."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import gguf

from pipeline.config.answers import CHAT_TEMPERATURE, AnswerFormat
from pipeline.store.atomic import read_json

# The order of `transformers`. llama.cpp's puts the temperature last, so that `top_p` and `min_p` keep other tokens.
ORDER = "penalties;temperature;top_k;top_p;min_p"
Keys = gguf.Keys.General


@dataclass(frozen=True)
class ServedSampling:
    """The keys of a `generation_config.json`. The defaults are those of `snakelm chat`."""

    temperature: float = CHAT_TEMPERATURE
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def read(cls, folder: Path, answers: AnswerFormat | None = None) -> "ServedSampling":
        config = read_json(folder / "generation_config.json")
        do_sample = config.get("do_sample")
        # With `do_sample`, these are the defaults of `transformers`.
        default = cls(temperature=1.0, top_k=50) if do_sample else cls((answers or AnswerFormat()).temperature())
        sampling = replace(default, **{key: config[key] for key in asdict(default) if config.get(key) is not None})
        return replace(sampling, temperature=0.0) if do_sample is False else sampling

    def parameters(self, context: int) -> dict[str, float]:
        """The `PARAMETER`s of a Modelfile. The repetition penalty covers the whole context, as in `transformers`."""
        parameters = asdict(self)
        parameters["repeat_penalty"] = parameters.pop("repetition_penalty")
        return parameters | {"repeat_last_n": context}

    def fields(self, context: int) -> dict[str, Any]:
        """The same as GGUF metadata."""
        return {
            Keys.SAMPLING_SEQUENCE: ORDER,
            Keys.SAMPLING_TEMP: float(self.temperature),
            Keys.SAMPLING_TOP_K: self.top_k,
            Keys.SAMPLING_TOP_P: float(self.top_p),
            Keys.SAMPLING_MIN_P: float(self.min_p),
            Keys.SAMPLING_PENALTY_REPEAT: float(self.repetition_penalty),
            Keys.SAMPLING_PENALTY_LAST_N: context,
        }
