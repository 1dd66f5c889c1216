"""The baseline for labels: logistic regression on the TF-IDF of words and characters, from scikit-learn."""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np

from pipeline.data.answers.spelling import spelled_chat
from pipeline.data.chats.jobs import TRAINING, read_chats
from pipeline.evaluation.answers import Answer
from pipeline.evaluation.baselines import EvalContext
from pipeline.tokenization.chat import Chat, Message, is_trained

MOST_WEIGHTS = 10_000_000
"""Features times labels. The solver holds some 25 copies of them."""
INVERSE_PENALTY = 20.0


def _request(messages: Sequence[Message]) -> str:
    return "\n".join(message["content"] for message in messages if message["role"] != "system")


Classifier = Callable[[Sequence[Chat]], list[str]]


def fit_tfidf(training: Sequence[Chat]) -> Classifier:
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline, make_union

    labels = [chat["messages"][-1]["content"] for chat in training]
    if len(set(labels)) == 1:
        return lambda asked: labels[:1] * len(asked)
    options = {"sublinear_tf": True, "dtype": np.float32, "max_features": MOST_WEIGHTS // len(set(labels)) // 2}
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|[^\w\s]", **options)
    characters = TfidfVectorizer(analyzer="char_wb", ngram_range=(2, 5), **options)
    classifier = make_pipeline(make_union(words, characters), LogisticRegression(C=INVERSE_PENALTY))
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        classifier.fit([_request(chat["messages"][:-1]) for chat in training], labels)
    return lambda asked: list(map(str, classifier.predict([_request(chat["messages"]) for chat in asked])))


@lru_cache(maxsize=1)  # A starting model answers fewer chats than the others, and has a baseline of its own.
def _fitted_to(training: Path) -> Classifier:
    return fit_tfidf([chat for chat in read_chats(training) if is_trained(chat["messages"][-1])])


def tfidf_accuracy(context: EvalContext, answers: Sequence[Answer]) -> float | None:
    """It is trained on the same chats as the model."""
    folder = context.held_out.chats
    if not (folder and (folder / TRAINING).exists()):
        return None
    predictions = _fitted_to(folder / TRAINING)([spelled_chat(one.context, one.completion.answers) for one in answers])
    return float(np.mean([text == one.reference.strip() for text, one in zip(predictions, answers, strict=True)]))
