"""What a change in class scores will cost, on more samples than were given.

Answers change on a few samples only, so a count of them is mostly chance. Moving each sample's scores about a little,
and keeping its error, counts the near misses too: the same loss with far less noise.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

RIVALS = 8
_NEIGHBOURS = 256
# Labels may follow the scores more sharply than their probabilities say, and some may be wrong whatever the scores.
_TEMPERATURES = np.array([*2 ** np.arange(1, -4.5, -0.5), 0.01, 1e-4])
_LABEL_NOISE = np.array([0.001, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5])
_PLAUSIBLE = 1.0  # log-likelihood below the best


def log_probabilities(output: np.ndarray, probabilities: bool = False) -> np.ndarray:
    """Along the last axis, from scores or from probabilities."""
    scores = np.log(np.maximum(output, 1e-30)) if probabilities else output
    shifted = scores - scores.max(axis=-1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True)))


@dataclass(frozen=True)
class NearMisses:
    top: np.ndarray
    """[rows, rivals]: the float model's best log-probabilities."""
    error: np.ndarray
    nearby: np.ndarray
    """[neighbours, rows, rivals]"""
    rivals: np.ndarray
    """[rows, rivals]: their classes."""

    @classmethod
    def of(cls, own: np.ndarray, other: np.ndarray) -> NearMisses:
        """From two models' log-probabilities [rows, classes]."""
        rivals = np.argsort(-own, axis=1)[:, :RIVALS]
        top, error = (np.take_along_axis(scores, rivals, 1) for scores in (own, other - own))
        spread = np.minimum(0.5, 0.5 * top.std(axis=1, keepdims=True))
        # Seeded by the float model alone, so that candidates meet the same draws, and no two samples do.
        random = np.random.default_rng(top[0].astype(np.float32).view(np.uint32))
        nearby = top + spread * random.standard_normal((int(np.clip(4096 // len(own), 4, _NEIGHBOURS)), *top.shape))
        return cls(top, error - error.mean(axis=1, keepdims=True), nearby, rivals)

    def loss(self, temperature: float = 1.0, credit: np.ndarray | None = None) -> tuple[float, float]:
        """The right answers that are lost, and that there were, if labels follow the scores at this temperature.

        `credit` [rivals, rivals] is what each answer earns when another is the right one.
        """
        chances = np.exp(log_probabilities(self.nearby / temperature))
        if temperature >= 1:
            chances *= np.exp(self.top).sum(axis=1, keepdims=True)
        earned = chances if credit is None else chances @ credit
        best, chosen = (
            np.take_along_axis(earned, scores.argmax(axis=-1)[..., None], -1).sum() / len(chances)
            for scores in (self.nearby, self.nearby + self.error)
        )
        return best - chosen, best

    def answers(self) -> tuple[np.ndarray, np.ndarray]:
        """Each model's classes: [neighbours, rows]."""
        rows = np.arange(len(self.rivals))
        return self.rivals[rows, self.nearby.argmax(axis=-1)], self.rivals[rows, (self.nearby + self.error).argmax(-1)]

    def output_error(self) -> tuple[float, float]:
        return np.sum(np.exp(self.top / 2) * self.error**2), np.sum(np.exp(self.top / 2))


def label_evidence(own: np.ndarray, other: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """[(answers lost, log-likelihood of the labels, rows), temperature, label noise], from log-probabilities."""
    evidence = np.zeros((3, len(_TEMPERATURES), len(_LABEL_NOISE)))
    if not len(labels):
        return evidence
    near, right = NearMisses.of(own, other), (own.argmax(axis=1) == labels)[:, None]
    for place, temperature in enumerate(_TEMPERATURES):
        sure = np.exp(log_probabilities(own / temperature).max(axis=1, keepdims=True)) * (1 - _LABEL_NOISE)
        evidence[0, place] = near.loss(temperature)[0] * (1 - _LABEL_NOISE)
        evidence[1, place] = np.log(np.where(right, sure, 1 - sure)).sum(axis=0)
    evidence[2] = len(labels)
    return evidence


def answers_lost(evidence: np.ndarray) -> np.ndarray:
    """[sample, (lost, rows)], under the costliest relation of labels to scores that the samples leave plausible."""
    lost, likelihood, _ = evidence.sum(axis=0)
    costliest = np.argmax(np.where(likelihood >= likelihood.max() - _PLAUSIBLE, lost, -np.inf))
    return np.asarray(evidence.reshape(len(evidence), 3, -1)[:, ::2, costliest])
