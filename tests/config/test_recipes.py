"""Every recipe in `config/` passes `smoke` on a CPU. Local folders stand in for its Hub data sets."""

import json
import os
import shutil

import pytest
import yaml

from pipeline.config.experiments import smoke
from pipeline.config.loading import read_config
from tests.projects import ROOT, Project, questions, stories, write_jsonl

RECIPES = sorted(path.stem for path in (ROOT / "config").glob("*.yaml") if path.stem != "my")
FULL_SIZE = ("fineweb-103m", "fineweb-103m-8gpu", "luna", "moth", "torchtitan-jax")


def write_local_dataset(folder, source, chats):
    split = source.get("split", "train")
    records = [{"text": text} for text in stories(400)][slice(300) if split == "train" else slice(300, None)]
    if chats:
        turns = ((chat["question"], chat["answer"]) for chat in questions(100))
        records = [
            {"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": a}]} for q, a in turns
        ]
    home = folder / source["hub"]
    write_jsonl(home / f"{split}.jsonl", records)
    files = [{"split": path.stem, "path": path.name} for path in home.glob("*.jsonl")]
    configs = [{"config_name": source.get("config", "default"), "data_files": files}]
    (home / "README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")


@pytest.mark.slow
@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_passes_smoke(tmp_path, name):
    if name in FULL_SIZE and not os.environ.get("SNAKELM_TEST_FULL_SIZE"):
        pytest.skip("it takes minutes and up to 16 GB; SNAKELM_TEST_FULL_SIZE=1 runs it")
    recipe = shutil.copy(ROOT / "config" / f"{name}.yaml", tmp_path / "my.yaml")
    config = yaml.safe_load(recipe.read_text())
    for key, source in config["data"].items():
        if "hub" in source:
            write_local_dataset(tmp_path, source, key == "chats")
    project = Project(tmp_path)
    if name in FULL_SIZE:
        project.snakemake("smoke", "--cores", "2", "--config", "smoke=cpu")
    else:
        project.configure(smoke="cpu").build("smoke/report")
    for stage in ("pretrain", "sft") if "chats" in config["data"] else ("pretrain",):
        assert project.json(f"smoke/{stage}/manifest.json")["steps"] == 2
    assert (project.results / "smoke" / "report.html").exists()


def test_smoke_on_the_cpu_takes_one_process_one_row_and_little_data():
    raw = read_config([ROOT / "config" / "fineweb-103m-8gpu.yaml"], {"smoke": "cpu", "nodes": 2, "sharding": "fsdp"})
    small = smoke(raw).validate()
    assert (small.device, small.world, small.pretrain.rows, small.sft.rows) == ("cpu", 1, 1, 1)
    assert [source.max_documents for source in (*small.data.text, *small.data.chats)] == [1000, 1000]
    assert (small.model, small.pretrain.seq_len) == (raw.validate().model, 1024)


@pytest.mark.slow
def test_the_smoke_test_of_a_recipe_for_a_cluster_needs_no_cluster(project):
    project.configure(device="cuda", nodes=2, processes=8, smoke={"device": "cpu", "batch_size": 3})
    assert "pretrain" in project.dry_run("results/smoke/pretrain/model").stages
    project.build("smoke/pretrain")
    assert project.json("smoke/pretrain/manifest.json")["tokens"] == 2 * 3 * 32
