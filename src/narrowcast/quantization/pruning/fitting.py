"""Running the samples through a model one block at a time: to rank each block's units, and to refit what stays."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, dropwhile
from pathlib import Path
from typing import NamedTuple

import numpy as np

from narrowcast.data.feeds import Feeds, OpenFile
from narrowcast.data.spool import Spool
from narrowcast.errors import TrialError
from narrowcast.quantization.pruning.block import Cut, Refit, Stage
from narrowcast.quantization.pruning.least_squares import Moments, remove_units

_CHUNK_BYTES = 2**26
_TRIED_SHARES = (0.3, 0.65)


@dataclass(frozen=True)
class Ranking:
    """The order in which one block's units go."""

    order: np.ndarray
    removed: np.ndarray
    """How many have gone after each step."""
    errors: np.ndarray
    """The mean squared error of the block's result after each step."""
    tried: np.ndarray
    """The few steps at which to measure what that error does to the outputs."""


class _Chunk(NamedTuple):
    """Some calls, run up to a block's result."""

    tensors: list[dict[str, np.ndarray]]
    inputs: np.ndarray
    """The closing layer's, as rows."""
    weights: np.ndarray
    """How much each row counts."""


class Fitter:
    """Only one block's covariance is in memory at a time. The samples' tensors wait on disk."""

    def __init__(
        self, stages: Sequence[Stage], feeds: Iterable[tuple[Feeds, float]], open_file: OpenFile, folder: Path
    ) -> None:
        """Each feed comes with how much its rows count."""
        self.stages, self._open_file = stages, open_file
        self._files = (folder / f"fit{number}" for number in count())
        self._feeds: Spool[Feeds] = self._spool()
        self._shares = []
        for feed, share in feeds:
            self._feeds.append(feed)
            self._shares.append(share)
        self._targets: dict[str, Spool[np.ndarray]] = {}
        """By block, the float model's residual stream after it."""

    def rank(self, advance: Callable[[], None]) -> tuple[dict[str, Ranking], list[Cut]]:
        """With a cut for each step that is to be tried."""
        rankings, cuts = {}, []
        for stage, moments in self._run_float():
            rankings[stage.block.name], examples = _rank(stage, moments)
            cuts += examples
            advance()
        return rankings, cuts

    def discard(self) -> None:
        self._feeds.discard()
        for spool in self._targets.values():
            spool.discard()

    def refit(self, removed: Mapping[str, tuple[int, ...]], advance: Callable[[], None]) -> tuple[Cut, ...]:
        """Each block is fitted on the pruned model's own inputs, towards the float model's residual stream.

        So it also makes up for what the blocks before it lost.
        """
        if len(self._targets) < len(self.stages):
            for _ in self._run_float():
                pass
        cuts, states = [], self._feeds
        refitted = {stage.block.name for stage in dropwhile(lambda s: not removed.get(s.block.name), self.stages)}
        for stage in self.stages:
            name, moments, waiting = stage.block.name, Moments(), self._spool()
            gone, targets = removed.get(name, ()), iter(self._targets[name])
            for chunk in self._run(stage, states, stage.block.kept_channels(gone)):
                if name in refitted:
                    errors = _rows([next(targets) - _stream(stage, tensors) for tensors in chunk.tensors])
                    moments.add(chunk.inputs, errors, chunk.weights)
                waiting.append((_carried(stage, chunk), chunk.inputs))
            refit = moments.finish().refit() if name in refitted else None
            cuts += [Cut(name, gone, refit)] if refit else []
            states = self._spool()
            for carried, inputs in waiting:
                for state in _corrected(stage, carried, inputs, refit):
                    states.append(state)
            waiting.discard()
            advance()
        states.discard()
        return tuple(cuts)

    def _run_float(self) -> Iterator[tuple[Stage, Moments]]:
        states = self._feeds
        for stage in self.stages:
            moments, targets, following = Moments(), self._spool(), self._spool()
            for chunk in self._run(stage, states, stage.block.kept_channels(())):
                if not np.isfinite(chunk.inputs).all():
                    raise TrialError(f"the input of {stage.block.name} holds inf or NaN.")
                moments.add(chunk.inputs, chunk.inputs[:, :0], chunk.weights)
                for tensors, state in zip(chunk.tensors, _carried(stage, chunk), strict=True):
                    targets.append(_stream(stage, tensors))
                    following.append(state)
            if not moments.rows:
                raise TrialError(f"no sample reaches {stage.block.name}.")
            states, self._targets[stage.block.name] = following, targets
            yield stage, moments
        states.discard()

    def _run(self, stage: Stage, states: Spool[Feeds], kept: np.ndarray) -> Iterator[_Chunk]:
        """With the closing layer's own weights for the inputs that are `kept`. It uses up `states`."""
        weights, waiting = stage.weights[kept], list[tuple[dict[str, np.ndarray], float]]()
        with self._open_file(stage.file) as run:
            for number, (state, share) in enumerate(zip(states, self._shares, strict=True), 1):
                outputs = run({name: state[name] for name in stage.inputs})
                waiting.append(({**state, **dict(zip(stage.outputs, outputs, strict=True))}, share))
                # Many at a time: NumPy's threads and the runtime's would slow each other if they took short turns.
                if number == len(states) or sum(t[stage.closing_input].nbytes for t, _ in waiting) >= _CHUNK_BYTES:
                    yield _close(stage, waiting, kept, weights)
                    waiting = []
        if states is not self._feeds:
            states.discard()

    def _spool(self) -> Spool:  # type: ignore[type-arg]
        return Spool(next(self._files))


