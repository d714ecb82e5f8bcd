"""Where two models part: each matched tensor's accumulated error, and its own error from the reference's inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.editing import Editor
from narrowcast.backends.onnx.io.files import files_of, write_model
from narrowcast.data.feeds import Feeds
from narrowcast.data.readers.arrays import as_array, storable, write_npz
from narrowcast.data.signature import kind_of
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.workers.remote import Launch
from narrowcast.tools.verify.agreement import tensor_error
from narrowcast.tools.verify.extract import Inlet, Row, expose, give_signature, take_row
from narrowcast.tools.verify.matching import Flow, list_candidates

EXCERPTS = ("reference.onnx", "other.onnx")
INPUTS = "inputs.npz"
_NOTABLE = 1 / 8  # of the tolerance
_LINEAR_OPS = ("MatMul", "Gemm", "Conv", "ConvTranspose")


@dataclass(frozen=True)
class ProbedModel:
    """A model, how it is run, and the sample in its own types."""

    flow: Flow
    launch: Launch
    feeds: Feeds
    context: Context

    def run(self, names: Sequence[str], inlets: Mapping[str, Inlet] = {}, fed: Feeds | None = None) -> Feeds:
        model, file = expose(self.flow.model, names, inlets), self.context.scratch / "exposed.onnx"
        write_model(model, file)
        feeds = {**self.feeds, **(fed or {})}
        with self.context.open(replace(self.launch, file=file)) as runner:
            results = runner({str(value.name): feeds[str(value.name)] for value in model.graph.inputs})
        for part in files_of(file):
            part.unlink()
        return dict(zip(names, results, strict=True))


@dataclass(eq=False)
class Match:
    """A tensor of the other model, and the reference's tensor that it should equal."""

    reference: str
    other: str
    dtype: np.dtype
    row: Row | None
    """The other model computes only this part."""
    accumulated: float
    rescaled: bool | None = False
    """It is the reference's but for a gain and a shift on each channel. None if it has too few values to tell."""
    replaceable: bool = True
    own: float = 0.0


