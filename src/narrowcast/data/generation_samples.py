"""Samples for a model that generates. Each is a text, and every candidate is led along it token by token."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from narrowcast.data.drivers.decoder import MASK, TOKENS
from narrowcast.data.drivers.decoding import RunnableGraph, split_rows
from narrowcast.data.drivers.script import DECODER_TOKENS, MOST_TOKENS, SCORED, WITH_TEXT
from narrowcast.data.feeds import Run
from narrowcast.data.options import DataOptions
from narrowcast.data.readers.lengths import cut_length
from narrowcast.data.samples import Data, Generated, Sample, SampleReader, Samples
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, explain_failure

MOST_TEXTS = 60
LONG_CONTEXT = 1024
_SCORED_TOKENS, _LONG_SCORED_TOKENS = 24, 48
_MOST_GENERATED = 48
_LONG_CALIBRATIONS, _LONG_CHECKS = 1, 3


class GenerationReader(SampleReader):
    def __init__(
        self,
        data: Data | Generated,
        model: RunnableGraph,
        is_causal: bool,
        options: DataOptions,
        name: str | None,
        capped: bool = True,
        **settings: Any,
    ) -> None:
        """Unless it is `capped`, every text is used."""
        super().__init__(data, model.inputs, options, name, is_causal=is_causal, **settings)
        self._model, self._capped = model, capped
        self._reading.takes_transcripts = True

    def _inputs_for(self, names: Any) -> Sequence[TensorSpec]:
        """A mask shows which tokens are padding, and those are dropped."""
        has_mask = MASK in names and self._inputs[0].name == TOKENS
        return [*self._inputs, *([TensorSpec(MASK, np.dtype(bool), ("batch", "?"))] if has_mask else [])]

    def __iter__(self) -> Generator[Sample, None, None]:
        rows = chain.from_iterable(map(self._rows, self._read_checked(self._source)))
        if self._reading.is_causal:
            texts = (row.feeds[TOKENS][0] for row in rows if row.feeds[TOKENS].size > 1)
            if not (found := self._spread(texts) if self._capped else list(texts)):
                raise InputError(f"No text in {self._source} has two tokens or more. Give a few pages of text.")
            yield from (self.continuation(tokens, _SCORED_TOKENS) for tokens in found)
            return
        with self._model.running() as run:
            for number, row in enumerate(rows, 1):
                if self._capped and number > MOST_TEXTS:
                    self._reading.notes.append(f"Generating is slow, so only the first {MOST_TEXTS} samples were used.")
                    return
                yield Sample(self._answered(run, row.feeds, f"sample {number} of {self._source}"), row.label)

    def _answered(self, run: Run, feeds: dict[str, np.ndarray], where: str) -> dict[str, np.ndarray]:
        """An encoder's input, with the text that the float model generates for it."""
        with explain_failure(lambda cause: f"The float model fails on {where}: {cause} Check the data."):
            logits, tokens = run({**feeds, MOST_TOKENS: np.array(_MOST_GENERATED)})
        with_text = {WITH_TEXT: np.array(True)} if self._labels == "transcripts" else {}
        return feeds | {DECODER_TOKENS: tokens[:, :-1], SCORED: np.array(logits.shape[1])} | with_text

    def continuation(self, tokens: np.ndarray, scored: int) -> Sample:
        scored = min(scored, len(tokens) - 1)
        label = tokens[None, -scored:] if self._labels == "next tokens" else None
        return Sample({TOKENS: tokens[None, :-1], SCORED: np.array(scored)}, label)

    def add_long_texts(self, samples: Samples) -> None:
        """Errors in the cache add up along a text, and positions that no sample reaches may behave otherwise."""
        if TOKENS not in samples.own_shapes:
            return
        asked, limit = self.lengths(is_text=True)
        length = asked or min(limit or LONG_CONTEXT, LONG_CONTEXT)
        if length <= 2 * samples.own_shapes[TOKENS][1][1]:
            return

        def joined(indices: Sequence[int], spare: Sequence[int], count: int) -> Iterator[np.ndarray]:
            """Each ends in another of `indices`, and has the `spare` ones before those."""
            for number in range(count):
                turn = number * len(indices) // count
                order = [*spare, *indices[turn:], *indices[:turn]]
                *first, last = (samples[index].feeds[TOKENS][0] for index in order)
                # An encoder's text ends in a mark, which belongs at the very end alone.
                tokens = np.concatenate([*(text if self._reading.is_causal else text[:-1] for text in first), last])
                yield np.resize(tokens[::-1], length)[::-1]

        if sum(samples[index].feeds[TOKENS].size for index in range(len(samples))) < length:
            self._reading.notes.append(
                f"The texts have under {length} tokens in all, so the check at that length repeats them, which makes "
                "it easy. Give more text."
            )
        texts = [*joined(samples.search, (), _LONG_CALIBRATIONS)]
        texts += joined(samples.held_out or samples.search, samples.search if samples.held_out else (), _LONG_CHECKS)
        if self._reading.is_causal:
            made = [self.continuation(text, _LONG_SCORED_TOKENS).feeds for text in texts]
        else:
            with self._model.running() as run:
                made = [self._answered(run, {TOKENS: text[None]}, f"a text of {length} tokens") for text in texts]
        probes = [Sample(feeds, None) for feeds in made]
        calibration, checks = probes[:_LONG_CALIBRATIONS], probes[_LONG_CALIBRATIONS:]
        samples.add_probe(f"at a length of {length}", calibration, checks, is_long=True)

    def _rows(self, sample: Sample) -> Iterator[Sample]:
        for number, row in enumerate(map(dict, split_rows(sample.feeds))):
            if TOKENS in row:
                real = row[TOKENS][row.pop(MASK)][None] if MASK in row else row[TOKENS]
                row[TOKENS] = real[:, : cut_length(self._reading)]
            labels = None if sample.label is None else np.atleast_1d(sample.label)
            yield Sample(row, None if labels is None else labels[number : number + 1])

    def _spread(self, texts: Iterator[np.ndarray]) -> list[np.ndarray]:
        """Evenly spaced, as the start of a file is often about one thing."""
        kept, step, count = list[np.ndarray](), 1, 0
        for count, text in enumerate(texts, 1):
            if (count - 1) % step == 0:
                kept.append(text)
            if len(kept) == 4 * MOST_TEXTS:
                kept, step = kept[::2], 2 * step
        if count <= MOST_TEXTS:
            return kept
        self._reading.notes.append(
            f"Generating is slow, so {MOST_TEXTS} of the {count} texts were used, evenly spaced."
        )
        return [kept[place * len(kept) // MOST_TEXTS] for place in range(MOST_TEXTS)]
