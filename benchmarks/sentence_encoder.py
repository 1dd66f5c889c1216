"""The accuracy of a frozen sentence encoder with a logistic regression, on the chats of a finished run for labels.

python -m benchmarks.sentence_encoder FOLDER

FOLDER is one that `one_job --keep` has left. The classifier is that of the TF-IDF baseline.
"""

import argparse
import json
from pathlib import Path

import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from pipeline.data.augmentation.chats import examples_of
from pipeline.data.chats.jobs import TRAINING, read_chats
from pipeline.evaluation.tfidf import INVERSE_PENALTY

BATCH = 64


@torch.inference_mode()
def embeddings(name: str, texts: list[str]) -> torch.Tensor:
    """The mean of each text's hidden states, at length 1."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name)
    sums_ND = torch.empty(len(texts), model.config.hidden_size)
    for rows in torch.tensor(list(map(len, texts))).argsort().split(BATCH):
        inputs = tokenizer([texts[row] for row in rows], padding=True, truncation=True, return_tensors="pt")
        sums_ND[rows] = (model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(sums_ND)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    options = parser.parse_args()
    results = options.folder / "results"
    prompts, labels = zip(*examples_of(read_chats(results / "chats" / TRAINING)), strict=True)
    tests = list(map(json.loads, (results / "eval/predictions.jsonl").read_bytes().splitlines()))
    features = embeddings(options.encoder, [*prompts, *(test["prompt"] for test in tests)]).numpy()
    classifier = LogisticRegression(C=INVERSE_PENALTY).fit(features[: len(labels)], labels)
    accuracy = classifier.score(features[len(labels) :], [test["reference"].strip() for test in tests])
    print(f"{options.encoder}, from {len(labels):,} chats: accuracy {accuracy:.4f}")


if __name__ == "__main__":
    main()