class Divergence:
    """Found on one sample. Raises TrialError if a runtime refuses a model that has been cut open."""

    def __init__(self, reference: ProbedModel, other: ProbedModel, outputs: Sequence[str], tolerance: float) -> None:
        self._reference, self._other = reference, other
        self._tolerance, self._notable = tolerance, tolerance * _NOTABLE
        self.matches = self._match(outputs)
        """By the other model's names, in its order."""
        self._measure_own()
        if undone := self._find_undone() - set(outputs):
            self.matches = {name: match for name, match in self.matches.items() if name not in undone}
            self._measure_own()

    def _match(self, outputs: Sequence[str]) -> dict[str, Match]:
        flows = self._reference.flow, self._other.flow
        computed = [name for name in outputs if all(flow.tensors[name].producer() for flow in flows)]
        groups = [([name], [name]) for name in computed] + list_candidates(*flows)
        wanted, got = (list(dict.fromkeys(name for group in groups for name in group[side])) for side in (0, 1))
        if not groups:
            self._wanted: dict[str, np.ndarray] = {}
            return {}
        shown, results = self._reference.run(wanted), self._other.run(got)
        self._wanted = {**self._reference.feeds, **{name: as_array(result) for name, result in shown.items()}}
        matches: dict[str, Match] = {}
        used: set[str] = set()
        for references, others in groups:
            tried = [
                match
                for name in references
                for other in others
                if name not in used and other not in matches
                if (match := self._compare(name, other, as_array(results[other]), name == other and name in outputs))
            ]
            if tried:
                best = (
                    min(tried, key=lambda m: self._measure_unlikeness(m, results[m.other])) if tried[1:] else tried[0]
                )
                best.replaceable &= all(isinstance(x, np.ndarray) for x in (shown[best.reference], results[best.other]))
                if best.accumulated > self._notable and best.replaceable:
                    best.rescaled = _is_rescaled(self._expected_value(best), results[best.other], best.accumulated)
                matches[best.other] = best
                used.add(best.reference)
        needed = {*used, *self._reference.feeds}
        self._wanted = {name: array for name, array in self._wanted.items() if name in needed}
        self._shapes = {name: as_array(results[name]).shape for name in matches}
        return {
            name: matches[name]
            for name in (str(value.name) for node in flows[1].model.graph for value in node.outputs)
            if name in matches
        }

    def _compare(self, name: str, other: str, got: np.ndarray, is_output: bool) -> Match | None:
        wanted = self._wanted[name]
        alike = (kind_of(wanted.dtype) == "f") == (kind_of(got.dtype) == "f")
        row = None if wanted.shape == got.shape or is_output or not alike else _nearest_row(wanted, got)
        if alike and take_row(wanted, row).shape == got.shape:
            return Match(name, other, got.dtype, row, tensor_error(take_row(wanted, row), got))
        return Match(name, other, got.dtype, None, math.inf, replaceable=False) if is_output else None

    def _measure_unlikeness(self, match: Match, got: np.ndarray) -> float:
        """Mostly the angle, so that a wrong scale does not change which tensors are paired."""
        if kind_of(got.dtype) != "f" or not math.isfinite(match.accumulated):
            return 1 + match.accumulated
        x, y = (array.astype(np.float64).ravel() for array in (self._expected_value(match), got))
        with np.errstate(all="ignore"):
            sine = np.sqrt(abs(1 - (x @ y) ** 2 / (x @ x) / (y @ y)))
        return float(np.nan_to_num(sine, nan=min(match.accumulated, 1))) + match.accumulated / 20

    def _expected_value(self, match: Match) -> np.ndarray:
        return take_row(self._wanted[match.reference], match.row)

    def _inlets(self, name_of: Callable[[str], str]) -> dict[str, Inlet]:
        """For the other model: the reference's value of every matched tensor."""
        return {
            name: Inlet(name_of(match.reference), wanted.dtype, wanted.shape, match.dtype, match.row)
            for name, match in self.matches.items()
            if match.replaceable and (wanted := self._wanted[match.reference]) is not None
        }

    def _measure_own(self) -> None:
        """One run gives all: every op reads the reference's tensors, and its result goes nowhere but out."""
        if not self.matches:
            return
        inlets = self._inlets(Editor(self._other.flow.model).fresh)
        fed = {inlet.name: self._wanted[self.matches[name].reference] for name, inlet in inlets.items()}
        for name, result in self._other.run(list(self.matches), inlets, fed).items():
            self.matches[name].own = tensor_error(self._expected_value(self.matches[name]), as_array(result))

    def _matches_before(self, match: Match) -> list[Match]:
        return [self.matches[name] for name in self._other.flow.stretch(match.other, self.matches)[1]]

    def _find_undone(self) -> set[str]:
        """Tensors that mean something else in the other model, as after smoothing or folding.

        The op that undoes such a difference gives itself away: the reference's tensor, fed to it, ruins its result.
        """
        undone: set[str] = set()
        for undoer in (match for match in self.matches.values() if match.own > self._notable):
            pending, seen = [undoer], {undoer}
            while pending:
                after = pending.pop()
                for match in self._matches_before(after):
                    if (
                        match in seen
                        or not self._notable < match.accumulated
                        or min(match.accumulated, 1) > 4 * undoer.own
                    ):
                        continue
                    shrinks = 2 * undoer.accumulated < min(match.accumulated, undoer.own)
                    if shrinks or match.rescaled or (match.rescaled is None and after is undoer):
                        undone.add(match.other)
                        seen.add(match)
                        pending.append(match)
        # A reader that is right with the reference's tensor, and wrong with its own, shows the difference to be real.
        for name, reader in reversed(self.matches.items()):
            if name not in undone and reader.own <= self._notable < reader.accumulated:
                undone -= {match.other for match in self._matches_before(reader)}
        return undone

    def find_culprit(self, outputs: Collection[str]) -> Match | None:
        """The first op whose own error is over the tolerance and lasts until `outputs`, or else the one with most."""
        ends = [self.matches[name] for name in outputs if name in self.matches]
        floor = min(self._notable, min((match.accumulated for match in ends), default=0) / 2)
        pending, lasting = list(ends), set(ends)
        while pending:
            found = {match for match in self._matches_before(pending.pop()) if match.accumulated > floor} - lasting
            lasting |= found
            pending += found
        suspects = [match for match in self.matches.values() if match in lasting and match.own]
        first = next((match for match in suspects if match.own > self._tolerance), None)
        return first or max(suspects, key=lambda match: match.own, default=None)

    def stretches(self, match: Match) -> tuple[list[ir.Node], list[ir.Node]]:
        """Each model's ops since the tensors matched before, which were measured as one."""
        bounds = {found.reference for found in self.matches.values()}
        reference_nodes, _ = self._reference.flow.stretch(match.reference, bounds)
        other_nodes, _ = self._other.flow.stretch(match.other, self.matches)
        return reference_nodes, other_nodes

    def main_op(self, match: Match) -> ir.Node:
        """Of the reference's stretch. A matmul or convolution stands for the biases and scales folded into it."""
        nodes = self.stretches(match)[0]
        return next((node for node in reversed(nodes) if node.op_type in _LINEAR_OPS), nodes[-1])

    def save(self, match: Match, folder: Path) -> None:
        """Both stretches as models with one signature, and the reference's inputs to them."""
        others = self._inlets(str)
        names = (*(inlet.name for inlet in others.values()), *self._reference.feeds)
        own = {
            name: Inlet(name, array.dtype, array.shape, array.dtype)
            for name in names
            if (array := self._wanted[name]) is not None
        }
        others |= {name: replace(own[name], wanted=array.dtype) for name, array in self._other.feeds.items()}
        models = (
            expose(self._reference.flow.model, [match.reference], own),
            expose(self._other.flow.model, [match.other], others),
        )
        inlets = [own[name] for name in dict.fromkeys(str(v.name) for model in models for v in model.graph.inputs)]
        result = np.broadcast_to(np.zeros((), match.dtype), self._shapes[match.other])
        give_signature(models[0], inlets, match.reference, self._wanted[match.reference], match.row)
        give_signature(models[1], inlets, match.reference, result, None)
        for model, file in zip(models, EXCERPTS, strict=True):
            write_model(model, folder / file)
        write_npz(folder / INPUTS, ((inlet.name, [storable(self._wanted[inlet.name])[None]]) for inlet in inlets))


