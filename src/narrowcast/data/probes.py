"""Samples made from the user's own, for what will be served but is not in the data: other lengths, batches, streams."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import cycle, islice

import numpy as np

from narrowcast.data.drivers.decoder import TOKENS, Arrays, Decoder
from narrowcast.data.drivers.decoding import RunnableGraph
from narrowcast.data.drivers.stream import Stream, may_have_state, pair_state
from narrowcast.data.drivers.token_sequence import TokenSequence
from narrowcast.data.feeds import Run
from narrowcast.data.joining import Joiner
from narrowcast.data.samples import Sample, SampleReader, Samples
from narrowcast.data.signature import kind_of
from narrowcast.data.stacking import Stacker
from narrowcast.errors import InputError, TrialError

_EXAMPLES = 16
_MOST_TOKENS, _TIMES_LONGEST = 1024, 4
_SHORT_TEXT = 8
_DOCUMENT_MARGIN = 1.5  # a real document is less like the samples than a row of them is
_SECONDS = 3.0
"""What the float model may spend on the checks of one probe."""
_FEWEST_CHECKS, _MOST_CHECKS = 2, 16
_FEWEST_STEPS, _MOST_STEPS, _KEPT_STEPS, _STREAMS = 512, 4096, 32, 2
_CALL_SECONDS = 2e-4  # the way to a worker and back
_STREAM_BYTES = 2**26
_MATES = 64


class Prober:
    """It adds only what the float model runs."""

    def __init__(self, samples: Samples, model: RunnableGraph, sample_seconds: float, stack: ExitStack) -> None:
        self._samples, self._model, self._seconds, self._stack = samples, model, sample_seconds, stack
        self._runner: Run | None = None
        self._checking = samples.held_out or samples.search

    def _run(self, feeds: Arrays) -> list[np.ndarray]:
        self._runner = self._runner or self._stack.enter_context(self._model.running())
        try:
            return self._runner(feeds)
        except TrialError:
            self._stack.close()  # it may have died
            self._runner = None
            raise

    def _runs(self, feeds: Arrays) -> bool:
        try:
            self._run(feeds)
        except TrialError:
            return False
        return True

    def _cycle(self, indices: Sequence[int], start: int = 0) -> Iterator[Sample]:
        return map(self._samples.__getitem__, islice(cycle(indices), start % len(indices), None))

    def add_lengths(self, reader: SampleReader) -> None:
        samples, decoder = self._samples, Decoder.of(self._model.inputs, self._model.outputs)
        if decoder and (not samples.decoder or decoder.follows_encoder):
            return  # its cache, or what its encoder heard, cannot be joined
        inputs = [replace(decoder.tokens, shape=("batch", "tokens"))] if decoder else self._model.inputs

        def feeds(sample: Sample) -> Arrays:
            return {TOKENS: sample.sequence.tokens} if sample.sequence else sample.feeds

        if (joiner := Joiner.of(inputs, [feeds(samples[index]) for index in samples.search[:_EXAMPLES]])) is None:
            return
        lengths = [feeds(samples[index])[joiner.main].shape[joiner.axes[joiner.main]] for index in range(len(samples))]
        if joiner.is_text:  # padding is no evidence of what so many tokens do
            lengths = [joiner.length(feeds(samples[index])) for index in range(len(samples))]
        shortest, typical, longest = min(lengths), max(int(np.median(lengths)), 1), max(lengths)

        def made(length: int, indices: Sequence[int], number: int) -> Sample:
            joined = joiner.joined(map(feeds, self._cycle(indices, number * (length // typical + 1))), length)
            return reader.sequence_of(joined[TOKENS]) if decoder else Sample(joined, None)

        def fits(length: int) -> bool:
            try:
                return self._runs(made(length, samples.search, 0).feeds)
            except InputError:
                return False

        top = _longest_that_fits(fits, longest, _length_to_check(reader, joiner.is_text, longest))
        # A few long samples among many short ones would leave too little evidence, so the longest is always probed.
        rungs = [top] if top > longest or top > 2 * typical else []
        if top > _TIMES_LONGEST * longest and fits(middle := round(math.sqrt(top * longest))):
            rungs.append(middle)
        short = _SHORT_TEXT if joiner.is_text else shortest // _TIMES_LONGEST
        if 0 < 2 * short < shortest and fits(short):
            rungs.append(short)
        for length in rungs:
            count = int(np.clip(_SECONDS / (self._seconds * length / typical), _FEWEST_CHECKS, _MOST_CHECKS))
            samples.add_probe(
                f"when cut to {length}" if length < shortest else f"at a length of {length}",
                calibration=(made(length, samples.search, number) for number in range(max(count // 2, 2))),
                checks=(made(length, self._checking, number) for number in range(count)),
                margin=_DOCUMENT_MARGIN if joiner.is_text and length > longest else 1.0,
                drifts=not shortest <= length <= max(longest, reader.lengths(joiner.is_text)[0] or 0),
                is_long=length >= shortest,
            )

    def add_state(self, given: Mapping[str, str]) -> None:
        samples, model = self._samples, self._model
        if Decoder.of(model.inputs, model.outputs) and not given:
            return  # a TokenSequence already runs on its own cache
        if not may_have_state(model.inputs, given):
            return
        try:
            calls = [(feeds := samples[index].feeds, self._run(feeds)) for index in range(min(len(samples), 4))]
        except TrialError:
            return  # the comparison with the float model says which sample is at fault
        if not (pairs := pair_state(model.inputs, model.outputs, calls, given)):
            return
        affordable = _SECONDS / _STREAMS / (self._seconds + _CALL_SECONDS)
        steps = int(np.clip(2 ** int(math.log2(max(affordable, 1))), _FEWEST_STEPS, _MOST_STEPS))
        # The state is still filling in the first steps, and errors have had the longest to grow in the last.
        early_to_late = np.unique([*np.geomspace(1, steps, _KEPT_STEPS), *np.linspace(1, steps, _KEPT_STEPS)]) - 1
        late = np.linspace(steps // 2, steps - 1, _KEPT_STEPS).astype(int).tolist()
        seen = Stream(pairs, self._take_in_order(samples.search, pairs, 0), steps, early_to_late.astype(int).tolist())
        streams = [Stream(pairs, self._take_in_order(self._checking, pairs, n), steps, late) for n in range(_STREAMS)]
        names = {name: model.outputs[place].name for name, place in pairs.items()}
        try:
            samples.add_probe(
                f"after {steps} calls on its own state",
                calibration=(Sample(feeds, None) for feeds, _ in seen.calls(self._run)),
                checks=(Sample(dict(stream.feeds[0]), None, stream=stream) for stream in streams),
            )
        except TrialError as error:
            fed = ", ".join(f"{output} as {name}" for name, output in names.items())
            raise InputError(
                f"The float model fails when it is fed its own {fed}: {error} "
                f"Give the right pairs with --state IN=OUT, or --state {next(iter(pairs))}=none."
            ) from error
        samples.state, samples.steps = names, steps

    def _take_in_order(self, indices: Sequence[int], pairs: Mapping[str, int], number: int) -> list[Arrays]:
        """Samples whose state has one shape, as the user ordered them. Each `number` starts at another."""
        order, found, size = sorted(indices), list[Arrays](), 0
        for sample in islice(self._cycle(order, number * len(order) // _STREAMS), len(order)):
            if not found or all(sample.feeds[name].shape == found[0][name].shape for name in pairs):
                found.append(sample.feeds)
                size += sum(array.nbytes for array in sample.feeds.values())
            if size > _STREAM_BYTES:
                break
        return found

    def add_serving_shape(self, timed: Arrays) -> None:
        """Where the samples can be scored in batches like the timed one, they are. Otherwise this adds a probe."""
        samples, typical = self._samples, self._samples.typical()
        what = "at the timed shape"
        if all(timed[name].shape == array.shape for name, array in typical.items()):
            return
        if samples.decoder:
            examples = islice(self._cycle(self._checking), _EXAMPLES)
            sequences = [sample.sequence for sample in examples if sample.sequence]
            if len(timed[TOKENS]) > len(typical[TOKENS]) and (batch := _batch_sequences(sequences, len(timed[TOKENS]))):
                samples.add_probe(what, (), [Sample(batch.step(batch.starts[0]), None, batch)])
            return
        mates = [samples[index].feeds for index in [samples.median, *samples.search[:_MATES]]]
        stays_apart = samples.state or samples[0].pair or any(spec.computed_shape for spec in self._model.outputs)
        stacker = None if stays_apart else Stacker.of(self._model.inputs, timed, mates)
        if stacker and self._keeps_rows_apart(stacker):
            samples.stacker = stacker
            if all(timed[name].shape[1:] == array.shape[1:] for name, array in typical.items()):
                return
        checks = [dict(timed)]
        if stacker and not samples.stacker:
            group = [sample.feeds for sample in islice(self._cycle(self._checking), stacker.rows)]
            checks += [feeds for feeds in [stacker.stacked(group)] if self._runs(feeds)]
        samples.add_probe(what, [Sample(dict(timed), None)], [Sample(feeds, None) for feeds in checks])

    def _keeps_rows_apart(self, stacker: Stacker) -> bool:
        """Whether the float model gives the shortest sample the same outputs beside the longest as alone."""
        by_size = sorted(stacker.mates, key=lambda feeds: feeds[stacker.batched[0]].size)
        shared = [name for name in by_size[0] if name not in stacker.batched]
        if any(not np.array_equal(mate[name], by_size[0][name]) for mate in by_size for name in shared):
            return False
        try:
            alone, batched = self._run(by_size[0]), stacker.run(self._run, [by_size[-1], by_size[0]])[1]
        except (TrialError, IndexError, TypeError, ValueError):  # an output without rows
            return False
        return all(_same(own, Stacker.trimmed(other, np.shape(own))) for own, other in zip(alone, batched, strict=True))


def _same(own: np.ndarray, other: np.ndarray) -> bool:
    if not isinstance(own, np.ndarray) or own.shape != other.shape:
        return False
    if kind_of(own.dtype) != "f":
        return np.array_equal(own, other)
    wanted = own.astype(np.float64)
    return np.allclose(wanted, other.astype(np.float64), 1e-3, 1e-4 * np.abs(wanted).max(initial=0))


def _length_to_check(reader: SampleReader, is_text: bool, longest: int) -> int:
    asked, limit = reader.lengths(is_text)
    if asked:
        return asked
    return min(limit or _TIMES_LONGEST * longest, _MOST_TOKENS) if is_text else _TIMES_LONGEST * longest


def _longest_that_fits(fits: Callable[[int], bool], known: int, wanted: int) -> int:
    """A model can have a limit that it does not state."""
    if wanted <= known or fits(wanted):
        return max(wanted, known)
    if not fits(known + 1):  # exports often leave a fixed length free, and each failure costs a load
        return known
    while wanted - known > 1:
        middle = (known + wanted) // 2
        known, wanted = (middle, wanted) if fits(middle) else (known, middle)
    return known


def _batch_sequences(sequences: Sequence[TokenSequence], rows: int) -> TokenSequence | None:
    """One batch of these texts, cut to the shortest. None if their caches have no batch axis, or differ in shape."""
    first = min(sequences, key=lambda sequence: sequence.tokens.shape[1])
    chosen, length, cache = list(islice(cycle(sequences), rows)), first.tokens.shape[1], {}
    try:
        for slot in first.decoder.slots:
            if slot.batch_axis is None:
                return None
            cache[slot.key] = np.concatenate([slot.cut(sequence.cache, length) for sequence in chosen], slot.batch_axis)
        context = {name: np.concatenate([sequence.context[name] for sequence in chosen]) for name in first.context}
    except ValueError:
        return _batch_sequences([first], rows) if len(sequences) > 1 else None
    tokens = np.concatenate([sequence.tokens[:, :length] for sequence in chosen])
    return replace(first, tokens=tokens, cache=cache, context=context)
