"""Sound for Whisper: a long recording in windows, and a short one without most of the silence that fills its window."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

FEATURES, ROWS, POSITIONS = "input_features", "rows", "positions"
"""The fused encoder's inputs. It reads these `rows` of its convolutions' result, as if they lay at `positions`."""
_STRIDE = 2
_KEPT_SILENCE, _KEPT_END = 64, 8
_PAUSE_SECONDS = 0.25
_LAST_SHARE = 1 / 3


def whole_window(features: np.ndarray) -> dict[str, np.ndarray]:
    positions = np.arange(features.shape[2] // _STRIDE)
    return {FEATURES: features, ROWS: positions, POSITIONS: positions}


def short_window(features: np.ndarray, step: int) -> dict[str, np.ndarray]:
    """The sound and a little silence after it, then one row in `step`, and the last few, which draw attention."""
    heard = np.flatnonzero((features != features[:, :, -1:]).any(axis=(0, 1)))
    end, length = int(heard.max(initial=0)) // _STRIDE + _KEPT_SILENCE, features.shape[2] // _STRIDE
    if end + _KEPT_END >= length:
        return whole_window(features)
    positions = np.r_[:end, end : length - _KEPT_END : step, length - _KEPT_END : length]
    # Silent rows are all alike until their positions are added, so the convolutions make only one, and the last.
    rows = np.append(np.minimum(positions[:-1], end), end + 1)
    return {FEATURES: np.ascontiguousarray(features[:, :, : _STRIDE * (end + 2)]), ROWS: rows, POSITIONS: positions}


def split_at_pauses(sound: np.ndarray, length: int, rate: int) -> Iterator[np.ndarray]:
    """Pieces of at most `length` values. Each ends in the quietest moment of its last third."""
    pause, start = max(int(_PAUSE_SECONDS * rate), 1), 0
    while len(sound) - start > length:
        first = start + length - max(int(_LAST_SHARE * length), 1)
        energy = np.cumsum(np.square(sound[first : start + length], dtype=np.float64))
        end = first + int(np.argmin(energy[pause:] - energy[:-pause])) + pause // 2
        yield sound[start:end]
        start = end
    yield sound[start:]
