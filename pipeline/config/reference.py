"""Writes `config/schema.json` and the key tables of `config/README.md` from the settings classes.

Run `make generated` after changing a setting.
"""

import argparse
import json
from collections.abc import Container
from pathlib import Path
from typing import Any

from pydantic.json_schema import models_json_schema

from pipeline.config.base import DESCRIBED, Settings
from pipeline.config.cluster import ClusterSettings
from pipeline.config.data import CleanSettings, DataSettings, Source, TokenFileSettings
from pipeline.config.families import FAMILIES, family
from pipeline.config.model import ModelSettings
from pipeline.config.outputs import EvalSettings, ExportSettings, ReportSettings
from pipeline.config.root import Config
from pipeline.config.smoke import SmokeSettings
from pipeline.config.tokenizers import TOKENIZERS
from pipeline.config.training import (
    LoraSettings,
    MezoSettings,
    MuonSinkhornSettings,
)
from pipeline.config.training_stages import TRAINING_STAGES

MARK = "<!-- Generated from the settings classes by `make generated`. -->"


def schema() -> dict[str, Any]:
    registries: dict[str, list[Any]] = {
        "model": list(dict.fromkeys(map(family, FAMILIES))),
        "tokenizer": list(TOKENIZERS.values()),
    }
    classes: list[Any] = [Config.with_stages(), *registries["model"], *registries["tokenizer"]]
    definitions = models_json_schema([(cls, "validation") for cls in classes])[1]["$defs"]
    source = {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/Source"}]}
    for definition in definitions.values():
        definition.pop("required", None)  # Presets fill these in.
        for field in definition["properties"].values():
            field.pop("title", None)
            if (items := field.get("items", {})).get("type") == "string" or "$ref" in items:
                item = source if "$ref" in field["items"] else field["items"]
                del field["type"], field["items"]
                field["anyOf"] = [item, {"type": "array", "items": item}]
    root = definitions.pop("Config")
    for section, members in registries.items():
        del definitions[root["properties"][section].pop("$ref").rpartition("/")[2]]
        root["properties"][section]["anyOf"] = [{"$ref": f"#/$defs/{cls.__name__}"} for cls in members]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}


def _table(title: str, cls: type[Settings], unlike: type[Settings] | None = None) -> str:
    cls.model_rebuild()
    rows = []
    for name, field in cls.model_fields.items():
        shared = unlike.model_fields.get(name) if unlike else None
        if not field.description or (shared and shared.default == field.default):
            continue
        blank = field.is_required() or isinstance(field.default, Settings) or field.default in (None, ())
        default = "" if blank else f"`{json.dumps(field.default).strip(chr(34))}`"
        cells = (f"`{name}`", default, field.description)
        rows.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n")
    table = "\n| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows) if rows else ""
    return f"\n## {title}\n\n{cls.__doc__}\n{table}"


def _subsections(cls: type[Settings], whose: str, skipped: Container[str] = ()) -> list[str]:
    kinds = {name: field.annotation for name, field in cls.model_fields.items() if name not in skipped}
    return [
        _table(f"`model.{name}`, {whose}", kind)
        for name, kind in kinds.items()
        if isinstance(kind, type) and issubclass(kind, Settings)
    ]


def _stage_tables() -> list[str]:
    """Every key of the first training stage. For the others, only the keys that differ from it."""
    first, *later = TRAINING_STAGES.values()
    tables = [_table(f"`{first.name}`", first.settings_class())]
    for stage in later:
        title = f"`{stage.name}`, where it differs from `{first.name}`"
        tables.append(_table(title, stage.settings_class(), unlike=first.settings_class()))
    return tables


def key_tables() -> str:
    tables = [
        _table("Top level", Config.with_stages()),
        _table("`data`", DataSettings),
        _table("A source", Source),
        _table("`data.tokens`", TokenFileSettings),
        _table("`data.clean` and `data.chat_clean`", CleanSettings),
        *(_table(f"`tokenizer`, kind `{kind}`", cls) for kind, cls in TOKENIZERS.items()),
    ]
    for cls in dict.fromkeys(map(family, FAMILIES)):
        names = " or ".join(f"`{name}`" for name in FAMILIES if family(name) is cls)
        tables.append(_table(f"`model`, arch {names}", cls))
        tables += _subsections(cls, f"arch {names}", skipped=ModelSettings.model_fields)
    tables += [
        *_subsections(ModelSettings, "any arch"),
        *_stage_tables(),
        _table("A stage's `muon_sinkhorn`", MuonSinkhornSettings),
        _table("A stage's `mezo`", MezoSettings),
        _table("A stage's `lora`", LoraSettings),
        _table("`eval`", EvalSettings),
        _table("`report`", ReportSettings),
        _table("`export`", ExportSettings),
        _table("`smoke`", SmokeSettings),
        _table("`cluster`", ClusterSettings),
    ]
    return "".join(tables)


def generated_files(folder: Path) -> dict[Path, str]:
    introduction = (folder / "README.md").read_text(encoding="utf-8").partition(MARK)[0]
    return {
        folder / "schema.json": json.dumps(schema(), indent=1, ensure_ascii=False) + "\n",
        folder / "README.md": f"{introduction}{MARK}\n{key_tables()}",
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    if not DESCRIBED:
        parser.error("set SNAKELM_DESCRIBE_SETTINGS=1, as `make generated` does")
    for path, text in generated_files(parser.parse_args().folder).items():
        path.write_text(text, encoding="utf-8")
