"""Reading a config, and the errors that name its mistakes."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from operator import attrgetter

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement

from pipeline.config.loading import read_config, refuse_untyped_schema
from pipeline.config.other_names import IN_A_TRAINING_STAGE
from pipeline.errors import UserError
from tests.projects import ROOT

DATA = "data: {text: corpus}\n"


def load(tmp_path, text, **overrides):
    path = tmp_path / "my.yaml"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_config([path], overrides).validate()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (DATA + "pretrain:\n  stpes: 5", r"my.yaml:3: pretrain.stpes: unknown key. Did you mean 'steps'\?"),
        (DATA + "modle: {}", r"my.yaml:2: modle: unknown key. Did you mean 'model'\?"),
        ("data:\n  text:\n    - {path: a, wieght: 2}", r":3: data.text.0.wieght: .*'weight'"),
        (DATA + "model: {arch: qwen}", r"model.arch: .*'qwen3'"),
        (DATA + "model: {size: mikro}", r"model.size: .*'micro'"),
        (DATA + "model: {widht: 64}", r"model.widht: .*'width'"),
        (DATA + "model: {width: 100, heads: 3}", "model.heads: 3 heads don't divide"),
        (DATA + "model: {width: wide}", r"model.width: .*found 'wide'$"),
        (DATA + "tokenizer: {kind: bytes, vocab_size: 300}", "tokenizer.vocab_size: unknown key"),
        (DATA + "pretrain: {steps: 0}", "pretrain.steps: .*greater than 0"),
        (DATA + "pretrain: {steps: yes}", "pretrain.steps: expected a number"),
        (DATA + "pretrain: {lr: fast}", r"my.yaml:2: pretrain.lr: .*number.*; or .*'auto', found 'fast'$"),
        (DATA + "pretrain: {lr: .nan}", "pretrain.lr: .*number"),
        (DATA + "pretrain: {lr: 1e999}", "pretrain.lr: .*finite"),
        (DATA + "dpo: {learning_rate: 0.1}", r"dpo.learning_rate: unknown key. In snakelm that is dpo.lr\.$"),
        (DATA + "sft: {lora: {r: 8}}", "In snakelm that is sft.lora.rank"),
        (DATA + "rl: {num_generations: 8}", "In snakelm that is rl.group_size"),
        ("data: {text: 'https://me:a@b.org/c@example.org/a.txt'}", "the URL has two possible hosts"),
        ("data: {text: 'http://me:a@server/c@example.org/a.txt'}", "the URL has two possible hosts"),
        (DATA + "base_model: a/b", "In snakelm that is sft.init"),
        (DATA + "seed: 'https://me:PASSW0RD@example.org/a'", r"found 'https://example.org/a"),
        (DATA + "pretrain: {steps: 5, epochs: 1}", "pretrain.epochs: 'steps' already sets the length"),
        (DATA + "pretrain: {seq_len: 4096}", "pretrain.seq_len: 4096 exceeds model.max_seq_len"),
        (DATA + "device: gpu", "device: unknown device 'gpu'"),
        (DATA + "seed: 1\nseed: 2", r"my.yaml:3: duplicate key 'seed', first given at .*my.yaml:2"),
        (DATA + "model:\n\twidth: 3", "my.yaml:3: not valid YAML"),
        (DATA + "model: {scale: tiny}", "model.scale: unknown key. In snakelm that is model.size"),
        (DATA + "pretrain: {max_steps: 5}", "In snakelm that is pretrain.steps"),
        (DATA + "max_samples: 5", r"In snakelm that is data.text.max_tokens .* or data.text.max_documents"),
        ("data: {dataset_name: a/b}", "In snakelm that is data.text.hub"),
        ("data: {text: {hub: a/b, dataset_config: c}}", "In snakelm that is data.text.config"),
        ("data: {text: {hub: a/b, dataset_split: c}}", "In snakelm that is data.text.split"),
        (DATA + "pretrain: {save_every: 5}", "In snakelm that is pretrain.checkpoint_every"),
        (DATA + "pretrain: {mezo_direction: gaussian}", "In snakelm that is pretrain.mezo.direction"),
        (DATA + "sft: {--decay-frac: 0.25}", "In snakelm that is sft.decay_fraction"),
        ("seed: 1", "data.text: is missing"),
        ("data: {tokens: bins}", "tokenizer: must name the tokenizer"),
        ("data: {text: {path: a, split: test}}", "data.text.0.split: applies only to a source with 'hub'"),
        ("data: &a {text: *a}", "refers to itself"),
        (DATA.encode("utf-16"), "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_line_and_key(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, text)


def test_numbers_are_read_as_people_write_them(tmp_path):
    text = "\ufeff" + DATA + "seed: 010\npretrain:\n  lr: 1e-3\n  steps: 10_000\nsft: {tokens: 2e6}\n"
    config = load(tmp_path, text.replace("\n", "\r\n"))
    assert (config.seed, config.pretrain.lr, config.pretrain.steps, config.sft.tokens) == (10, 0.001, 10_000, 2_000_000)


def test_an_explicit_key_beats_the_preset_which_beats_the_default(tmp_path):
    config = load(tmp_path, DATA + "model: {size: 103m, layers: 3}\npretrain: {seq_len: 128}")
    assert (config.model.layers, config.model.width, config.model.tie_embeddings) == (3, 768, True)
    assert (config.tokenizer.vocab_size, config.pretrain.seq_len, config.pretrain.grad_accum) == (24_000, 128, 8)


def test_the_103m_preset_has_103_million_parameters(tmp_path):
    assert round(load(tmp_path, DATA + "model: {size: 103m}").model.parameters(24_000) / 1e6) == 103


def test_overrides_arrive_as_text_and_steps_replaces_epochs(tmp_path):
    config = load(tmp_path, DATA + "pretrain: {epochs: 2, seq_len: 64}", pretrain={"steps": "1e2", "lr": "1e-3"})
    assert (config.pretrain.steps, config.pretrain.epochs, config.pretrain.lr, config.pretrain.seq_len) == (
        100,
        None,
        0.001,
        64,
    )


def test_text_that_looks_like_another_value_stays_as_it_was_written(tmp_path):
    texts = ["007", "1.10", "1e3", "1_000", "+4", "...", "-", "1.2.3", "null", "true"]
    config = load(tmp_path, DATA, eval={"prompts": texts}, sft={"lora": "false", "init": "null", "steps": "007"})
    assert list(config.eval.prompts) == texts
    assert (config.sft.lora, config.sft.init, config.sft.steps) == (None, None, 7)
    config = load(tmp_path, "data: {text: 2024.10}\neval: {prompts: [007, 1e3]}")
    assert (config.data.text[0].path, *config.eval.prompts) == ("2024.10", "007", "1e3")


def test_every_key_that_is_offered_for_another_project_s_name_exists(tmp_path):
    sft = load(tmp_path, DATA + "sft: {lora: true}").sft
    for ours in IN_A_TRAINING_STAGE:
        attrgetter(re.match(r"[\w.]*\w", ours)[0])(sft)
    assert not {name for names in IN_A_TRAINING_STAGE.values() for name in names} & type(sft).model_fields.keys()


def test_a_schema_keeps_its_types_or_is_refused(tmp_path):
    rl = {"reward": "json", "json_schema": {"enum": ["01", 1, "null"], "const": "5"}}
    assert load(tmp_path, DATA, rl=rl).rl.json_schema == rl["json_schema"]
    refuse_untyped_schema({"rl": {"json_schema": {"type": "object", "required": ["a"]}}})
    with pytest.raises(UserError, match=r"rl\.json_schema\.enum: .* Put the schema in a file"):
        refuse_untyped_schema({"rl": rl})


def test_another_kind_replaces_its_section(tmp_path):
    assert load(tmp_path, DATA + "tokenizer: {vocab_size: 300}", tokenizer={"kind": "bytes"}).tokenizer.kind == "bytes"


@pytest.mark.parametrize("recipe", sorted((ROOT / "config").glob("*.yaml")), ids=lambda path: path.name)
def test_each_recipe_passes_the_settings_and_the_schema(recipe):
    assert read_config([recipe]).validate().data.text
    jsonschema.validate(yaml.safe_load(recipe.read_text()), json.loads((ROOT / "config" / "schema.json").read_text()))


def test_the_schema_and_the_key_tables_are_up_to_date(tmp_path):
    shutil.copy(ROOT / "config" / "README.md", tmp_path)
    command = [sys.executable, "-m", "pipeline.config.reference", tmp_path]
    subprocess.run(command, check=True, env=os.environ | {"SNAKELM_DESCRIBE_SETTINGS": "1"})
    for name in ("README.md", "schema.json"):
        assert (ROOT / "config" / name).read_text() == (tmp_path / name).read_text(), "run `make generated`"


@pytest.mark.parametrize(("name", "extras"), [("snakelm", []), ("extras", ["jax", "eval", "tensorboard"])])
def test_the_conda_environments_pin_the_dependencies_as_the_constraints_do(name, extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    constraints = (ROOT / "envs" / "constraints.txt").read_text().lower().replace("_", "-")
    pins = dict(re.findall(r'(?m)^(\S+)==([^\s;]+)(?:; python-version < "3.15")?$', constraints))
    environment = yaml.safe_load((ROOT / "envs" / f"{name}.yaml").read_text())
    wanted = [Requirement(line) for line in lines]
    assert all(one.specifier.contains(pins[one.name], prereleases=True) for one in wanted)
    listed = {line.partition(";")[0] for line in environment["dependencies"][-1]["pip"]}
    assert listed == {f"{one.name}=={pins[one.name]}" for one in wanted if not one.name.startswith("snakemake")}
    assert environment["channels"] == ["conda-forge"]
