"""TensorFlow models, which come in through tf2onnx."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from narrowcast.errors import InputError, brief

_OPSET = 18  # the newest that tf2onnx writes
_KERAS_FILES = (".keras", ".h5", ".hdf5")
_NO_RESULTS = ("Assert", "Const", "NoOp", "Placeholder")


def is_tensorflow(model: object) -> bool:
    """TensorFlow is not imported to find out."""
    if not isinstance(model, str | os.PathLike):
        return any(kind.__module__.startswith(("tensorflow", "keras", "tf_keras")) for kind in type(model).__mro__)
    path = Path(model)
    if path.suffix == ".pb" and path.is_file():
        with suppress(DecodeError):
            return not onnx.load(path, format="protobuf", load_external_data=False).graph.output
        return True
    return (path / "saved_model.pb").is_file() or (path.suffix in _KERAS_FILES and path.is_file())


def to_onnx(model: Any, inputs: Sequence[str], outputs: Sequence[str], scratch: Path) -> onnx.ModelProto:
    """Without `inputs` and `outputs`, those of the model's signature serve, or else the two ends of its graph."""
    if not all(map(importlib.util.find_spec, ("tensorflow", "tf2onnx"))):
        raise InputError(
            "A TensorFlow model is converted to ONNX with tf2onnx. Install narrowcast's [tensorflow] extra."
        )
    tf, tf2onnx = map(importlib.import_module, ("tensorflow", "tf2onnx"))
    inputs, outputs = ([name if ":" in name else f"{name}:0" for name in names] for names in (inputs, outputs))
    try:
        graph, inputs, outputs, names = _freeze(tf, tf2onnx, model, inputs, outputs, scratch)
        # A loader names its arrays as the model's author did, with no tensor's number.
        names = {tensor: names.get(tensor, tensor.removesuffix(":0")) for tensor in (*inputs, *outputs)}
        proto: onnx.ModelProto = tf2onnx.convert.from_graph_def(
            graph, input_names=inputs, output_names=outputs, tensors_to_rename=names, opset=_OPSET
        )[0]
    except Exception as error:  # neither library has a base class for its errors
        raise InputError(f"The TensorFlow model cannot be converted to ONNX: {brief(error)}") from error
    # tf2onnx only logs an op that it does not know, and leaves it in the graph.
    if left := {node.op_type for node in proto.graph.node if not node.domain and not onnx.defs.has(node.op_type)}:
        raise InputError(f"tf2onnx cannot convert these ops: {', '.join(sorted(left))}. Export the model without them.")
    return proto


def _freeze(
    tf: Any, tf2onnx: Any, model: Any, inputs: list[str], outputs: list[str], scratch: Path
) -> tuple[Any, list[str], list[str], dict[str, str]]:
    """A GraphDef without variables, its inputs and outputs, and the signature's names for those."""
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if path and path.is_file() and path.name != "saved_model.pb":
        if path.suffix == ".pb":
            model = tf.compat.v1.GraphDef.FromString(path.read_bytes())
        else:
            model = tf.keras.models.load_model(path, compile=False)
        path = None
    if isinstance(model, tf.Graph):
        model = model.as_graph_def()
    if isinstance(model, tf.compat.v1.GraphDef):
        read = {name.lstrip("^").partition(":")[0] for node in model.node for name in node.input}
        fed = [f"{node.name}:0" for node in model.node if node.op == "Placeholder" and node.name in read]
        ends = [f"{node.name}:0" for node in model.node if node.name not in read and node.op not in _NO_RESULTS]
        return model, inputs or fed, outputs or ends, {}
    order: list[str] = []
    if path is None and isinstance(model, tf.keras.Model):
        order = [tensor.name for tensor in getattr(model, "inputs", None) or ()]
        model.export(str(path := scratch / "saved"), verbose=False)
    elif path is None:
        tf.saved_model.save(model, str(path := scratch / "saved"), signatures=getattr(model, "signatures", None))
    folder = path if path.is_dir() else path.parent
    graph, fed, ends, names = tf2onnx.tf_loader.from_saved_model(
        str(folder), inputs or None, outputs or None, return_tensors_to_rename=True
    )
    # A signature keeps no order. A loader gives a Keras model's inputs in the model's own, and any others by name.
    by_name = {names.get(tensor, tensor): tensor for tensor in fed}
    fed = inputs or [by_name[name] for name in (order if set(order) == set(by_name) else sorted(by_name))]
    return graph, fed, ends, names
