"""A tag for each word, which marks the entities in a text."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from narrowcast.data.drivers.decoder import TOKENS, Arrays
from narrowcast.errors import InputError
from narrowcast.tasks.classification import Classification
from narrowcast.tasks.metrics import BY_TASK, Metric, mean_of
from narrowcast.tasks.output_kind import EXPECTED, Terms
from narrowcast.tasks.task import Clues, Task, real_positions

_TAG = re.compile("([BIESLU])(?:[-_](.*))?")
_FEWEST_WORDS = 0.3
"""For each token. A text with fewer is in a script that has no spaces, and all of its tokens count."""
_LEAST_ENTITIES = 0.02
"""For each word, so that a text without any has something to lose."""


def entities_in(tags: Iterable[str]) -> set[tuple[int, int, str]]:
    """First word, last word and type. As in the CoNLL scorer, an entity may begin with I-."""
    found: list[tuple[int, int, str]] = []
    is_open = False
    for place, tag in enumerate(map(str.upper, tags)):
        if tag == "O":
            is_open = False
            continue
        prefix, kind = match.groups("") if (match := _TAG.fullmatch(tag)) else ("I", tag)
        continues = is_open and prefix in "IEL" and found[-1][2] == kind
        found.append((found.pop()[0] if continues else place, place, kind))
        is_open = prefix in "BI"
    return set(found)


def _tally(tags: np.ndarray, label: np.ndarray) -> np.ndarray:
    """Twice the entities that were found exactly, and all that either side names."""
    counts = np.zeros(2)
    for given, wanted in zip(tags, label, strict=True):
        found, true = entities_in(given[wanted != ""]), entities_in(wanted[wanted != ""])
        counts += 2 * len(found & true), len(found) + len(true)
    return counts


_WHY_USELESS = "Check that the data's tags are those in id2label of the model's config.json."
_F1 = Metric(
    "the F1 of whole entities",
    _tally,
    mean_of,
    True,
    BY_TASK,
    counts_answers=True,
    fits_slices=False,
    why_useless=_WHY_USELESS,
)


@dataclass(frozen=True)
class TokenLabels(Task):
    name = "token-labels"
    meaning = "the share of entities that would be lost or made wrong, going by the float model's probabilities"
    metrics: ClassVar = {"entity-f1": _F1}
    picks_answers = True

    classes: Classification
    tags: np.ndarray
    is_named: bool
    """The tags are the model's own, and not made up from its class numbers."""
    inner_tokens: np.ndarray
    """Those that continue a word, and special ones. Models are not trained to tag them."""

    @classmethod
    def is_plain(cls, clues: Clues) -> bool:
        is_tagger = clues.takes_tokens and clues.files.has_head("ForTokenClassification")
        return is_tagger and "O" in clues.files.class_names()

    @classmethod
    def of(cls, clues: Clues) -> Self:
        first = clues.examples[0]
        shape = first.feeds[TOKENS].shape if clues.takes_tokens else None
        if not (places := [place for place in clues.float_outputs(3) if first.outputs[place].shape[:2] == shape]):
            raise clues.lacks(cls.name, f"{TOKENS}, and scores [batch, tokens, tags]")
        spec, scores = clues.outputs[places[0]], [example.outputs[places[0]] for example in clues.examples]
        tags, count = clues.files.class_names(), scores[0].shape[-1]
        if not (is_named := len(tags) == count and "O" in map(str.upper, tags)):
            outside = np.bincount(np.concatenate([part.argmax(axis=-1).ravel() for part in scores])).argmax()
            tags = ["O" if number == outside else f"I-{number}" for number in range(count)]
        inner = _inner_tokens(clues.files.vocabulary())
        reading = f"{spec.name} at {'the first token of each word' if inner.size else 'every token'}"
        return cls((places[0],), reading, Classification.fit(spec, scores), np.array(tags), is_named, inner)

    @property
    def channels(self) -> int:
        return self.classes.channels

    def decode(self, feeds: Arrays, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """The scores, and after them whether the token counts."""
        real = real_positions(feeds, feeds[TOKENS].shape)
        counts = real & ~np.isin(feeds[TOKENS], self.inner_tokens)
        counts[:, 1:2] = real[:, 1:2]  # no space comes before the first word
        is_unspaced = counts.sum(axis=1) < _FEWEST_WORDS * real.sum(axis=1)
        counts[is_unspaced] = real[is_unspaced]
        return np.concatenate([outputs[0], counts[..., None]], axis=-1, dtype=np.float32)

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        counts = reference[..., -1] > 0
        if not counts.any():
            return (0, 0), 0
        own, other = reference[counts][:, :-1], output[counts][:, :-1]
        terms, by_class = self.classes.compare(own, other)
        whole = np.broadcast_to(terms, (3, 1, 2)).astype(float)
        whole[: EXPECTED + 1, 0, 1] = len(entities_in(self.tags[own.argmax(axis=1)])) + _LEAST_ENTITIES * len(own)
        return whole, by_class

    def for_metric(self, decoded: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if label.dtype.kind in "iu":  # as transformers' collators give them
            label = np.where(label < 0, "", label.astype(str))
        if label.dtype.kind != "U" or label.size != decoded[..., 0].size:
            raise InputError(
                "entity-f1 needs a tag for each word. Give a CoNLL file, or JSON Lines of tokens and tags."
            )
        if not self.is_named:
            raise InputError(
                f"entity-f1 needs the names of the model's {len(self.tags)} tags. "
                "Put a config.json beside the model, whose id2label has such tags as O and B-PER."
            )
        numbered = {str(number): tag for number, tag in enumerate(self.tags)}
        if unknown := [tag for tag in label.flat if tag.isdecimal() and tag not in numbered]:
            raise InputError(
                f"The data has the tag {unknown[0]}, but the model has {len(numbered)}. Give tags by name."
            )
        named = np.array([numbered.get(tag, tag) for tag in label.flat]).reshape(decoded.shape[:2])
        return self.tags[decoded[..., :-1].argmax(axis=-1)], named


def _inner_tokens(vocabulary: Mapping[int, str]) -> np.ndarray:
    """WordPiece marks the tokens that continue a word. BPE and SentencePiece mark those that begin one."""
    marked = {number for number, token in vocabulary.items() if token.startswith(("\u0120", "\u2581"))}
    pieces = {number for number, token in vocabulary.items() if token.startswith("##")}
    special = {number for number, token in vocabulary.items() if re.fullmatch(r"\[(CLS|SEP)\]|</?s>", token)}
    return np.array(sorted(special | (vocabulary.keys() - marked if len(marked) > len(pieces) else pieces)), int)