def _nearest_row(wanted: np.ndarray, got: np.ndarray) -> Row | None:
    """A slice that was moved up leaves one row of the tensors after it, under their old names."""
    if wanted.ndim != got.ndim or kind_of(got.dtype) != "f":
        return None
    axes = [axis for axis in range(got.ndim) if wanted.shape[axis] != got.shape[axis]]
    if len(axes) != 1 or got.shape[axes[0]] != 1 or not wanted.size:
        return None
    rows = np.moveaxis(wanted, axes[0], 0).reshape(wanted.shape[axes[0]], -1).astype(np.float64)
    with np.errstate(all="ignore"):  # by angle, so that a wrong scale still finds its row
        angles = rows @ got.astype(np.float64).ravel() / np.linalg.norm(rows, axis=1)
    return axes[0], int(np.argmax(np.nan_to_num(angles))), True


def _is_rescaled(wanted: np.ndarray, got: np.ndarray, error: float) -> bool | None:
    """Whether a line fitted along some axis, at each position of the other axes, explains most of `error`."""
    if kind_of(got.dtype) != "f" or not math.isfinite(error):
        return False
    x, y = wanted.astype(np.float64), got.astype(np.float64)
    axes = [axis for axis, length in enumerate(x.shape) if length >= 4]
    with np.errstate(all="ignore"):
        whole = np.square(y - x).sum()
        for axis in axes:
            dx, dy = x - x.mean(axis, keepdims=True), y - y.mean(axis, keepdims=True)
            gains = np.nan_to_num((dx * dy).sum(axis, keepdims=True) / (dx * dx).sum(axis, keepdims=True))
            if np.square(dy - gains * dx).sum() / (1 - 2 / x.shape[axis]) < whole / 9:
                return True
    return None if len(axes) < 2 else False
