"""A user's data as checked feeds: read once, in order, and kept on disk so that memory does not grow with it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np

from narrowcast.data import limits
from narrowcast.data.drivers.decoder import ENCODED, MASK, TOKENS, Decoder
from narrowcast.data.drivers.decoding import Decoding
from narrowcast.data.drivers.stream import Stream
from narrowcast.data.drivers.token_sequence import TokenSequence
from narrowcast.data.feeds import Feeds
from narrowcast.data.generated import generate_feeds
from narrowcast.data.options import DataOptions, Preparation
from narrowcast.data.readers.lengths import cut_length
from narrowcast.data.readers.model_files import ModelFiles
from narrowcast.data.readers.objects import SOURCE, as_item, check_collated, names_in, read_objects
from narrowcast.data.readers.paths import read_path
from narrowcast.data.readers.reading import PAIR, Medium, Reading
from narrowcast.data.signature import TensorSpec, as_numpy, kind_of, require_names
from narrowcast.data.spool import Spool
from narrowcast.data.stacking import Stacker
from narrowcast.errors import InputError


class CalibrationDataReader(Protocol):
    def get_next(self) -> Mapping[str, Any] | None: ...


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


Data = str | os.PathLike[str] | Iterable[Any] | Dataset | CalibrationDataReader
Labels = Literal["given", "next tokens", "transcripts"]
"""What a metric compares outputs with."""
IGNORED = -100  # Hugging Face's label for a position that does not count
_RANDOM_SAMPLES = 24
_TEXTS_FOR_A_DECODE_STEP = 4


@dataclass(frozen=True)
class Generated:
    """Data that is made from the model's signature."""

    count: int
    seed: int = 0
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    fills: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Sample:
    feeds: dict[str, np.ndarray]
    label: np.ndarray | None
    sequence: TokenSequence | None = None
    """For a decoder whose steps were built here: all of them. `feeds` is the first."""
    stream: Stream | None = None
    pair: dict[str, np.ndarray] | None = None
    """The second of two texts that are embedded apart, and share the label."""

    @property
    def calls(self) -> list[dict[str, np.ndarray]]:
        return [self.feeds, self.pair] if self.pair else [self.feeds]

    def steps(self) -> Iterable[dict[str, np.ndarray]]:
        return map(self.sequence.step, self.sequence.starts) if self.sequence else [self.feeds]


@dataclass(frozen=True)
class Probe:
    """Made samples that stand for something which will be served, by their indices."""

    what: str
    calibration: Sequence[int]
    checks: Sequence[int]
    margin: float = 1.0
    """How many times its distance real inputs of this kind are taken to have."""
    drifts: bool = False
    """It is unlike the samples, and the user did not ask for it."""
    is_long: bool = False
    """A lower --max-length would spare the model it."""


