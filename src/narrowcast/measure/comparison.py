"""Running a model on samples beside the float model, whose outputs are computed once and kept on disk."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path

import numpy as np

from narrowcast.data.drivers.script import SCORED, WITH_TEXT
from narrowcast.data.feeds import Run
from narrowcast.data.readers.model_files import ModelFiles
from narrowcast.data.readers.reading import GUESS
from narrowcast.data.samples import Samples
from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.data.spool import Spool
from narrowcast.errors import InputError, TrialError
from narrowcast.measure.criteria import Criteria, Steps
from narrowcast.measure.slices import class_of, length_of
from narrowcast.progress import Progress
from narrowcast.runtimes.runner import Runner
from narrowcast.tasks.metrics import Metric
from narrowcast.tasks.output_kind import EXPECTED
from narrowcast.tasks.registry import TASKS, guess_task
from narrowcast.tasks.task import UNSOUND, Clues, Example

_EXAMPLES = 8
_MOST_LABELS = 256
# A language model's logits run to tens of megabytes a sample. Past this, only some of their positions are compared.
_MOST_LOGITS = 2**20
_WIDEST_HIDDEN_STATE = 16384
# The same goes for attention maps and large images, past this.
_MOST_IN_MAPS = 2**23


@dataclass(frozen=True)
class SampleResult:
    """One sample, through one model."""

    terms: np.ndarray
    """As `Criteria.terms` lays them out. Each part must be in budget."""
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
        self.open_float, self._metric, self._progress = open_float, metric, progress
        self._spread_float = spread_float or open_float
        self.criteria = Criteria(outputs, kinds, samples.decoder)
        self._spool: Spool[tuple[Steps, np.ndarray | None]] = Spool(file)
        self._places: dict[int, int] = {}
        self._shapes: dict[int, list[tuple[int, ...]]] = {}
        """Of each sample's outputs when it is run alone, to which those from a padded batch are trimmed."""

    def choose_task(self, name: str, inputs: Sequence[TensorSpec], files: ModelFiles) -> None:
        """Before anything is compared. `name` may be GUESS."""
        clues = Clues(inputs, self.outputs, files, self._run_examples, self._first_labels)
        if task := guess_task(clues) if name == GUESS else TASKS[name].of(clues):
            self.criteria.set_task(task, is_guess=name == GUESS)
            self.samples.task = f"{name}: {task.reading}, {files.digest}"

    def _first_labels(self) -> Iterator[np.ndarray | None]:
        return (self.samples[index].label for index in self.samples.search[: _MOST_LABELS if self._metric else 0])

    def _run_examples(self, places: Sequence[int]) -> list[Example]:
        examples, search = list[Example](), self.samples.search
        if not (indices := [search[place] for place in places if place < len(search)]):
            return examples
        with self._progress.stage("Running the float model"), self.open_float() as runner:
            for index in indices:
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

    def _float_answers(self, run: Run, index: int) -> tuple[Steps, np.ndarray | None]:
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
        self.criteria.fit([self._spool[self._places[index]][0] for index in indices], self.samples.state.values())

    def confidence(self, indices: Sequence[int]) -> float:
        """The float model's mean probability of its own answers, in its first output of classes. NaN without one."""
        self.prepare(indices)
        for place, kind in self.criteria.in_order:
            if kind.picks_answers and kind is not self.criteria.task:
                best = np.concatenate([kind.confidence(self._spool[self._places[i]][0][0][place]) for i in indices])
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

    def _result(self, index: int, steps: Steps, tally: np.ndarray | None) -> SampleResult:
        references, float_tally = self._spool[self._places[index]]
        sample, task, terms = self.samples[index], self.criteria.task, self.criteria.terms(references, steps)
        answers = (kind.answer(references[0][place]) for place, kind in self.criteria.by_place().items())
        traits = np.array([class_of(sample, answers), length_of(sample, self.samples.shapes)])
        if self._metric is None or float_tally is None or tally is None:
            return SampleResult(terms, None, None, traits)
        if self._metric.forecast.evidence is None or (task and task.picks_answers):
            expected = terms[EXPECTED, self.criteria.is_scored]
            evidence = expected[0]
            if task and np.isfinite(evidence).all():
                scored = self._scored(references), self._scored(steps)
                evidence = task.expected_given_label(expected, *scored, np.asarray(sample.label))
        else:
            own, other, label = self._scored(references), self._scored(steps), np.asarray(sample.label)
            other = other if other.ndim or not task else own
            is_thinned = own.ndim > 1 and label.size not in (own.size, own.size // own.shape[-1]) and not task
            if own.shape != other.shape or (is_thinned and self._metric.labels == "given"):  # the others need no labels
                own, other, label = np.zeros((0, 2)), np.zeros((0, 2)), np.zeros(0)  # it was thinned, or is unsound
            evidence = self._metric.forecast.evidence(own, other, label)
        # An answer that cannot be scored has an infinite distance, which rules it out.
        tally = tally if tally.shape == float_tally.shape else float_tally
        return SampleResult(terms, np.stack([float_tally, tally]), evidence, traits)

    def _scored(self, steps: Steps) -> np.ndarray:
        """What the metric reads. The two calls of a pair give their answers together."""
        if not self.criteria.task:
            return steps[0][0]
        answers = [step[-1] for step in steps]
        return np.concatenate(answers) if all(answer.ndim for answer in answers) else UNSOUND

    def tally(self, run: Run, index: int) -> np.ndarray | None:
        """The metric's counts alone."""
        return self._compared(self._calls(run, index), index)[1]

    def _calls(self, run: Run, index: int) -> Iterable[list[np.ndarray]]:
        sample = self.samples[index]
        sequence = sample.sequence or sample.stream
        return sequence.follow(run) if sequence else [run(feeds) for feeds in sample.calls]

    def _compared(self, calls: Iterable[list[np.ndarray]], index: int) -> tuple[Steps, np.ndarray | None]:
        """What is compared of each step's outputs, and the metric's counts."""
        steps, fed, sample, task = [], self.samples.shapes, self.samples[index], self.criteria.task
        for answer, feeds in zip(calls, cycle(sample.calls)):
            text = answer.pop() if WITH_TEXT in fed and index < len(self.samples) else None
            outputs = self.criteria.keep(answer)
            steps.append(outputs if SCORED in fed else _thinned(outputs, index))  # a script scores few positions
            steps[-1] += [task.keep_decoded(feeds, answer)] if task else []
        if self._metric is None or (label := sample.label) is None:
            return steps, None
        if task is None:
            return steps, self._metric.tally(outputs[0] if text is None else text, label)
        decoded = self._scored(steps)
        return steps, self._metric.tally(*task.for_metric(decoded, label)) if decoded.ndim else UNSOUND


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
