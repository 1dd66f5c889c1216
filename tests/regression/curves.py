"""Short float32 runs of every family and optimiser, whose losses `curves.json` records.

A change that is meant to alter them rewrites that file: python -m tests.regression.curves
"""

import json
import tempfile
from pathlib import Path

from tests.projects import Project, pairs, write_jsonl
from tests.rl.projects import with_problems

RECORDED = Path(__file__).with_name("curves.json")
STAGE = {"batch_size": 2, "grad_accum": 2, "log_every": 1, "eval_every": 4, "eval_tokens": 256}
FAMILIES = ("qwen3", "llama", "lfm2", "moth", "luna", "chimera", "torchtitan")
CASES = {arch: {"model": {"arch": arch, "size": "micro"}} for arch in FAMILIES} | {
    "dpo": {"data": {"preferences": "pairs.jsonl"}, "dpo": {"lr": 1e-3}},
    "dropout": {
        "model": {"dropout": 0.1},
        "pretrain": {"grad_checkpoint": True, "kernels": "torch"},
        "sft": {"optimizer": "sgd"},
    },
    "shortcuts": {"pretrain": {"short_rows": 0.5, "sampled_softmax": 0.8, "mask_documents": True}},
    "torch": {"pretrain": {"kernels": "torch", "sampled_softmax": 0.8}, "sft": {"kernels": "torch"}},
    "sinkhorn": {"model": {"arch": "moth", "size": "micro"}, "pretrain": {"optimizer": "muon_sinkhorn"}},
    "mezo-lora": {"pretrain": {"optimizer": "mezo"}, "sft": {"lora": True, "lr": 2e-4}},
    # Few tokens are drawn, since another CPU's rounding could change a draw.
    "rl": {"rl": {"steps": 3, "max_tokens": 2, "lr": 0.003, "kl": 0.05, "precision": "fp32"}},
}


def train(folder, case, precision="fp32"):
    project = Project.create(folder)
    write_jsonl(folder / "pairs.jsonl", pairs(20))
    stage = STAGE | {"precision": precision}
    project.configure(pretrain=stage | {"steps": 8, "seq_len": 64}, sft=stage | {"steps": 4}, dpo=stage | {"steps": 4})
    if case == "rl":
        with_problems(project)
    return project.configure(**CASES[case]).build(case if case in ("dpo", "rl") else "sft")


def losses(project):
    stages = [stage for stage in ("pretrain", "sft", "dpo", "rl") if (project.results / stage).exists()]
    return {
        f"{stage} {name}": [round(record[name], 6) for record in project.metrics(stage) if name in record]
        for stage in stages
        for name in (("reward", "val_reward", "entropy", "kl") if stage == "rl" else ("loss", "val_loss"))
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as work:
        lines = [f" {json.dumps(case)}: {json.dumps(losses(train(Path(work, case), case)))}" for case in CASES]
    RECORDED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
