"""A model's own state, where each call is fed what the last one returned."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from narrowcast.data.drivers.decoder import Arrays
from narrowcast.data.feeds import Run
from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.errors import InputError, require_one_of

NOT_FED_BACK = "none"
_AFFIXES = {
    "in", "out", "input", "output", "inputs", "outputs", "new", "next", "old", "prev", "previous", "past", "present",
    "updated", "init", "initial", "final", "last", "n",
}  # fmt: skip
_STATE = re.compile(r"state|cache|memory|carry|(^|_)(h|c|hx|cx|mem|hidden|cell|past|prev)(_|\d|$)", re.IGNORECASE)
_NO_STATE = re.compile("mask|encoder_hidden|^hidden_states$", re.IGNORECASE)


@dataclass(frozen=True)
class Stream:
    """Calls one after another. The samples give each call's other inputs, and the first one's state."""

    pairs: Mapping[str, int]
    """For each input that is state, the place of the output that feeds it."""
    feeds: Sequence[Arrays]
    """They are gone through again and again."""
    steps: int
    kept: Sequence[int]
    """The steps that `follow` gives."""

    def calls(self, run: Run) -> Iterator[tuple[dict[str, np.ndarray], list[np.ndarray]]]:
        """The feed and the outputs of each kept step."""
        state: dict[str, np.ndarray] = {}
        kept = set(self.kept)
        for step in range(self.steps):
            outputs = run(feeds := {**self.feeds[step % len(self.feeds)], **state})
            state = {name: outputs[place] for name, place in self.pairs.items()}
            if step in kept:
                yield feeds, outputs

    def follow(self, run: Run) -> Iterator[list[np.ndarray]]:
        return (outputs for _, outputs in self.calls(run))


def may_have_state(inputs: Sequence[TensorSpec], given: Mapping[str, str]) -> bool:
    return bool(given) or (len(inputs) > 1 and any(kind_of(spec.dtype) == "f" for spec in inputs))


def pair_state(
    inputs: Sequence[TensorSpec],
    outputs: Sequence[TensorSpec],
    calls: Sequence[tuple[Arrays, Sequence[np.ndarray]]],
    given: Mapping[str, str],
) -> dict[str, int]:
    """A Stream's `pairs`. `calls` are the first few samples, with the float model's outputs."""
    names = [spec.name for spec in outputs]
    fitting = {
        spec.name: [
            place
            for place in range(len(outputs))
            if all(_alike(feeds[spec.name], results[place]) for feeds, results in calls)
        ]
        for spec in inputs
    }
    pairs = {}
    for name, output in given.items():
        require_one_of("input for --state", name, fitting)
        require_one_of("output for --state", output, [*names, NOT_FED_BACK])
        if output in names:
            pairs[name] = names.index(output)
            if pairs[name] not in fitting[name]:
                raise InputError(f"--state {name}={output} pairs arrays of another shape or type. Name two that fit.")
    left = [name for name, places in fitting.items() if places and name not in given and not _NO_STATE.search(name)]
    floats = {spec.name for spec in inputs if kind_of(spec.dtype) == "f"}

    def pair_by(fits: Callable[[str, int], bool]) -> None:
        options = {name: [p for p in fitting[name] if p not in pairs.values() and fits(name, p)] for name in left}
        wanted = [place for places in options.values() for place in places]
        for name, places in options.items():
            if len(places) == 1 and wanted.count(places[0]) == 1:
                pairs[name] = places[0]
                left.remove(name)

    pair_by(lambda name, place: _was_fed_back(name, place, calls))
    pair_by(lambda name, place: bool(_STATE.search(name)) and _stem(name) == _stem(names[place]))
    # Something must be left to carry the data, as `audio_in` does beside `audio_out`.
    if floats - {*pairs, *left} or not (pairs or floats == {spec.name for spec in inputs}):
        pair_by(lambda name, place: len(outputs) > 1 and bool(_stem(name)) and _stem(name) == _stem(names[place]))
    pair_by(lambda name, place: bool(_STATE.search(name)) and bool(_STATE.search(names[place])))
    pair_by(lambda name, place: name in floats and (bool(_STATE.search(name)) or _is_zero(name, calls)))
    for name in sorted((name for name in left if name in floats), key=lambda name: not _STATE.search(name)):
        if not (free := [names[place] for place in fitting[name] if place not in pairs.values()]):
            continue
        # If nothing else changes from sample to sample, this is the data.
        beside_data = any(_varies(other, calls) for other in fitting if other != name) and _varies(name, calls)
        if _STATE.search(name) or _is_zero(name, calls) or (beside_data and not (pairs or given) and len(outputs) > 1):
            raise InputError(
                f"The input {name!r} has the shape of the output {' and of '.join(map(repr, free[:3]))}, so it may be "
                f"state, whose error would grow from call to call. Give --state {name}={free[-1]} if that output is "
                f"fed back, or --state {name}={NOT_FED_BACK} if none is (in Python, state={{{name!r}: ...}})."
            )
    return pairs


def _alike(fed: np.ndarray, returned: object) -> bool:
    return isinstance(returned, np.ndarray) and (fed.shape, fed.dtype) == (returned.shape, returned.dtype)


def _was_fed_back(name: str, place: int, calls: Sequence[tuple[Arrays, Sequence[np.ndarray]]]) -> bool:
    """The samples were recorded from a stream."""
    steps = [(feeds[name], results[place]) for (_, results), (feeds, _) in pairwise(calls)]
    if not steps or kind_of(steps[0][0].dtype) != "f":
        return False
    return all(
        fed.shape == returned.shape and fed.any() and np.allclose(fed, returned, 1e-3, 1e-5) for fed, returned in steps
    )


def _varies(name: str, calls: Sequence[tuple[Arrays, Sequence[np.ndarray]]]) -> bool:
    return any(not np.array_equal(feeds[name], calls[0][0][name]) for feeds, _ in calls)


def _is_zero(name: str, calls: Sequence[tuple[Arrays, Sequence[np.ndarray]]]) -> bool:
    return not any(feeds[name].any() for feeds, _ in calls)


def _stem(name: str) -> tuple[str, ...]:
    """Equal for `h` and `h_out`, `h0` and `hn`, and `state` and `stateN`."""
    name = re.sub(r"^([hc])_?[0n]$", r"\1", name)
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)
    stem = tuple(word.lower() for word in words if word.lower() not in _AFFIXES)
    return stem if any(word.isalpha() for word in stem) else ()
