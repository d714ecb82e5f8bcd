"""How each output is compared with the float model's, and so what each part of a sample's terms stands for."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from narrowcast.data.drivers.decoder import Decoder
from narrowcast.data.signature import TensorSpec
from narrowcast.tasks.classification import ScoresKind
from narrowcast.tasks.language_modelling import Cache, LanguageModelling
from narrowcast.tasks.matching import align_rows
from narrowcast.tasks.output_kind import OutputKind
from narrowcast.tasks.registry import OUTPUT_KINDS, fit_kind
from narrowcast.tasks.task import Task

Steps = list[list[np.ndarray]]
"""What is compared of the outputs of each of a sample's calls. A task's answer comes after them, as one more."""


class Criteria:
    def __init__(self, outputs: Sequence[TensorSpec], named: Mapping[str, str], decoder: Decoder | None) -> None:
        """`named` has the kinds that the user gave."""
        self._outputs, self._named = outputs, named
        if decoder:
            logits = {outputs[decoder.logits].name: LanguageModelling.name}
            self._named = {**logits, **dict.fromkeys(decoder.state, Cache.name), **named}
        self._phases = 2 if decoder and decoder.takes_prompts else 1
        self.kinds: list[OutputKind] = []
        """For each output. A decoder's come twice: for its prompt step, and for its decode steps."""
        self.task: Task | None = None
        self.is_guess = False
        self._replaced: set[int] = set()
        """The outputs that are judged only by the task."""

    def set_task(self, task: Task, is_guess: bool) -> None:
        """A guess only adds to the outputs' own checks, unless those cannot compare them."""
        self.task, self.is_guess, outputs = task, is_guess, self._outputs
        read = [place for place in task.places if outputs[place].name not in self._named]
        is_picked = any(outputs[place].computed_shape or outputs[place].is_ranked for place in read)
        self._replaced = set(read if not is_guess or (is_picked and task.follows_picks) else ())

    def keep(self, outputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        """What their kinds need of a call's outputs."""
        return [
            OUTPUT_KINDS.get(self._named.get(spec.name, ""), OutputKind).keep(output)
            for spec, output in zip(self._outputs, outputs, strict=True)
        ]

    def fit(self, examples: Sequence[Steps], state: Collection[str]) -> None:
        """Settle each output's kind from the float model's `examples`. The outputs in `state` are fed back."""
        self.kinds = [
            fit_kind(spec, [steps[phase][place] for steps in examples], self._named.get(spec.name))
            for phase in range(self._phases)
            for place, spec in enumerate(self._outputs)
        ]
        # A channel of a state matters by what it does to the other outputs, which a stream of calls shows.
        is_state = [spec.name in state for spec in self._outputs] * self._phases
        if not all(is_state):
            pairs = zip(self.kinds, is_state, strict=True)
            self.kinds = [kind.without_channels() if fed_back else kind for kind, fed_back in pairs]

    def by_place(self, phase: int = 0) -> dict[int, OutputKind]:
        count = len(self._outputs)
        kinds = enumerate(self.kinds[phase * count : (phase + 1) * count])
        own = {place: kind for place, kind in kinds if place not in self._replaced}
        return own | ({count: self.task} if self.task else {})

    @property
    def in_order(self) -> list[tuple[int, OutputKind]]:
        """As their terms are."""
        return [pair for phase in range(self._phases) for pair in self.by_place(phase).items()]

    @property
    def output_kinds(self) -> dict[str, str]:
        return {self._outputs[at].name: kind.name for at, kind in self.by_place().items() if kind is not self.task}

    def terms(self, references: Steps, steps: Steps) -> np.ndarray:
        """The parts of all outputs side by side. A decoder's prompt step stays apart, so that it hides no other."""
        phases = []
        for number, step in enumerate(zip(references, steps, strict=True)):
            kinds = self.by_place(min(number, self._phases - 1))
            wanted, got, lone = align_rows({p: spec for p, spec in enumerate(self._outputs) if p in kinds}, *step)
            by_place = {place: kind.terms(wanted[place], got[place]) for place, kind in kinds.items()}
            for place, count in lone.items():
                if isinstance(kinds[place], ScoresKind):  # a blank row of scores is no wrong answer
                    by_place[place][:, 0] += count
            phases.append(np.concatenate(list(by_place.values()), axis=1))
        return np.concatenate([*phases[: self._phases - 1], sum(phases[self._phases - 1 :])], axis=1)

    @property
    def is_channel(self) -> np.ndarray:
        """For each part of every output."""
        kinds = [kind for _, kind in self.in_order]
        return np.array([index >= kind.parts for kind in kinds for index in range(kind.parts + kind.channels)])

    @property
    def is_answer(self) -> np.ndarray:
        return np.asarray(self._by_part([kind.picks_answers for _, kind in self.in_order]) & ~self.is_channel)

    @property
    def is_scored(self) -> np.ndarray:
        """The part is of what a metric reads."""
        scored = len(self._outputs) if self.task else 0
        return self._by_part([place == scored for place, _ in self.in_order])

    def _by_part(self, by_kind: ArrayLike) -> np.ndarray:
        return np.repeat(by_kind, [kind.parts + kind.channels for _, kind in self.in_order])
