"""The shape of every tensor, for one micro-batch."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from narrowcast.backends.onnx.analysis.names import fixed_values
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.editing import Editor
from narrowcast.data.feeds import Feeds
from narrowcast.runtimes.runner import Runner
from narrowcast.tools.verify.extract import expose, tensors_of

Sizes = dict[str, tuple[int, ...]]


def observe_sizes(model: ir.Model, feeds: Feeds, open_model: Callable[[ir.Model], Runner]) -> Sizes:
    """Inference gives most. The rest, such as those after a custom op, are read from one run."""
    model = model.clone()
    for value in model.graph.inputs:
        value.shape = ir.Shape(feeds[str(value.name)].shape)
    facts, fixed, editor = infer_shapes(model), fixed_values(model), Editor(model)
    sizes: Sizes = {}
    unknown: dict[str, ir.Value] = {}
    for name, value in tensors_of(model).items():
        dims = facts.dims(value)
        if dims is not None and all(isinstance(size, int) for size in dims):
            sizes[name] = tuple(map(int, dims))
        elif isinstance(value.type, ir.TensorType) and value not in fixed:
            unknown[name] = value
    if unknown:
        for value in model.graph.outputs:
            value.shape = None
        observers = [editor.op("Shape", f"{name}_shape", value) for name, value in unknown.items()]
        for observer in observers:
            observer.dtype = ir.DataType.INT64
        model = expose(model, [str(observer.name) for observer in observers])
        shapes = open_model(model)({str(value.name): feeds[str(value.name)] for value in model.graph.inputs})
        sizes |= {name: tuple(shape.tolist()) for name, shape in zip(unknown, shapes, strict=True)}
    return sizes
