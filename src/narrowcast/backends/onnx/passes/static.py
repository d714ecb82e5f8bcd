"""Fixing the free dimensions of a model's inputs, for a device that compiles for one shape."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.pipeline import run_passes
from narrowcast.quantization.network import Shapes
from narrowcast.quantization.passes import Pass


def fix_shapes(model: ir.Model, shapes: Shapes) -> None:
    """An output's dimension is fixed where it follows from the inputs'. Only the batch's name is trusted alone."""
    fixed = [value for value in model.graph.inputs if value.name in shapes]
    batches = {
        str(value.shape[0]): shapes[str(value.name)][0] for value in fixed if value.shape and _has_named_batch(value)
    }
    for value in fixed:
        _fix(value, shapes[str(value.name)])
    for output in filter(_has_named_batch, model.graph.outputs):
        assert output.shape is not None
        _fix(output, [batches.get(str(output.shape[0])), *[None] * (len(output.shape) - 1)])

    def infer(copy: ir.Model) -> None:
        facts = infer_shapes(copy)
        for output, twin in zip(model.graph.outputs, copy.graph.outputs, strict=True):
            dims = facts.dims(twin)
            if dims is not None and (output.shape is None or len(output.shape) == len(dims)):
                _fix(output, [size if isinstance(size, int) else None for size in dims])

    run_passes(model.clone(), [Pass("fix_shapes", infer)])


def _has_named_batch(value: ir.Value) -> bool:
    first = value.shape[0] if value.shape else None
    return isinstance(first, ir.SymbolicDim) and first.value not in (None, "?")


def _fix(value: ir.Value, sizes: Sequence[int | None]) -> None:
    given = [None] * len(sizes) if value.shape is None else value.shape
    value.shape = ir.Shape([old if new is None else new for old, new in zip(given, sizes, strict=True)])
