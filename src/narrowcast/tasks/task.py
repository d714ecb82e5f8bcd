"""How far an output is from the float model's, measured in a way that suits what the output is."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.errors import InputError
from narrowcast.tasks.channels import ALLOWANCE, Answers, Channels
from narrowcast.tasks.near_misses import NearMisses, log_probabilities

KINDS = ("classes", "tokens", "values", "exact")
STATE = "state"
"""A decoder's cache, where it is fed back. Its errors count by what they do to later steps."""
CHANNEL = "channel"
"""The kind of a part that is one channel, or one class. Its loss is what it loses past its allowance."""
_CHANNEL_WEIGHT = 0.05  # so that a channel ranks layers only where it is far worse than the rest

_MAPS = re.compile("attentions|attn_(weights|probs)|attention_(weights|probs|maps?|scores)", re.IGNORECASE)
_SCORES = re.compile(r"logit|score|prob|class|softmax", re.IGNORECASE)
_SMALLEST_VOCABULARY = 1000
# Channels whose sizes lie this far apart, with none between, are different quantities: boxes and scores, say.
_SCALE_GAP = 10.0
_MASKED = 1e30  # models write a masked score as -inf or the least float

LOSS, EXPECTED, OUTPUT_ERROR = range(3)
"""The rows of `Gauge.terms`. EXPECTED is a steadier estimate of LOSS, and DRIFT also moves when no answer changes."""


@dataclass(frozen=True)
class Gauge:
    kind: str
    probabilities: bool = False
    part_axis: int = -1
    parts: np.ndarray | None = None
    """Which part each position along `part_axis` belongs to, for values of very different scales."""
    channels: tuple[Channels, ...] = ()
    answers: Answers | None = None

    @classmethod
    def fitting(cls, spec: TensorSpec, examples: Sequence[np.ndarray], kind: str | None) -> Gauge:
        """`examples` are the float model's. The kind is guessed unless it is given."""
        first = examples[0]
        if kind == STATE:
            return cls(STATE)
        if kind_of(first.dtype) != "f":
            if kind not in (None, "exact"):
                raise InputError(f"The output {spec} is not a float, so it cannot be compared as {kind}. Use exact.")
            labels = kind_of(first.dtype) in "iub"
            return cls("exact", answers=Answers.common_in(examples) if labels else None)
        # A narrow type rounds its own sums.
        examples = [e.astype(np.float32) if e.dtype.itemsize < 4 else e for e in examples]
        if any(example.size for example in examples) and not any(np.isfinite(e).any() for e in examples):
            raise InputError(
                f"The float model's output {spec.name!r} is all NaN or inf on these samples. Check the data."
            )
        width = first.shape[-1] if first.ndim else 1
        if kind in ("classes", "tokens") and width < 2:
            raise InputError(
                f"The output {spec} has no scores along its last axis, so it cannot be {kind}. Use values."
            )
        probabilities = width > 1 and all((e >= 0).all() and np.allclose(e.sum(-1), 1, atol=1e-2) for e in examples)
        kind = kind or ("values" if _MAPS.search(spec.name) else None)  # their rows sum to 1, but pick no answer
        if kind is None and (probabilities or (_SCORES.search(spec.name) and width > 1 and first.ndim <= 3)):
            # Scores that all lie in 0..1 without summing to 1 are separate probabilities, not rivals.
            separate = not probabilities and all(((e >= 0) & (e <= 1)).all() for e in examples)
            kind = (
                "values" if separate else "tokens" if first.ndim == 3 and width >= _SMALLEST_VOCABULARY else "classes"
            )
        real = [np.where(np.abs(example) < _MASKED, example, 0) for example in examples]
        if kind == "classes":
            return cls(
                kind, probabilities, answers=Answers.common_in([e.argmax(-1) for e in examples if e.size] or [[]])
            )
        if kind not in (None, "values"):
            return cls(kind, probabilities)
        return cls("values", False, *_parts(examples), Channels.along_each_axis(real))

    @property
    def _whole_parts(self) -> int:
        return 1 if self.parts is None else int(self.parts.max()) + 1

    @property
    def part_kinds(self) -> list[str]:
        return [self.kind] * self._whole_parts + [CHANNEL] * (sum(map(len, self.channels)) + len(self.answers or ()))

    def terms(self, reference: np.ndarray, output: np.ndarray) -> np.ndarray:
        """[measure, part, (numerator, denominator)]. Each measure is a ratio of sums over the samples."""
        terms = np.zeros((3, self._whole_parts + sum(map(len, self.channels)) + len(self.answers or ()), 2))
        whole, by_channel = terms[:, : self._whole_parts], terms[:, self._whole_parts :]
        if reference.shape != output.shape:
            whole[:] = np.inf, 1
        elif self.kind == STATE:
            whole[:] = 0 if np.array_equal(reference, output) else np.inf, 1
        elif self.kind == "exact":
            changed = np.ravel(reference != output)
            whole[:] = np.count_nonzero(changed), reference.size
            if self.answers:
                by_channel[:] = self.answers.terms(reference.ravel(), changed, np.ones(len(changed)))
        elif reference.size:
            with np.errstate(all="ignore"):
                whole[:], by_channel[:] = self._float_terms(reference.astype(np.float64), output.astype(np.float64))
        by_channel[:OUTPUT_ERROR, :, 0] -= ALLOWANCE * by_channel[:OUTPUT_ERROR, :, 1]
        by_channel[OUTPUT_ERROR, :, 0] *= _CHANNEL_WEIGHT
        return terms

    def _float_terms(self, reference: np.ndarray, output: np.ndarray) -> tuple[ArrayLike, ArrayLike]:
        """Of the whole parts, and of the channels."""
        real = np.abs(reference) < _MASKED
        if not real.all() or not np.isfinite(output).all():
            if (real != (np.abs(output) < _MASKED)).any():
                return (np.inf, 1), 0
            filler = 0.0 if self.kind == "values" or self.probabilities else -_MASKED
            reference, output = np.where(real, reference, filler), np.where(real, output, filler)
        if self.kind == "values":
            energies = self._by_part(np.square(output - reference)), self._by_part(np.square(reference))
            by_channel = [channels.terms(reference, output) for channels in self.channels]
            return np.stack(energies, -1), np.concatenate(by_channel) if by_channel else 0
        own, other = (log_probabilities(x.reshape(-1, x.shape[-1]), self.probabilities) for x in (reference, output))
        if self.kind == "tokens":
            return (float(np.sum(np.exp(own) * (own - other))), len(own)), 0
        # The float model's probability of its own answer, against its probability of the lowered model's answer.
        best, picked = np.exp(own.max(axis=1)), np.exp(own[np.arange(len(own)), other.argmax(axis=1)])
        near = NearMisses.of(own, other)
        whole = np.array([(np.sum(best - picked), best.sum()), near.loss(), near.output_error()])[:, None, :]
        return whole, self.answers.terms(own.argmax(axis=1), best - picked, best) if self.answers else 0

    def _by_part(self, energy: np.ndarray) -> np.ndarray:
        if self.parts is None or energy.shape[self.part_axis] != len(self.parts):
            return np.full(self._whole_parts, energy.sum())
        return np.bincount(self.parts, np.moveaxis(energy, self.part_axis, 0).reshape(len(self.parts), -1).sum(axis=1))


