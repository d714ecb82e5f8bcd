"""A vector for each input, pooled as the model's own config says."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from narrowcast.data.drivers.decoder import Arrays
from narrowcast.data.readers.model_files import POOLING
from narrowcast.errors import InputError
from narrowcast.tasks.metrics import Forecast, Metric
from narrowcast.tasks.output_kind import Terms
from narrowcast.tasks.task import Clues, Task, real_positions

_POOLED = re.compile("embed", re.IGNORECASE)
_HIDDEN_STATES = ("last_hidden_state", "token_embeddings")
_MODES = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
}
_MODES |= {"weightedmean_tokens": "weightedmean", "lasttoken": "lasttoken"}


def _pool(tokens: np.ndarray, mode: str) -> np.ndarray:
    if mode == "max":
        return np.asarray(tokens.max(axis=0))
    count, places = len(tokens), np.arange(1, len(tokens) + 1)
    weights = {
        "cls": places == 1,
        "lasttoken": places == count,
        "mean": np.full(count, 1 / count),
        "mean_sqrt_len_tokens": np.full(count, count**-0.5),
        "weightedmean": places / places.sum(),
    }
    return np.asarray(weights[mode] @ tokens)


def _cosines(vectors: np.ndarray) -> np.ndarray:
    """The first texts of the pairs come before all of the second ones."""
    first, second = np.split(vectors, 2)
    return np.asarray((first * second).sum(axis=1))


def _ranks(values: np.ndarray) -> np.ndarray:
    """Ties share the mean of their ranks."""
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[inverse])


def spearman(pairs: np.ndarray) -> float:
    """Of [..., 2]. It is 0 where one side never varies."""
    first, second = (ranks - ranks.mean() for ranks in map(_ranks, pairs.reshape(-1, 2).T))
    return float(first @ second / (np.sqrt((first @ first) * (second @ second)) or 1.0))


def _tally(vectors: np.ndarray, label: np.ndarray) -> np.ndarray:
    if label.dtype.kind not in "iubf" or 2 * label.size != len(vectors):
        raise InputError("spearman needs pairs of texts, each with a score. Give a table of text1, text2 and score.")
    return np.stack([_cosines(vectors), label.ravel()], axis=1)


# Noise that is independent of the labels weakens a correlation by its own correlation with the clean values.
_FORECAST = Forecast(
    lambda own, other, label: np.stack([_cosines(own), _cosines(other)], axis=1),
    lambda score, rows: score * (spearman(rows) or 1.0),
)
_SPEARMAN = Metric(
    "the rank correlation of the pairs' cosines",
    _tally,
    spearman,
    True,
    _FORECAST,
    fits_slices=False,
    adds_up=False,
    why_useless="Check that a higher score marks a closer pair, and that the tokenizer is the model's own.",
)


@dataclass(frozen=True)
class Embeddings(Task):
    name = "embeddings"
    meaning = "1 less the mean cosine between an embedding and the float model's"
    metrics: ClassVar = {"spearman": _SPEARMAN}

    modes: Sequence[str]
    """None for an output that is pooled already."""

    @classmethod
    def is_plain(cls, clues: Clues) -> bool:
        if any(_POOLED.search(spec.name) and len(spec.shape or ()) == 2 for spec in clues.outputs):
            return True
        gives_tokens = clues.takes_tokens and any(spec.name in _HIDDEN_STATES for spec in clues.outputs)
        return gives_tokens and bool(clues.files.read(POOLING))

    @classmethod
    def of(cls, clues: Clues) -> Self:
        names = [spec.name for spec in clues.outputs]
        vectors, hidden = clues.float_outputs(2), clues.float_outputs(3)
        pooled = tuple(place for place in vectors if _POOLED.search(names[place]))
        if pooled := pooled or (() if hidden else tuple(vectors[:1])):
            return cls(pooled[:1], f"{names[pooled[0]]} as it is", ())
        if not hidden:
            raise clues.lacks(cls.name, "an output [batch, width] or [batch, tokens, width]")
        place, config = max(hidden, key=lambda place: names[place] in _HIDDEN_STATES), clues.files.read(POOLING)
        modes = [mode for key, mode in _MODES.items() if config.get(f"pooling_mode_{key}")]
        modes = modes or np.ravel(config.get("pooling_mode", "mean")).tolist()
        if unknown := set(modes) - set(_MODES.values()):
            raise InputError(f"{POOLING} asks for the pooling {unknown.pop()!r}. Export the model with its pooling.")
        why = f"as {POOLING} says" if config else f"as the model has no {POOLING}"
        return cls((place,), f"{names[place]}, pooled by {' and '.join(modes)} {why}", modes)

    def decode(self, feeds: Arrays, outputs: Sequence[np.ndarray]) -> np.ndarray:
        vectors = outputs[0].astype(np.float64)
        if self.modes:
            real = real_positions(feeds, vectors.shape[:2])
            texts = [row[kept] if kept.any() else 0 * row for row, kept in zip(vectors, real, strict=True)]
            vectors = np.stack([np.concatenate([_pool(text, mode) for mode in self.modes]) for text in texts])
        return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-30))

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        # Unlike 1 - cosine itself, this is 0 for two zero vectors.
        return (np.nan_to_num(np.square(output - reference).sum() / 2, nan=np.inf), len(reference)), 0