def _rank(stage: Stage, moments: Moments) -> tuple[Ranking, list[Cut]]:
    block, seen = stage.block, moments.finish()
    order, removed, errors, examples = list[int](), [], [], list[Cut]()
    for step in remove_units(block, seen.inputs, stage.weights):
        order += step.units.tolist()
        removed.append(len(order))
        errors.append(step.error)
        is_last = len(order) + block.step >= block.units
        if len(examples) < len(_TRIED_SHARES) and (len(order) >= _TRIED_SHARES[len(examples)] * block.units or is_last):
            kept = block.kept_channels(order)
            lost = np.delete(seen.mean_input, kept) @ np.delete(stage.weights, kept, axis=0)
            refit = Refit.of(step.weights - stage.weights[kept], seen.mean_input[kept], lost)
            examples.append(Cut(block.name, tuple(order), refit))
    tried = np.searchsorted(removed, [len(cut.removed) for cut in examples])
    return Ranking(np.array(order), np.array(removed), np.cumsum(errors), tried), examples


def _close(
    stage: Stage, calls: Sequence[tuple[dict[str, np.ndarray], float]], kept: np.ndarray, weights: np.ndarray
) -> _Chunk:
    inputs = [tensors.pop(stage.closing_input) for tensors, _ in calls]
    rows, counts = _rows(inputs), [math.prod(array.shape[:-1]) for array in inputs]
    rows = rows if len(kept) == rows.shape[1] else rows.take(kept, axis=1)
    results = np.split(rows @ weights + stage.bias, np.cumsum(counts)[:-1])
    for (tensors, _), array, result in zip(calls, inputs, results, strict=True):
        tensors[stage.result] = result.reshape(*array.shape[:-1], weights.shape[1])
    shares = np.repeat(np.array([share for _, share in calls], np.float32), counts)
    return _Chunk([tensors for tensors, _ in calls], rows, shares)


def _corrected(stage: Stage, states: list[Feeds], inputs: np.ndarray, refit: Refit | None) -> Iterator[Feeds]:
    if refit is None or stage.result not in stage.carried:
        yield from states
        return
    changes, start = inputs @ refit.weights + refit.bias, 0
    for state in states:
        result = state[stage.result]
        stop = start + math.prod(result.shape[:-1])
        yield {**state, stage.result: result + changes[start:stop].reshape(result.shape)}
        start = stop


def _stream(stage: Stage, tensors: Feeds) -> np.ndarray:
    result = tensors[stage.result]
    if stage.residual is None or np.broadcast_shapes(result.shape, tensors[stage.residual].shape) != result.shape:
        return result
    return np.asarray(result + tensors[stage.residual])


def _carried(stage: Stage, chunk: _Chunk) -> list[Feeds]:
    return [{name: tensors[name] for name in stage.carried} for tensors in chunk.tensors]


def _rows(tensors: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([tensor.reshape(-1, tensor.shape[-1]) for tensor in tensors])