class SampleReader:
    """Iterates over `data` once, and remembers what the user should know about how it was read."""

    def __init__(
        self,
        data: Data | Generated,
        inputs: Sequence[TensorSpec],
        options: DataOptions,
        model: str | None,
        *,
        shapes: Mapping[str, Sequence[int]] | None = None,
        decoding: Decoding | None = None,
        earlier: Preparation | None = None,
        labels: Labels = "given",
        is_causal: bool = False,
        task: str | None = None,
    ) -> None:
        """`model` is the user's name for it, beside which its own files may lie. `shapes` are for random data."""
        self._inputs, self._decoding, self._labels = inputs, decoding, labels
        self._reading = Reading(self._inputs_for, options, model, earlier)
        self._reading.is_causal = is_causal or labels == "next tokens"
        self._reading.task = task
        self.files = ModelFiles(self._reading)
        if isinstance(data, str) and data == "random" and not Path(data).exists():
            # The rest of a decoder's shapes follow from its tokens.
            own = {name: shape for name, shape in (shapes or {}).items() if not decoding or name in (TOKENS, ENCODED)}
            data = Generated(_RANDOM_SAMPLES, shapes=own)
        self._data, self.synthetic = data, isinstance(data, Generated)
        """The samples are generated, so no quality measured on them means anything."""

    def _inputs_for(self, names: Collection[object]) -> Sequence[TensorSpec]:
        return self._decoding.inputs_for(names) if self._decoding else self._inputs

    @property
    def _source(self) -> str:
        return str(self._data) if isinstance(self._data, str | os.PathLike) else SOURCE

    @property
    def label_problem(self) -> str | None:
        """Why no metric can use the labels, once the data has been read."""
        return self._reading.label_problem

    @property
    def medium(self) -> Medium:
        """What the user's samples were, once they have been read."""
        return self._reading.medium

    @property
    def preparation(self) -> Preparation:
        return self._reading.preparation

    @property
    def notes(self) -> list[str]:
        """What the user should know about the data, once it has been read."""
        notes = list(dict.fromkeys(self._reading.notes))
        if self.synthetic:
            notes.append("The data is random, so the accuracy measured on it means nothing. Only the speed does.")
        if unused := self._reading.unused:
            notes.append(f"The model has no input for {', '.join(sorted(unused))} in the data.")
        if unread := self._reading.unread_options:
            notes.append(f"These options do not apply to this data, and had no effect: {', '.join(sorted(unread))}.")
        return notes

    def __iter__(self) -> Generator[Sample, None, None]:
        source, reading = self._source, self._reading
        samples = self._read_checked(source)
        first = next(samples)  # which shows whether the data holds a decoder's cache
        if self._decoding is None or reading.inputs == self._inputs:
            yield from chain([first], samples)
            return
        reading.label_problem = "A decoder's steps have no labels, so no metric can score them. Leave the metric out."
        for sequence in self._decoding.sequences((sample.feeds for sample in chain([first], samples)), reading, source):
            yield Sample(sequence.step(sequence.starts[0]), None, sequence)

    def lengths(self, is_text: bool) -> tuple[int | None, int | None]:
        """The longest input that the user will serve, if they said, and the most tokens that can be."""
        return self._reading.option("max_length"), cut_length(self._reading) if is_text else None

    def sequence_of(self, tokens: np.ndarray) -> Sample:
        assert self._decoding is not None
        feeds = {TOKENS: tokens, MASK: np.ones(tokens.shape, bool)}
        [sequence] = self._decoding.sequences([feeds], self._reading, "the joined samples")
        return Sample(sequence.step(sequence.starts[0]), None, sequence)

    def _read_checked(self, source: str) -> Iterator[Sample]:
        count = size = 0
        for count, item in enumerate(self._items(), 1):
            sample = self._sample(item, f"Sample {count} of {source}")
            size += sum(array.nbytes for array in sample.feeds.values())
            limits.check_amount(source, count, size)
            yield sample
        if not count:
            raise InputError(f"There are no samples in {source}. Give at least one; a few hundred are best.")

    def _items(self) -> Iterable[object]:
        if isinstance(self._data, Generated):
            return self._generate(self._data)
        if not isinstance(self._data, str | os.PathLike):
            return read_objects(self._data, self._reading)
        if not os.fspath(self._data):  # as a Path, it would mean the current folder
            raise InputError("The path of the data is empty. Give a file or a folder.")
        return read_path(Path(self._data), self._reading)

    def _generate(self, how: Generated) -> Iterable[object]:
        # A decoder gets random tokens and builds its own cache, unless one of its other inputs was set.
        whole = not {*how.shapes, *how.fills} <= {TOKENS, ENCODED}
        inputs = self._reading.inputs_for([spec.name for spec in self._inputs] if whole else (TOKENS, ENCODED))
        feeds = generate_feeds(inputs, how.count, seed=how.seed, shapes=how.shapes, fills=how.fills)
        if not (whole and self._decoding):
            return feeds
        steps = (self._decoding.decoder.resized(feed, None, how.shapes) for feed in feeds)
        return (step | {name: np.full_like(step[name], fill) for name, fill in how.fills.items()} for step in steps)

    def _sample(self, given: object, where: str) -> Sample:
        reading = self._reading
        reading.inputs_for(names_in(given, self._inputs))
        item = as_item(given, reading, where)
        require_names(item, reading.inputs, where)
        check_collated(self._data, item, reading.inputs, where)
        reading.wanted(item)
        feeds = {spec.name: spec.conform(item[spec.name], where) for spec in reading.inputs}
        if self._labels == "next tokens":
            return Sample(feeds, _next_tokens(feeds))
        label = next((item[name] for name in reading.label_names if name in item), None)
        return Sample(feeds, None if label is None else _label(label), pair=item.get(PAIR))


def _next_tokens(feeds: Feeds) -> np.ndarray:
    if TOKENS not in feeds or feeds[TOKENS].ndim != 2:
        raise InputError(f"perplexity is for a model that continues {TOKENS} [batch, tokens], and this one does not.")
    real = np.asarray(feeds.get(MASK, np.ones_like(feeds[TOKENS])), bool)[:, -feeds[TOKENS].shape[1] :]
    labels = np.where(real[:, :-1] & real[:, 1:], feeds[TOKENS][:, 1:], IGNORED)
    return np.pad(labels, ((0, 0), (0, 1)), constant_values=IGNORED)


def _label(given: object) -> np.ndarray | None:
    """None for what no metric could score, such as the boxes in a detection loader's labels."""
    try:
        label = as_numpy(given)
    except (TypeError, ValueError, RuntimeError):
        return None
    if label.dtype.hasobject:
        return None
    return label.astype(np.float32) if kind_of(label.dtype) == "f" and label.itemsize < 4 else label


def real_tokens(feeds: Feeds) -> int | None:
    """Those that are not padding, if there is an attention mask to tell."""
    return int(np.count_nonzero(feeds[MASK])) if MASK in feeds else None


def call_size(feeds: Feeds) -> tuple[int, int]:
    """What a call's cost grows with: its elements and, among padded calls of one shape, its real tokens."""
    return sum(array.size for array in feeds.values()), real_tokens(feeds) or 0


