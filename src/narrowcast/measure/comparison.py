"""Running a model on samples beside the float model, whose outputs are computed once and kept on disk."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from narrowcast.data.drivers.script import SCORED, WITH_TEXT
from narrowcast.data.feeds import Run
from narrowcast.data.readers.model_files import ModelFiles
from narrowcast.data.samples import Sample, Samples
from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.data.spool import Spool
from narrowcast.errors import InputError, TrialError
from narrowcast.measure.slices import UNKNOWN
from narrowcast.progress import Progress
from narrowcast.runtimes.runner import Runner
from narrowcast.tasks.classification import ScoresKind
from narrowcast.tasks.language_modelling import Cache, LanguageModelling
from narrowcast.tasks.matching import align_rows
from narrowcast.tasks.metrics import Metric
from narrowcast.tasks.output_kind import EXPECTED, OutputKind
from narrowcast.tasks.registry import OUTPUT_KINDS, TASKS, fit_kind, guess_task
from narrowcast.tasks.task import UNSOUND, Clues, Example, Task

_EXAMPLES = 8
# A language model's logits run to tens of megabytes a sample. Past this, only some of their positions are compared.
_MOST_LOGITS = 2**20
_WIDEST_HIDDEN_STATE = 16384
# The same goes for attention maps and large images, past this.
_MOST_IN_MAPS = 2**23
_MASK = re.compile("(attention_|input_|^)mask", re.IGNORECASE)


@dataclass(frozen=True)
class SampleResult:
    """One sample, through one model."""

    terms: np.ndarray
    """The tasks' terms, with the parts of all outputs side by side. A decoder's come twice: for its prompt step,
    and summed over its decode steps. Each must be in budget, so neither hides the other."""
    tallies: np.ndarray | None
    """The named metric's counts for the float model and for this one."""
    evidence: np.ndarray | None
    """For the metric's forecast."""
    traits: np.ndarray
    """The sample's class and its length, by which the loss is sliced."""


