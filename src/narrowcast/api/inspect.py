"""What is in a model, and what can run here."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError, TrialError
from narrowcast.models.model import open_model
from narrowcast.report.summary import describe_host
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.registry import TARGETS
from narrowcast.search.recipes import list_recipes


def inspect(model: str) -> dict[str, Any]:
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:  # Windows keeps a file that is mapped
        return _contents(open_model(model, Context(Path(scratch))).network, model)


def _contents(network: OnnxNetwork, model: str) -> dict[str, Any]:
    try:
        layers = network.layers()
    except TrialError as error:
        raise InputError(f"{model} is not a valid model: {error} Check it with onnx.checker.") from error
    return {
        "opset": network.opset,
        "size_bytes": network.size(network.source),
        "inputs": [_spec_json(spec) for spec in network.inputs],
        "outputs": [_spec_json(spec) for spec in network.outputs],
        "ops": dict(Counter(network.op_types).most_common()),
        "layers": [
            {
                "name": layer.name,
                "kind": layer.type.name,
                "weights": layer.weights,
                "activations": dict(layer.activations),
            }
            for layer in layers
        ],
        "nodes": [
            {"name": op.name, "op": op.op, "inputs": [*filter(None, op.inputs)], "outputs": [*filter(None, op.outputs)]}
            for op in network.ops
        ],
    }


def _spec_json(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "type": str(spec.dtype), "shape": None if spec.shape is None else list(spec.shape)}


def targets() -> dict[str, Any]:
    host = describe_host([target for target in TARGETS.values() if not target.runtime.absence()])
    for name, target in TARGETS.items():
        if reason := target.runtime.absence():
            host.targets[name] = {"available": False, "reason": reason}
        else:
            families = dict.fromkeys(recipe.family for recipe in list_recipes(target, portable=False))
            host.targets[name] |= {"available": True, "recipes": list(families)}
        host.targets[name]["stand_in"] = target.capabilities.stand_in
    return host.model_dump()