def outline(state: np.ndarray) -> np.ndarray:
    """All that is compared of a STATE: its shape, and whether it is finite."""
    return np.array([*state.shape, np.isfinite(state).all()])


def worst_ratio(terms: np.ndarray) -> float:
    """For terms [sample, part, 2]: every part of every output must be in budget, so the worst one counts."""
    numerator, denominator = terms.sum(axis=0).T
    with np.errstate(all="ignore"):
        return float(np.max(np.where(numerator > 0, numerator / denominator, 0.0)))


def _parts(examples: Sequence[np.ndarray]) -> tuple[int, np.ndarray | None]:
    """The axis with the widest gap between the sizes of its positions, and the parts that the gaps make."""
    best_gap = np.log(_SCALE_GAP)
    found: tuple[int, np.ndarray | None] = (-1, None)
    for axis in range(min(examples[0].ndim - 1, 1), examples[0].ndim) if examples[0].ndim else ():
        length = examples[0].shape[axis]
        if length < 2 or any(e.shape[axis] != length or not e.size for e in examples):
            continue
        rows = np.concatenate([np.moveaxis(e, axis, -1).reshape(-1, length) for e in examples]).astype(np.float64)
        sizes = np.sqrt(np.mean(np.where(np.abs(rows) < _MASKED, rows, 0) ** 2, axis=0))
        live = np.sort(np.log(sizes[sizes > 1e-7 * sizes.max()]))  # dead channels have no scale of their own
        gaps = np.diff(live)
        if len(rows) >= 4 and gaps.size and gaps.max() > best_gap:
            edges = np.exp((live[:-1] + gaps / 2)[gaps > np.log(_SCALE_GAP)])
            parts = np.where(sizes > 1e-7 * sizes.max(), np.searchsorted(edges, sizes), len(edges))
            best_gap, found = gaps.max(), (axis, parts)
    return found
