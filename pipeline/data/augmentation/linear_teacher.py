"""A linear classifier whose probabilities a new model learns from. It is fast enough to label every batch.

Its features are the TF-IDF of character n-grams and of pairs of words. On a split of BANKING77's training file, the
pairs raised an SVM's accuracy from 90.5% to 91.8%.
"""

import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import regex
from numpy.typing import NDArray
from scipy.sparse import csr_matrix, hstack
from scipy.special import softmax
from xxhash import xxh32_intdigest

from pipeline.data.answers.copied_values import UNSPACED

TERM = regex.compile(rf"[{UNSPACED}]\p{{M}}*|[^\W{UNSPACED}]+|\S")
N_GRAMS = range(2, 6)
STEM = 5
"""In a pair, a word stands for all that begin with the same so many characters."""
PAIR_WINDOW = 16
BUCKETS = 2**22
MOST_WEIGHTS = 10_000_000
"""Features times labels, for each of the two kinds of feature."""
SVM_TEMPERATURE = 0.2
"""An SVM's scores lie near ±1 for any data, so one temperature turns them into probabilities."""

Indices = NDArray[np.int64]
Occurrences = tuple[Indices, Indices]
"""For each occurrence of a feature, the index of its prompt and its hash."""


@lru_cache(maxsize=2**16)
def _hashes(word: str) -> tuple[int, Indices]:
    """Of the word's stem, and of its n-grams."""
    padded = f" {word} "
    n_grams = [padded[at : at + size] for size in N_GRAMS for at in range(len(padded) - size + 1)]
    return xxh32_intdigest(word[:STEM].encode()), np.array([xxh32_intdigest(one.encode()) for one in n_grams])


def _occurrences(prompts: Sequence[str]) -> tuple[Occurrences, Occurrences]:
    """Of the n-grams, and of the pairs. Each word also pairs with itself, and only neighbours keep their order."""
    words = [TERM.findall(prompt.lower()) or [""] for prompt in prompts]
    stems, n_grams = zip(*(_hashes(word) for own in words for word in own), strict=True)
    prompt_W = np.repeat(np.arange(len(prompts)), list(map(len, words)))
    stem_W = np.array(stems)
    ends_W = np.searchsorted(prompt_W, prompt_W, side="right")
    first, distance = np.nonzero(np.arange(len(stems))[:, None] + np.arange(PAIR_WINDOW) < ends_W[:, None])
    left = first[distance == 1]
    pairs = np.concatenate([stem_W[first] + stem_W[first + distance], 3 * stem_W[left] + stem_W[left + 1]])
    prompt_of_n_gram = prompt_W.repeat(list(map(len, n_grams)))
    return (prompt_of_n_gram, np.concatenate(n_grams)), (prompt_W[np.concatenate([first, left])], pairs)


def _distinct(values: Indices) -> Indices:
    """As `np.unique`, which takes ten times as long."""
    values = np.sort(values)
    return values[np.diff(values, prepend=-1) > 0]


class _Tfidf:
    """Weights the commonest features that occur in two prompts or more, and leaves out the others."""

    def __init__(self, occurrences: Occurrences, prompts: int, most_features: int) -> None:
        rows, hashes = occurrences
        frequencies = np.bincount(_distinct(rows * BUCKETS + hashes % BUCKETS) % BUCKETS, minlength=BUCKETS)
        repeated = np.flatnonzero(frequencies > 1)
        kept = repeated[np.argsort(-frequencies[repeated], kind="stable")[:most_features]]
        self._columns = np.zeros(BUCKETS, np.int32)  # Column 0 takes all that is left out, and has no weight.
        self._columns[kept] = 1 + np.arange(len(kept))
        self._idf = np.append(0, 1 + np.log(prompts / frequencies[kept])).astype(np.float32)

    def __call__(self, occurrences: Occurrences, prompts: int) -> csr_matrix:
        rows, hashes = occurrences
        rows, columns = np.divmod(_distinct(rows * len(self._idf) + self._columns[hashes % BUCKETS]), len(self._idf))
        values = self._idf[columns]
        values /= np.sqrt(np.bincount(rows, values**2) + 1e-9)[rows]
        starts = np.searchsorted(rows, np.arange(prompts + 1))
        return csr_matrix((values, columns, starts), (prompts, len(self._idf)))


def _weights(classifier: Any) -> NDArray[np.float32]:
    """A row for each label, with its bias last."""
    return np.column_stack([classifier.coef_, classifier.intercept_]).astype(np.float32)


class LinearTeacher:
    """The mean of an SVM, which is right more often, and a logistic regression, whose probabilities teach more."""

    def __init__(self, prompts: Sequence[str], labels: Sequence[int]) -> None:
        """The `labels` count from 0, and at least two occur."""
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.linear_model import LogisticRegression
        from sklearn.svm import LinearSVC

        most_features = MOST_WEIGHTS // len(set(labels))
        self._kinds = [_Tfidf(one, len(prompts), most_features) for one in _occurrences(prompts)]
        features = self._features(prompts)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            svm = LinearSVC(C=0.5, dual=True, tol=0.01, random_state=0).fit(features, labels)
            logistic = LogisticRegression(C=200, solver="saga", max_iter=6, random_state=0).fit(features, labels)
        weights = (_weights(svm) / SVM_TEMPERATURE + _weights(logistic)) / 2
        if len(weights) == 1:  # Of two labels, scikit-learn scores only the second.
            weights = np.concatenate([-weights, weights])
        self._weights_FL = np.ascontiguousarray(weights[:, :-1].T)
        self._bias_L = weights[:, -1]

    def _features(self, prompts: Sequence[str]) -> csr_matrix:
        kinds = zip(self._kinds, _occurrences(prompts), strict=True)
        return hstack([tfidf(occurrences, len(prompts)) for tfidf, occurrences in kinds], format="csr")

    def probabilities(self, prompts: Sequence[str], temperature: float = 1.0) -> NDArray[np.float32]:
        """As [prompts, labels]. A prompt's don't depend on the other prompts."""
        scores_PL = self._features(prompts) @ self._weights_FL + self._bias_L
        probabilities_PL: NDArray[np.float32] = softmax(scores_PL / temperature, 1)
        return probabilities_PL
