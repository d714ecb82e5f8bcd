"""What a whole model is for. A task reads an answer from its inputs and outputs, which is judged as one more output."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np

from narrowcast.data.drivers.decoder import MASK, TOKENS, Arrays
from narrowcast.data.readers.model_files import ModelFiles
from narrowcast.data.signature import TensorSpec, kind_of
from narrowcast.errors import InputError
from narrowcast.tasks.output_kind import OutputKind

FIRST_EXAMPLES = 8


class Example(NamedTuple):
    feeds: Arrays
    outputs: Sequence[np.ndarray]
    label: np.ndarray | None


@dataclass(frozen=True)
class Clues:
    """All that shows what a model is for."""

    inputs: Sequence[TensorSpec]
    outputs: Sequence[TensorSpec]
    files: ModelFiles
    run_examples: Callable[[Sequence[int]], Sequence[Example]]
    """The float model's calls on the samples at these places, as far as there are any."""
    first_labels: Callable[[], Iterable[np.ndarray | None]]

    @cached_property
    def examples(self) -> Sequence[Example]:
        """The float model's first few calls. They are made only if a task asks."""
        return self.run_examples(range(FIRST_EXAMPLES))

    @property
    def takes_tokens(self) -> bool:
        return any(spec.name == TOKENS for spec in self.inputs)

    def float_outputs(self, *ranks: int) -> list[int]:
        """The places of those that have one of these ranks, if any are given."""
        return [
            place
            for place, output in enumerate(self.examples[0].outputs)
            if isinstance(output, np.ndarray) and kind_of(output.dtype) == "f" and (not ranks or output.ndim in ranks)
        ]

    def lacks(self, task: str, wanted: str) -> InputError:
        takes, gives = (", ".join(map(str, specs)) for specs in (self.inputs, self.outputs))
        return InputError(
            f"The task {task} needs {wanted}. This model takes {takes}, and gives {gives}. "
            "Choose another task or metric, or score it with evaluate in Python."
        )


@dataclass(frozen=True)
class Task(OutputKind):
    """Its `name` is a value of `--task`. `compare` and its metric get what `decode` returns."""

    follows_picks: ClassVar[bool] = False
    """It compares outputs whose length or order the model decides, which their own kinds cannot."""

    places: tuple[int, ...]
    """Of the outputs that it reads."""
    reading: str
    """How it reads them, for the report."""

    @classmethod
    def is_plain(cls, clues: Clues) -> bool:
        """Whether it is worth a guess. It stands only if `of` then accepts the model."""
        raise NotImplementedError

    @classmethod
    def of(cls, clues: Clues) -> Self:
        """Raises InputError for a model that it does not fit."""
        raise NotImplementedError

    def decode(self, feeds: Arrays, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """From the outputs at `places`, as floats."""
        raise NotImplementedError

    def for_metric(self, decoded: np.ndarray, label: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What the metric's `tally` takes."""
        return decoded, label

    def expected_given_label(
        self, expected: np.ndarray, reference: np.ndarray, output: np.ndarray, label: np.ndarray
    ) -> np.ndarray:
        """For the metric's forecast. `expected` are the terms of each part that `compare` gave, without the label."""
        return np.asarray(expected[0])

    def keep_decoded(self, feeds: Arrays, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """UNSOUND if they have NaN or an infinite score. A masked score may be -inf."""
        read = [np.asarray(outputs[place], np.float32) for place in self.places]
        if not all((output < np.inf).all() for output in read):
            return UNSOUND
        with np.errstate(all="ignore"):
            return self.decode(feeds, read)

    def terms(self, reference: np.ndarray, output: np.ndarray) -> np.ndarray:
        if reference.ndim and output.ndim:
            return super().terms(reference, output)
        terms = np.zeros((3, self.parts + self.channels, 2))
        terms[:, : self.parts] = (np.inf, 1) if reference.ndim else 0
        return terms


UNSOUND: np.ndarray = np.array(np.nan)


def real_positions(feeds: Arrays, shape: Sequence[int]) -> np.ndarray:
    """[rows, tokens]: those that are not padding."""
    mask = np.asarray(feeds.get(MASK, 1)) != 0
    return mask if mask.shape == tuple(shape) else np.ones(shape, bool)
