"""What the trainer promises of itself: building one writes nothing, and LoRA's token rows follow their tokens."""

import numpy as np
import pytest
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoTokenizer

from pipeline.config.training import PretrainSettings
from pipeline.data.batch import Batch
from pipeline.data.batches import RowDataset
from pipeline.store.runs import checkpoint_step, run_id
from pipeline.training.budget import resolve_settings
from pipeline.training.checkpoints import RunNote, read_checkpoint
from pipeline.training.spec import TrainingSpec
from pipeline.training.trainer import Trainer
from tests.models.families import CPU, tiny
from tests.models.foreign import HEADERS, foreign_folder
from tests.projects import write_jsonl


class RandomRows(RowDataset):
    length = 16

    def __len__(self):
        return 64

    def fetch(self, indices, epochs, rows):
        token_ids = np.random.default_rng(0).integers(300, size=(rows, self.length + 1))
        return Batch(token_ids[:, :-1], token_ids[:, 1:])


def test_building_a_trainer_and_timing_a_step_writes_no_file(tmp_path, monkeypatch):
    model, tokenizer = tiny("qwen3")
    settings = PretrainSettings(steps=2, seq_len=16, kernels="torch", tensorboard=True, checkpoint_every=1)
    spec = TrainingSpec("pretrain", settings, model.settings, tokenizer, RandomRows(), RandomRows(), seed=0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    trainer = Trainer(spec, resolve_settings(spec, CPU), CPU)
    trainer.backend.update(0, trainer.batches.batch(0), 1.0)
    assert list(tmp_path.iterdir()) == []
    trainer.train(tmp_path)
    assert (tmp_path / "checkpoints").is_dir()


@pytest.mark.slow
@pytest.mark.parametrize("first_answer", ["<NO>", "no"])
def test_lora_continues_on_data_with_other_added_tokens(project, first_answer):
    """The second run's token comes before the first run's, so the stored rows must move. It learns almost nothing."""
    base = foreign_folder(project.folder / "base", template=HEADERS)
    theirs = AutoTokenizer.from_pretrained(base)
    theirs.add_tokens(["<YES>", "<NO>"])
    theirs.save_pretrained(base)
    yes = theirs.convert_tokens_to_ids("<YES>")
    project.configure(data={"text": None}, model=None, tokenizer=None, pretrain=None)

    def train(answer, **sft):
        chats = [{"prompt": f"Is {number} odd?", "completion": answer} for number in range(20)]
        write_jsonl(project.folder / "chats.jsonl", chats)
        project.configure(sft={"init": "base", "lora": True, "decay_fraction": 0} | sft).build("sft")
        checkpoint = project.entry("sft").kept_state
        assert checkpoint_step(checkpoint) == sft["steps"]
        return RunNote.beside(checkpoint).trained_token_ids, read_checkpoint(checkpoint)[1]

    def embeddings():
        return load_file(project.results / "sft/model/model.safetensors")["model.embed_tokens.weight"]

    first_ids, first_state = train(first_answer, steps=3, lr=0.01)
    trained = embeddings()
    second_ids, second_state = train("<YES>", steps=4, lr=1e-9, continue_from=run_id(project.plan().slots["sft"]))
    assert second_ids == sorted([*first_ids, yes])
    others = [token_id for token_id in range(len(trained)) if token_id != yes]
    assert_close(embeddings()[others], trained[others])
    assert {int(count) for name, count in second_state.items() if name.endswith("/count")} == {4}
    for name in (name for name in first_state if name.endswith("tokens_delta.default/square")):
        kept = second_state[name][[second_ids.index(token_id) for token_id in first_ids]]
        assert (kept >= 0.94 * first_state[name]).all()  # AdamW's second moment has decayed by one step.