class Comparison:
    def __init__(
        self,
        samples: Samples,
        outputs: Sequence[TensorSpec],
        open_float: Callable[[], Runner],
        kinds: Mapping[str, str],
        metric: Metric | None,
        file: Path,
        progress: Progress,
        spread_float: Callable[[], Runner] | None = None,
    ) -> None:
        """`spread_float` opens the float model on a cluster."""
        self.samples, self.outputs = samples, outputs
        self.open_float, self._named_kinds, self._metric, self._progress = open_float, kinds, metric, progress
        self._spread_float = spread_float or open_float
        if decoder := samples.decoder:
            self._named_kinds = {
                outputs[decoder.logits].name: LanguageModelling.name,
                **dict.fromkeys(decoder.state, Cache.name),
                **kinds,
            }
        self._phases = 2 if decoder and decoder.takes_prompts else 1
        self._spool: Spool[tuple[list[list[np.ndarray]], np.ndarray | None]] = Spool(file)
        self._places: dict[int, int] = {}
        self._shapes: dict[int, list[tuple[int, ...]]] = {}
        """Of each sample's outputs when it is run alone, to which those from a padded batch are trimmed."""
        self.kinds: list[OutputKind] = []
        """For each output. A decoder's come twice."""
        self.task: Task | None = None
        """Its answer comes after the outputs, as one more."""
        self.is_guess = False
        self._replaced: set[int] = set()
        """The outputs that are judged only by the task."""

    def choose_task(self, name: str | None, inputs: Sequence[TensorSpec], files: ModelFiles) -> None:
        """Before anything is compared. Without a `name` it is a guess, which only adds to the outputs' own checks."""
        clues = Clues(inputs, self.outputs, files, self._run_examples)
        self.task, self.is_guess = TASKS[name].of(clues) if name else guess_task(clues), not name
        if self.task:
            self.samples.task = f"{name or 'guess'}: {self.task.reading}, {files.digest}"
            read = [place for place in self.task.places if self.outputs[place].name not in self._named_kinds]
            is_picked = any(self.outputs[place].computed_shape or self.outputs[place].is_ranked for place in read)
            self._replaced = set(read if name or (is_picked and self.task.follows_picks) else ())

    def _run_examples(self) -> list[Example]:
        examples = []
        with self._progress.stage("Running the float model"), self.open_float() as runner:
            for index in self.samples.search[:_EXAMPLES]:
                with _blaming_sample(index):
                    sample = self.samples[index]
                    examples.append(Example(sample.feeds, runner(sample.feeds), sample.label))
        return examples

    def overwrite(self, wrap: Callable[[Runner], Runner]) -> None:
        """From here on, the reference is the float model as `wrap` changes its outputs."""
        here, afar = self.open_float, self._spread_float
        self.open_float, self._spread_float = lambda: wrap(here()), lambda: wrap(afar())
        self._places.clear()

    def prepare(self, indices: Sequence[int]) -> None:
        """Run the float model on those of these samples that it has not seen."""
        if not (missing := [index for index in indices if index not in self._places]):
            return
        # All that the final check reads is computed on this machine, and so is what would not repay a journey.
        final = self.samples.held_out or self.samples.search
        opener = (
            self._spread_float
            if len(missing) > _EXAMPLES and set(missing) <= set(self.samples.search) - set(final)
            else self.open_float
        )
        with self._progress.stage("Running the float model", len(missing)) as advance, opener() as runner:
            for index, answers in zip(missing, runner._map(partial(self._float_answers, runner), missing), strict=True):
                self._places[index] = self._spool.append(answers)
                advance()

    def _float_answers(self, run: Run, index: int) -> tuple[list[list[np.ndarray]], np.ndarray | None]:
        with _blaming_sample(index):
            calls = self._calls(run, index)
            if self.samples.stacker and index < len(self.samples):
                calls = list(calls)
                self._shapes[index] = [output.shape for output in calls[0]]
            steps, tally = self._compared(calls, index)
        if tally is not None and not np.isfinite(tally).all():
            raise InputError(
                f"Sample {index + 1} has NaN or inf in its label or in the float model's output, "
                "so the metric cannot score it. Leave that sample out."
            )
        return steps, tally

    def fit_kinds(self) -> None:
        """Settle how each output is compared, from the float model's first few."""
        indices = self.samples.search[:_EXAMPLES]
        self.prepare(indices)
        stored = [self._spool[self._places[index]][0] for index in indices]
        self.kinds = [
            fit_kind(spec, [steps[phase][place] for steps in stored], self._named_kinds.get(spec.name))
            for phase in range(self._phases)
            for place, spec in enumerate(self.outputs)
        ]
        # A channel of a state matters by what it does to the other outputs, which a stream of calls shows.
        is_state = [spec.name in self.samples.state.values() for spec in self.outputs] * self._phases
        if not all(is_state):
            pairs = zip(self.kinds, is_state, strict=True)
            self.kinds = [task.without_channels() if fed_back else task for task, fed_back in pairs]

    def _judges(self, phase: int) -> dict[int, OutputKind]:
        """By the place of what each compares."""
        count = len(self.outputs)
        tasks = enumerate(self.kinds[phase * count : (phase + 1) * count])
        own = {place: task for place, task in tasks if place not in self._replaced}
        return own | ({count: self.task} if self.task else {})

    @property
    def judges(self) -> list[tuple[int, OutputKind]]:
        """In the order of their terms."""
        return [judge for phase in range(self._phases) for judge in self._judges(phase).items()]

    @property
    def output_kinds(self) -> dict[str, str]:
        return {self.outputs[place].name: task.name for place, task in self._judges(0).items() if task is not self.task}

    @property
    def is_channel(self) -> np.ndarray:
        """For each part of every output."""
        tasks = [task for _, task in self.judges]
        return np.array([index >= task.parts for task in tasks for index in range(task.parts + task.channels)])

    @property
    def is_answer(self) -> np.ndarray:
        return np.asarray(self._by_part([task.picks_answers for _, task in self.judges]) & ~self.is_channel)

    @property
    def is_scored(self) -> np.ndarray:
        """The part is of what a metric reads."""
        return self._by_part([place == self._scored_place for place, _ in self.judges])

    @property
    def _scored_place(self) -> int:
        return len(self.outputs) if self.task else 0

    def _by_part(self, by_task: ArrayLike) -> np.ndarray:
        return np.repeat(by_task, [task.parts + task.channels for _, task in self.judges])

    def confidence(self, indices: Sequence[int]) -> float:
        """The float model's mean probability of its own answers, in its first output of classes. NaN without one."""
        self.prepare(indices)
        for place, task in self.judges:
            if task.picks_answers and task is not self.task:
                best = np.concatenate([task.confidence(self._spool[self._places[i]][0][0][place]) for i in indices])
                return float(np.nanmean(best)) if np.isfinite(best).any() else 1.0
        return math.nan

    def batches(self, indices: Sequence[int]) -> list[list[int]]:
        """The samples that share a call. A probe is already in the shape that it stands for."""
        samples, stacker = self.samples, self.samples.stacker
        if stacker is None or max(indices) >= len(samples):
            return [[index] for index in indices]
        return samples.batches(stacker, indices)

    def read_batch(self, run: Run, indices: Sequence[int]) -> list[SampleResult]:
        """Of one of `batches`."""
        if (stacker := self.samples.stacker) is None or indices[0] >= len(self.samples):
            return [self.read(run, index) for index in indices]
        answers = stacker.run(run, [self.samples[index].feeds for index in indices], turn=indices[0])
        results = []
        for index, outputs in zip(indices, answers, strict=True):
            shapes = self._shapes[index]
            unpadded = [stacker.trimmed(output, shape) for output, shape in zip(outputs, shapes, strict=True)]
            results.append(self._result(index, *self._compared([unpadded], index)))
        return results

    def read(self, run: Run, index: int) -> SampleResult:
        self.prepare([index])
        return self._result(index, *self._compared(self._calls(run, index), index))

    def _result(self, index: int, steps: list[list[np.ndarray]], tally: np.ndarray | None) -> SampleResult:
        references, float_tally = self._spool[self._places[index]]
        phases = []
        for number, step in enumerate(zip(references, steps, strict=True)):
            judges = self._judges(min(number, self._phases - 1))
            wanted, got, lone = align_rows({p: spec for p, spec in enumerate(self.outputs) if p in judges}, *step)
            by_judge = {place: task.terms(wanted[place], got[place]) for place, task in judges.items()}
            for place, count in lone.items():
                if isinstance(judges[place], ScoresKind):  # a blank row of scores is no wrong answer
                    by_judge[place][:, 0] += count
            phases.append(np.concatenate(list(by_judge.values()), axis=1))
        terms = np.concatenate([*phases[: self._phases - 1], sum(phases[self._phases - 1 :])], axis=1)
        sample = self.samples[index]
        traits = np.array([self._class_of(sample, references[0]), self._length_of(sample)])
        if self._metric is None or float_tally is None or tally is None:
            return SampleResult(terms, None, None, traits)
        if self._metric.forecast.evidence is None or (self.task and self.task.picks_answers):
            evidence = terms[EXPECTED, self.is_scored][0]
            if self.task and np.isfinite(evidence).all():
                scored = self._scored(references), self._scored(steps)
                evidence = self.task.expected_given_label(evidence, *scored, np.asarray(sample.label))
        else:
            own, other, label = self._scored(references), self._scored(steps), np.asarray(sample.label)
            other = other if other.ndim or not self.task else own
            is_thinned = own.ndim > 1 and label.size not in (own.size, own.size // own.shape[-1]) and not self.task
            if own.shape != other.shape or (is_thinned and self._metric.labels == "given"):  # the others need no labels
                own, other, label = np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0)  # it was thinned, or is unsound
            evidence = self._metric.forecast.evidence(own, other, label)
        # An answer that cannot be scored has an infinite distance, which rules it out.
        tally = tally if tally.shape == float_tally.shape else float_tally
        return SampleResult(terms, np.stack([float_tally, tally]), evidence, traits)

    def _scored(self, steps: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
        """What the metric reads. The two calls of a pair give their answers together."""
        if not self.task:
            return steps[0][0]
        answers = [step[-1] for step in steps]
        return np.concatenate(answers) if all(answer.ndim for answer in answers) else UNSOUND

    def tally(self, run: Run, index: int) -> np.ndarray | None:
        """The metric's counts alone."""
        return self._compared(self._calls(run, index), index)[1]

    def _class_of(self, sample: Sample, references: Sequence[np.ndarray]) -> int:
        """Its label, or else the float model's answer, where an output gives one answer for the sample."""
        answers = (task.answer(references[place]) for place, task in self._judges(0).items())
        if (answer := next((answer for answer in answers if answer is not None), None)) is None:
            return UNKNOWN
        label = sample.label
        is_number = label is not None and label.size == 1 and kind_of(label.dtype) in "iubf"
        return int(label.item()) if label is not None and is_number and label.item() % 1 == 0 else answer

    def _length_of(self, sample: Sample) -> int:
        """Its real tokens in a row or, without a mask, its size along the longest axis that varies."""
        if sample.sequence:
            return int(sample.sequence.tokens.shape[1])
        for name, mask in sample.feeds.items():
            if _MASK.search(name) and mask.ndim == 2 and mask.size and np.isin(mask, (0, 1)).all():
                return round(np.count_nonzero(mask) / len(mask))
        sizes = [
            size
            for name, array in sample.feeds.items()
            for axis, (size, least, most) in enumerate(zip(array.shape, *self.samples.shapes[name], strict=False))
            if least < most and (axis or array.ndim == 1)
        ]
        return max(sizes, default=UNKNOWN)

    def _calls(self, run: Run, index: int) -> Iterable[list[np.ndarray]]:
        sample = self.samples[index]
        sequence = sample.sequence or sample.stream
        return sequence.follow(run) if sequence else [run(feeds) for feeds in sample.calls]

    def _compared(
        self, calls: Iterable[list[np.ndarray]], index: int
    ) -> tuple[list[list[np.ndarray]], np.ndarray | None]:
        """What is compared of each step's outputs, and the metric's counts."""
        steps, fed, sample = [], self.samples.shapes, self.samples[index]
        for answer, feeds in zip(calls, cycle(sample.calls)):
            text = answer.pop() if WITH_TEXT in fed and index < len(self.samples) else None
            outputs = [
                OUTPUT_KINDS.get(self._named_kinds.get(spec.name, ""), OutputKind).keep(output)
                for spec, output in zip(self.outputs, answer, strict=True)
            ]
            steps.append(outputs if SCORED in fed else _thinned(outputs, index))  # a script scores few positions
            steps[-1] += [self.task.keep_decoded(feeds, answer)] if self.task else []
        if self._metric is None or (label := sample.label) is None:
            return steps, None
        if self.task is None:
            return steps, self._metric.tally(outputs[0] if text is None else text, label)
        decoded = self._scored(steps)
        return steps, self._metric.tally(*self.task.for_metric(decoded, label)) if decoded.ndim else UNSOUND


@contextmanager
def _blaming_sample(index: int) -> Iterator[None]:
    try:
        yield
    except TrialError as error:
        raise InputError(f"The float model fails on sample {index + 1}: {error} Check that sample.") from error


def _thinned(outputs: list[np.ndarray], index: int) -> list[np.ndarray]:
    """Evenly spaced positions, starting elsewhere for each sample. An output with NaN or inf in it is kept whole."""
    kept = []
    for output in outputs:
        is_logits = output.ndim == 3 and output.shape[-1] > _WIDEST_HIDDEN_STATE
        is_maps = output.ndim > 3 and output.size > _MOST_IN_MAPS
        thin = (is_logits or is_maps) and kind_of(output.dtype) == "f"
        stride = min(-(output.size // -_MOST_LOGITS), output.shape[-2]) if thin else 1
        kept.append(
            output[..., index % stride :: stride, :].copy() if stride > 1 and np.isfinite(output).all() else output
        )
    return kept
