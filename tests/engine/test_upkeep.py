"""`snakelm verify`, `snakelm prune`, and results of earlier format versions."""

import json
import shutil

import pytest

from pipeline.data.batches import PackedChats
from pipeline.data.documents import read_documents
from pipeline.data.token_files import TokenStream
from pipeline.errors import UserError
from pipeline.evaluation.likelihood import mean_loss
from pipeline.evaluation.text import score_texts
from pipeline.models.folders import load_model
from pipeline.store.manifests import FORMAT_VERSION
from pipeline.store.verifying import verify
from pipeline.training.checkpoints import Checkpoints
from tests.projects import ROOT

STORED = ROOT / "tests" / "formats"


def flip(path, at=-3):
    content = bytearray(path.read_bytes())
    content[at] ^= 1
    path.chmod(0o644)
    path.write_bytes(content)


def test_verify_names_a_flipped_byte_in_any_result(finished):
    assert "files match" in finished.snakelm("verify").output
    visible = [
        path
        for path in finished.results.rglob("*")
        if path.is_file() and "/." not in str(path.relative_to(finished.folder))
    ]
    assert len(visible) > 50
    for path in visible:
        flip(path, path.stat().st_size // 2)
        assert any(problem.startswith(f"{path}:") for problem in verify(finished.results).problems), path
        flip(path, path.stat().st_size // 2)


def test_repair_lets_the_next_run_rebuild_damage_without_training(finished):
    before = finished.weights("sft")
    flip(finished.results / "sft" / "model" / "model.safetensors")
    flip(next(finished.results.glob(".store/tokens/*/out/tokens.bin")))
    result = finished.snakelm("verify", check=False)
    assert result.status != 0
    assert "results/sft/model/model.safetensors: differs" in result.output
    finished.snakelm("verify", "--repair")
    assert "tokens" in finished.dry_run("results/sft/model").stages
    assert finished.build("sft").computed == {"tokens"}
    assert finished.weights("sft") == before
    assert verify(finished.results).problems == []


def test_prune_lists_first_and_never_causes_training(finished):
    old = finished.json("sft/manifest.json")["key"]
    finished.configure(sft={"steps": 2}).build()
    assert f"sft/{old}" in finished.snakelm("prune").output
    assert (finished.results / ".store" / "sft" / old).exists()
    finished.snakelm("prune", "--yes", "--documents")
    assert not (finished.results / ".store" / "sft" / old).exists()
    assert {path.name for path in finished.results.rglob("*.parquet")} == {"val.parquet"}
    assert finished.snakemake().idle
    assert verify(finished.results).problems == []
    assert finished.configure(eval={"max_chats": 1}).pending() == {"evaluate", "report"}
    assert "ingest" in finished.configure(tokenizer={"sample_mb": 99}).dry_run("results/sft/model").stages
    assert not {"pretrain", "sft"} & finished.build("sft").computed


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_stored_result_of_each_format_version_opens_whole(version):
    results = STORED / f"v{version}"
    assert verify(results).problems == []
    expected = json.loads((results / "eval" / "metrics.json").read_text())["sft"]
    saved = load_model(results / "sft" / "model")
    texts = [document.text for document in read_documents(results / "data" / "val.parquet")]
    assert score_texts(saved, texts)["bits_per_byte"] == pytest.approx(expected["bits_per_byte"], rel=1e-4)
    chats = PackedChats([results / "chats" / "val.safetensors"])
    assert mean_loss(saved.model, chats) == pytest.approx(expected["chat_loss"], rel=1e-4)
    tokens = TokenStream([results / "tokens" / "val.bin"], saved.tokenizer)
    assert saved.tokenizer.decode(tokens.read(0, len(tokens))) == "".join(f"{text}<|endoftext|>" for text in texts)
    history, state = Checkpoints(results / "checkpoints").latest()
    assert history.step == 3
    assert {f"model/{name}" for name in saved.model.state_dict()} < set(state)


def test_a_newer_format_version_is_refused(tmp_path):
    results = shutil.copytree(STORED / "v1", tmp_path / "results")
    for path in (results / "sft" / "model" / "config.json", results / "data" / "manifest.json"):
        path.write_text(path.read_text().replace('"format_version": 1', f'"format_version": {FORMAT_VERSION + 1}'))
    for attempt in (lambda: load_model(results / "sft" / "model"), lambda: verify(results)):
        with pytest.raises(UserError, match="written by a newer snakelm"):
            attempt()


@pytest.mark.parametrize("name", ["moth", "luna", "chimera", "packed", "hub"])
def test_the_stored_folder_of_each_family_gives_the_loss_that_it_had(name):
    text = "Mia was a little fox. One cold day, Mia went to the park, and there Mia found a red kite."
    expected = json.loads((STORED / "v1-families" / "losses.json").read_text())[name]
    assert score_texts(load_model(STORED / "v1-families" / name), [text])["loss"] == pytest.approx(expected, abs=2e-5)