def arrays_digest(bundles: Iterable[Iterable[np.ndarray | None]]) -> str:
    digest = hashlib.sha256()
    for bundle in bundles:
        for array in map(np.asarray, bundle):
            digest.update(f"{array.dtype}{array.shape}".encode())
            digest.update(ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()


class Samples:
    """All the samples, in a seeded split: those the search uses, and a third that only the final check sees."""

    def __init__(self, samples: Iterable[Sample], file: Path, holds_out: bool = True) -> None:
        self._spool: Spool[Sample] = Spool(file)
        self.sizes: list[tuple[int, int]] = []
        """The `call_size` of each of the user's own samples."""
        self.labelled = 0
        self.decoder: Decoder | None = None
        """If each sample is a TokenSequence."""
        self._calibrated: list[Sequence[int]] = []
        """For each sample, where those of its steps start that calibration uses."""
        self.probes: list[Probe] = []
        self.drift: Probe | None = None
        """One more, which only a fitted model must pass."""
        self.stacker: Stacker | None = None
        """If the samples are scored in batches."""
        self.state: Mapping[str, str] = {}
        """For each input that is fed back, its output. A probe follows them for `steps` calls."""
        self.steps = 0
        self.fills: tuple[tuple[str, float], ...] = ()
        """What the outputs are taken to hold at padded positions."""
        self.task: str | None = None
        """The one by which the outputs are judged, if any."""
        self.shapes: dict[str, tuple[list[int], list[int]]] = {}
        """The least and the greatest size along each axis of each input, over the samples and the probes."""
        for sample in samples:
            self._append(sample)
            self.decoder = sample.sequence.decoder if sample.sequence else None
            self.sizes.append(call_size(sample.feeds))
            self.labelled += sample.label is not None
        self.own_shapes = dict(self.shapes)
        """Without the probes."""
        self.median = sorted(range(len(self)), key=self.sizes.__getitem__)[len(self) // 2]
        order: list[int] = np.random.default_rng(0).permutation(len(self)).tolist()
        held = max(len(order) // 3, 1) if holds_out and len(order) > 1 else 0
        self.search, self.held_out = order[held:], order[:held]
        # Where one graph serves both kinds of step, a prompt shows a layer many rows and a decode step only one.
        if self.decoder and self.decoder.takes_prompts and not self.decoder.branches:
            for place, index in enumerate([*self.search, *self.held_out]):
                last = self._calibrated[index][-1]
                self._calibrated[index] = (0,) if place % _TEXTS_FOR_A_DECODE_STEP else (0, last)

    def _append(self, sample: Sample) -> int:
        self._calibrated.append(sample.sequence.starts if sample.sequence else (0,))
        for name, array in ({TOKENS: sample.sequence.tokens} if sample.sequence else sample.feeds).items():
            least, greatest = self.shapes.setdefault(name, (list(array.shape), list(array.shape)))
            self.shapes[name] = list(map(min, least, array.shape)), list(map(max, greatest, array.shape))
        return self._spool.append(sample)

    def add_probe(
        self,
        what: str,
        calibration: Iterable[Sample],
        checks: Iterable[Sample],
        margin: float = 1.0,
        drifts: bool = False,
        is_long: bool = False,
    ) -> None:
        self.probes.append(Probe(what, self.add_made(calibration), self.add_made(checks), margin, drifts, is_long))

    def add_made(self, samples: Iterable[Sample]) -> list[int]:
        """Samples that are not the user's own. Returns their indices."""
        return list(map(self._append, samples))

    def batches(self, stacker: Stacker, indices: Sequence[int]) -> list[list[int]]:
        """Which of these samples share a call."""
        return list(stacker.groups(indices, {index: stacker.rows_of(self[index].feeds) for index in indices}))

    def for_calibration(self, count: int) -> list[int]:
        return [*self.search[:count], *(index for probe in self.probes for index in probe.calibration)]

    @property
    def conditions(self) -> list[object]:
        """What a measurement on these samples depends on, besides the data."""
        probes = [[probe.what, len(probe.calibration), len(probe.checks)] for probe in self.probes]
        return [probes, dict(self.state), self.stacker and self.stacker.rows, *self.fills, *filter(None, [self.task])]

    def calibration_feeds(self, index: int) -> Iterable[dict[str, np.ndarray]]:
        sample = self[index]
        return map(sample.sequence.step, self._calibrated[index]) if sample.sequence else [sample.feeds]

    def calibration_count(self, indices: Iterable[int]) -> int:
        return sum(len(self._calibrated[index]) for index in indices)

    def typical(self) -> dict[str, np.ndarray]:
        """The typical call: the sample of median size or, for a decoder, its last decode step."""
        sample = self[self.median]
        return sample.sequence.step(sample.sequence.starts[-1]) if sample.sequence else sample.feeds

    def __getitem__(self, index: int) -> Sample:
        return self._spool[index]

    def __len__(self) -> int:
        """Of the user's own samples."""
        return len(self.sizes)
