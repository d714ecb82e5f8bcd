"""Sound that a model makes. The ear hears its spectrum, and not the phase of its waves."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from narrowcast.data.drivers.decoder import Arrays
from narrowcast.tasks.output_kind import Terms
from narrowcast.tasks.task import Clues, Task

_WINDOW, _HOP = 1024, 256
_BAND_STARTS = np.unique(np.geomspace(8, _WINDOW // 2 + 8, 64, endpoint=False).astype(int)) - 8
_LEAST_VALUES = 2 * _WINDOW
_STRETCH = 0.25
"""What a frame that is repeated or skipped costs, as a share of a mean frame: 4% of them make a loss of 1%."""
_SLACK = 64
"""How many frames the two sounds may drift apart, beyond the difference of their lengths."""


def _is_waveform(output: np.ndarray) -> bool:
    return output.ndim > 0 and output.shape[-1] >= _LEAST_VALUES and output.size <= 16 * output.shape[-1]


def _sounds_like_one(wave: np.ndarray) -> bool:
    """It swings about zero, within about full scale, and each value is like the last."""
    wave = wave.ravel().astype(np.float64)
    energy = wave @ wave
    return bool(np.abs(wave).max() < 2 and wave.mean() ** 2 * len(wave) < 0.1 * energy < wave[1:] @ wave[:-1] / 5)


@dataclass(frozen=True)
class Audio(Task):
    name = "audio"
    meaning = "the error in the sound's spectrum, where 1% is about 0.9 dB in each band"
    follows_picks = True

    may_stretch: bool
    """The model decides how long each sound lasts."""

    @classmethod
    def is_plain(cls, clues: Clues) -> bool:
        def may_be_sound(place: int) -> bool:
            spec, last = clues.outputs[place], len(clues.outputs[place].shape or ()) - 1
            is_named = any(word in spec.name.lower() for word in ("audio", "wav", "speech", "pcm"))
            return is_named or (spec.computed_shape and spec.fixed(last) is None)

        if not (places := list(filter(may_be_sound, range(len(clues.outputs))))):
            return False
        waves = [
            place
            for place in places
            if place in clues.float_outputs() and _is_waveform(clues.examples[0].outputs[place])
        ]
        return bool(waves) and any(_sounds_like_one(example.outputs[waves[0]]) for example in clues.examples)

    @classmethod
    def of(cls, clues: Clues) -> Self:
        places = [p for p in clues.float_outputs() if any(_is_waveform(e.outputs[p]) for e in clues.examples)]
        if not places:
            raise clues.lacks(cls.name, f"a waveform of {_LEAST_VALUES} values or more along an output's last axis")
        spec = clues.outputs[places[0]]
        return cls((places[0],), f"the spectrogram of {spec.name}", spec.computed_shape)

    def decode(self, feeds: Arrays, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """[waves, frames, bands]: the roots of the magnitudes, so that noise in a quiet band counts."""
        waves = outputs[0].reshape(int(np.prod(outputs[0].shape[:-1])), outputs[0].shape[-1])
        padded = np.pad(waves, ((0, 0), (_WINDOW // 2, _WINDOW // 2)))
        frames = np.lib.stride_tricks.sliding_window_view(padded, _WINDOW, axis=1)[:, ::_HOP]
        power = np.abs(np.fft.rfft(frames * np.hanning(_WINDOW).astype(np.float32))) ** 2
        return np.asarray(np.add.reduceat(power, _BAND_STARTS, axis=-1) ** 0.25)

    def is_comparable(self, reference: np.ndarray, output: np.ndarray) -> bool:
        return len(reference) == len(output) and (self.may_stretch or reference.shape == output.shape)

    def compare(self, reference: np.ndarray, output: np.ndarray) -> Terms:
        reference, output = reference.astype(np.float64), output.astype(np.float64)
        energy = np.square(reference).sum()
        error = np.square(output - reference).sum() if reference.shape == output.shape else np.inf
        if self.may_stretch and error > _STRETCH / 4 * energy / reference.shape[1]:  # or no other path can be cheaper
            error = sum(map(_warped_error, reference, output))
        # A root halves a small relative error, so this is the squared relative error of the magnitudes.
        return (np.nan_to_num(4 * error, nan=np.inf), energy), 0


def _warped_error(own: np.ndarray, other: np.ndarray) -> float:
    """The squared error along the cheapest alignment in time: dynamic time warping."""
    stretch, reach = _STRETCH / 4 * np.square(own).sum() / len(own), abs(len(own) - len(other)) + _SLACK
    above = np.r_[0, np.full(len(other), np.inf)]
    for place, frame in enumerate(own):
        low, high = max(place - reach, 0), min(place + reach, len(other))
        errors = np.square(other[low:high] - frame).sum(axis=1)
        entered = errors + np.minimum(above[low:high], above[low + 1 : high + 1] + stretch)
        along = np.cumsum(errors + stretch)
        above[low] = np.inf
        above[low + 1 : high + 1] = np.minimum.accumulate(entered - along) + along
    return float(above[-1])
