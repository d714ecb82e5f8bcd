"""Where a model keeps its batch, and whether each row's outputs depend on that row alone."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import attribute, constant, is_op, operand
from narrowcast.data.feeds import Feeds
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError
from narrowcast.runtimes.runner import Runner
from narrowcast.tools.deploy.batching import Axes, can_stack, count_rows, stack, take_rows
from narrowcast.tools.verify.agreement import tensor_error

_TRIED_ROWS = 3
_FIX = "Leave out micro_batch_size, and each call runs whole."


@dataclass(frozen=True)
class Batch:
    axes: Axes
    """Of the inputs."""
    fixed: int | None
    """Its size, if the model takes no other."""

    @classmethod
    def of(cls, inputs: Sequence[TensorSpec], micro_batch_size: int) -> Batch:
        if unknown := [spec for spec in inputs if spec.shape is None]:
            raise InputError(
                f"The model does not state the shape of {unknown[0].name!r}, so it cannot be split. {_FIX}"
            )
        shapes = {spec.name: spec.shape for spec in inputs if spec.shape}
        if not shapes:
            raise InputError(f"The model has no input with a batch. {_FIX}")
        free = [size for shape in shapes.values() for size in shape if isinstance(size, str)]
        named = [label for label in free if "batch" in label.lower()]
        leading = [shape[0] for shape in shapes.values() if isinstance(shape[0], str)]
        label = [*named, *leading, next(iter(shapes.values()))[0]][0]
        if isinstance(label, int):
            if label != micro_batch_size:
                raise InputError(
                    f"micro_batch_size is {micro_batch_size}, but the batch of {next(iter(shapes))!r} is fixed at "
                    f"{label}. Give {label}, or export the model with a free batch."
                )
            return cls({name: 0 for name, shape in shapes.items() if shape[0] == label}, label)
        # A state is [layers, batch, width], even where its batch has no name.
        axes = {name: 1 for name, shape in shapes.items() if len(shape) == 3 and shape[1] == "?"}
        inner = {size for shape in shapes.values() if shape[0] == label for size in shape[1:]} - {"?"}
        axes |= {name: 0 for name, shape in shapes.items() if isinstance(shape[0], str) and shape[0] not in inner}
        return cls(axes | {name: s.index(label) for name, s in shapes.items() if label in s and label != "?"}, None)

    def rows_like(self, typical: Feeds, others: Iterable[Feeds]) -> dict[str, np.ndarray]:
        """Enough rows for the check, from `typical` and from those of `others` that have its shape."""
        found = [typical]
        for feeds in others:
            feeds = {name: feeds[name] if name in self.axes else x for name, x in typical.items()}
            if sum(count_rows(each, self.axes) for each in found) >= 2 * (self.fixed or _TRIED_ROWS):
                break
            is_new = not any(all(np.array_equal(x, seen[name]) for name, x in feeds.items()) for seen in found)
            if is_new and can_stack(typical, feeds, self.axes):
                found.append(feeds)
        return stack(found, self.axes)

    def make_ragged(self, rows: Feeds) -> dict[str, np.ndarray] | None:
        """`rows` at different lengths, where their masks or lengths are all alike and so would hide any mixing."""
        changed = {}
        for name, array in rows.items():
            if self.axes.get(name) != 0 or array.dtype.kind not in "biuf" or np.unique(array).size != 1:
                continue
            cut, first = np.arange(len(array)), array.flat[0]
            if array.ndim == 1 and array.dtype.kind in "iu" and "len" in name.lower() and first > 1:
                changed[name] = (first - cut % first).astype(array.dtype)
            elif array.ndim == 2 and "mask" in name.lower() and (width := array.shape[1]) > 1:
                is_tail = np.arange(width) >= width - cut[:, None] % width
                changed[name] = np.where(is_tail, not first, array).astype(array.dtype)
        return {**rows, **changed} if changed else None

    def fill(self, rows: Feeds, order: Iterable[int]) -> dict[str, np.ndarray]:
        return take_rows(rows, self.axes, np.fromiter(order, int) % count_rows(rows, self.axes))


def refuse_reduced_batch(model: ir.Model, batch: Batch) -> None:
    """No sample need show it: the longest of several lengths is the same where all are equal."""
    facts = infer_shapes(model)
    given = {str(value.name): facts.dims(value) or [] for value in model.graph.inputs}
    sizes = {size for name, axis in batch.axes.items() if isinstance(size := given[name][axis], str)}
    for node in model.graph:
        if not node.domain and (node.op_type.startswith("Reduce") or is_op(node, "CumSum")):
            dims, axes = facts.dims(node.inputs[0]) or [], attribute(node, "axes")
            if operand(node, 1) and (axes := constant(node.inputs[1])) is None:
                continue
            chosen = np.ravel([] if axes is None else axes).tolist()
            every = [] if attribute(node, "noop_with_empty_axes") else range(len(dims))
            if dims and any(dims[axis] in sizes for axis in chosen or every):
                raise InputError(
                    f"The model mixes rows: its {node.op_type} {node.name!r} runs across the batch. {_FIX}"
                )


def output_axes(
    runner: Runner, names: Sequence[str], batch: Batch, rows: Feeds, noise: float, rounding: float
) -> dict[str, int]:
    """Runs rows among other rows, in other places and alone, and refuses a model whose answers then change.

    Among other rows they may change by `noise`. Elsewhere other kernels may run, so they may change by `rounding`.
    """

    def run(order: Iterable[int]) -> dict[str, np.ndarray]:
        return dict(zip(names, runner(batch.fill(rows, order)), strict=True))

    count = batch.fixed or _TRIED_ROWS
    own, others = list(range(count)), list(range(count, 2 * count))
    together = run(own)
    axes = _batch_axes(together, None if batch.fixed else run([0]), count)
    trials = [([0, *others[1:]], noise), ([*others[:-1], count - 1], noise), ([*own[1:], 0], rounding)]
    for order, limit in trials if batch.fixed else [*trials, ([1], rounding)]:
        places = [place for place, row in enumerate(order) if row < count]
        got = take_rows(run(order), axes, places)
        for name, wanted in take_rows(together, axes, [order[place] for place in places]).items():
            if wanted.shape != got[name].shape or tensor_error(wanted, got[name]) > limit:
                raise InputError(f"The model mixes rows: {name!r} changes with the rest of the batch. {_FIX}")
    return axes


def _batch_axes(several: Mapping[str, object], one: Mapping[str, np.ndarray] | None, count: int) -> dict[str, int]:
    axes = {}
    for name, array in several.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"The output {name!r} is not a tensor, so micro-batches cannot be joined. {_FIX}")
        single = (1, *array.shape[1:]) if one is None else one[name].shape
        for axis, size in enumerate(array.shape):
            if size == count and single == (*array.shape[:axis], 1, *array.shape[axis + 1 :]):
                axes[name] = axis
                break
        else:
            raise InputError(
                f"The model mixes rows: {name!r} has the shape {list(array.shape)} for a batch of {count}, and not "
                f"one row for each. {_FIX}"
            )
    return axes
