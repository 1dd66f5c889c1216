"""What a name that the user gives for a model stands for."""

import re
from pathlib import Path

from pipeline.store.atomic import read_note

KEYED = False


def is_foreign_model(folder: Path) -> bool:
    """A model folder that another tool wrote."""
    config, tokenizer = (read_note(folder / name) for name in ("config.json", "tokenizer_config.json"))
    # `transformers` copies our section into a config that it saves, and may save another tokenizer beside it.
    return "model_type" in config and any(file and "snakelm" not in file for file in (config, tokenizer))


def is_hub_name(name: str) -> bool:
    """`owner/model`, where no local folder is called `owner`."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+(@\S+)?", name)) and not Path(name.partition("/")[0]).exists()
