"""Converting a small model, and running the result with arithmetic that really is narrow."""

import onnx
from onnx.reference import ReferenceEvaluator

from narrowcast.api.convert import convert
from narrowcast.runtimes.registry import TARGETS

from in_process import run_workers_here

F32, F16, BF16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16


def converter(tmp_path, monkeypatch):
    """A fixture that returns the checked model, and leaves the account in its `report`.

    For speed, only ONNX Runtime or the named target opens the file, and in this process.
    """

    def call(model, dt, data=None, **options):
        call.file = tmp_path / "converted.onnx"
        call.report = convert(model, dt, call.file, data, **options)
        onnx.checker.check_model(call.file, full_check=True)
        return onnx.load(call.file)

    run_workers_here(monkeypatch)
    monkeypatch.setattr("narrowcast.models.model.cpu_targets", lambda *_: [TARGETS["ort-cpu"]])
    return call


def run_narrow(model, feeds):
    """CPU runtimes widen most f16 ops, which would hide an overflow."""
    return ReferenceEvaluator(model).run(None, feeds)


def graphs_of(graph):
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs_of(attribute.g)


def nodes_of(model):
    return [node for graph in graphs_of(model.graph) for node in graph.node]


def weight_types(model):
    return {weight.name: weight.data_type for graph in graphs_of(model.graph) for weight in graph.initializer}


def result_types(model):
    """The type of each node's first result, as ONNX's own inference finds it."""
    inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True)
    values = [value for graph in graphs_of(inferred.graph) for value in (*graph.value_info, *graph.output)]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    return {node.name: types.get(node.output[0]) for node in nodes_of(model)}


def chained_casts(model):
    casts = [node for node in nodes_of(model) if node.op_type == "Cast"]
    return {node.output[0] for node in casts} & {node.input[0] for node in casts}


def quantized(model):
    """The products whose weights come from integers."""
    real = {node.output[0] for node in nodes_of(model) if node.op_type == "DequantizeLinear"}
    return {n.name for n in nodes_of(model) if n.op_type in ("MatMul", "Gemm", "Conv") and n.input[1] in real}
