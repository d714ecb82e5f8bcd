"""A fixed piece of work that is timed between a model's runs, and shows how fast the machine was just then."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx

from narrowcast.data.feeds import Feeds
from narrowcast.runtimes.registry import find_target
from narrowcast.runtimes.workers.remote import Launch

_REVISION = 1  # times of two different controls cannot be compared, so any change to the work needs a new one
_TARGET = "ort-cpu"
# Rows, width and layers. Neighbours slow a machine through its cores and through its memory, so the first chain stays
# in the caches and the second streams its weights.
_CHAINS = ((128, 256, 12), (32, 512, 12))


@dataclass(frozen=True)
class Control:
    file: Path
    feeds: Feeds

    @classmethod
    def write(cls, file: Path) -> Control:
        random, make = np.random.default_rng(0), onnx.helper
        nodes, weights, inputs, outputs, feeds = [], [], [], [], {}
        for chain, (rows, width, layers) in enumerate(_CHAINS):
            feeds[tensor := f"x{chain}"] = random.standard_normal((rows, width), np.float32)
            inputs.append(make.make_tensor_value_info(tensor, onnx.TensorProto.FLOAT, (rows, width)))
            for name in (f"{chain}_{layer}" for layer in range(layers)):
                values = random.standard_normal((width, width), np.float32) / np.float32(width**0.5)
                weights.append(onnx.numpy_helper.from_array(values, f"w{name}"))
                nodes.append(make.make_node("MatMul", [tensor, f"w{name}"], [f"m{name}"]))
                nodes.append(make.make_node("Tanh", [f"m{name}"], [tensor := f"t{name}"]))
            outputs.append(make.make_tensor_value_info(tensor, onnx.TensorProto.FLOAT, (rows, width)))
        graph = make.make_graph(nodes, "control", inputs, outputs, weights)
        onnx.save(make.make_model(graph, ir_version=9, opset_imports=[make.make_opsetid("", 18)]), file)
        return cls(file, feeds)

    @staticmethod
    def name() -> str:
        """It names the runtime's version, or a runtime that got slower would pass for a slower machine."""
        return f"{_REVISION} on {_TARGET} {find_target(_TARGET).runtime.version()}"

    def launch(self, threads: int | None) -> Launch:
        return Launch(find_target(_TARGET), self.file, {}, threads)
