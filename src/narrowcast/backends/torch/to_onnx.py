"""A captured module as an ONNX file."""

from __future__ import annotations

import re
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from narrowcast.backends.onnx.editing import Editor
from narrowcast.backends.onnx.io.files import write_model
from narrowcast.backends.onnx.passes.opset import OPSET
from narrowcast.backends.torch.calls import Calls
from narrowcast.backends.torch.capture import Captured, dimension_names
from narrowcast.backends.torch.setup import free_recurrence, silence_warnings
from narrowcast.errors import InputError, brief

_INSTEAD = 'To stay in PyTorch, give targets="torch-cpu".'
_ANY_SIZE = 2**24  # the largest that every runtime holds exactly


def write_onnx(captured: Captured, file: Path) -> None:
    """Checked against the module itself, since from here on the file is the reference."""
    import onnxruntime

    inputs, outputs = ([port.name for port in ports] for ports in (captured.calls.inputs, captured.calls.outputs))
    try:
        with silence_warnings(), free_recurrence():
            settings = {"input_names": inputs, "output_names": outputs, "opset_version": OPSET, "verbose": False}
            model = torch.onnx.export(captured.program, dynamo=True, **settings).model
    except Exception as error:  # the exporter lets through its libraries' errors
        raise InputError(f"The module cannot be exported to ONNX: {brief(root_cause(error))} {_INSTEAD}") from error
    tidy_export(model, dimension_names(captured.program, captured.calls))
    for name in captured.branching:
        _refuse_sizes_outside(model, captured.calls, name)
    write_model(model, file)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        captured.check(
            lambda given: session.run(None, {n: x.numpy() for n, x in zip(inputs, given, strict=True)}), "It"
        )
    except Exception as error:  # the runtime's errors share no base class
        raise InputError(f"The module's ONNX export is unusable. {brief(error)} {_INSTEAD}") from error


def _refuse_sizes_outside(model: ir.Model, calls: Calls, dimension: str) -> None:
    """ONNX has no assertion, so an input is reshaped to the nearest size in range, which fails for any other."""
    place = next(place for place, port in enumerate(calls.inputs) if dimension in port.shape)
    (least, most), given, editor = calls.ranges[dimension], model.graph.inputs[place], Editor(model)
    name, uses = f"{dimension}_must_be_{least}_to_{most or 'any'}", list(given.uses())
    limited = np.array([size == dimension for size in calls.inputs[place].shape])
    shape = editor.op("Shape", name, given)
    for op, limit, free in (("Max", least, 0), ("Min", most, _ANY_SIZE)):
        shape = editor.op(op, name, shape, editor.integers(name, np.where(limited, limit or free, free).tolist()))
    checked = editor.op("Reshape", name, given, shape)
    for use in uses:
        use.node.replace_input_with(use.idx, checked)
    model.graph.sort()


def root_cause(error: BaseException) -> BaseException:
    return root_cause(error.__cause__) if error.__cause__ else error


def tidy_export(model: ir.Model, names: dict[str, str]) -> None:
    """The exporter's notes hold paths of the user's machine, and differ from run to run."""
    model.graph.metadata_props.clear()
    for node in model.graph.all_nodes():
        stack = re.findall(r"'model\.([^']*)'", node.metadata_props.get("pkg.torch.onnx.name_scopes", ""))
        node.name = f"{stack[-1]}/{node.name}" if stack else node.name
        node.metadata_props.clear()
    for value in (*model.graph.inputs, *(value for node in model.graph.all_nodes() for value in node.outputs)):
        if value.shape is not None:
            value.shape = ir.Shape(_rename(dim, names) for dim in value.shape)


def _rename(dim: int | ir.SymbolicDim, names: dict[str, str]) -> int | str | None:
    """The exporter leaves a size that turned out to be fixed as a symbol, such as "32"."""
    if isinstance(dim, int) or dim.value is None:
        return dim if isinstance(dim, int) else None
    text = re.sub(r"\w+", lambda m: names.get(m[0], m[0]), str(dim.value))
    return int(text) if text.isdigit() else text
