import json
from pathlib import Path

import onnxruntime
import pytest

from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.runtimes.ort.runner import OrtRunner

from graphs import mlp, mlp_feeds, saved


@pytest.mark.parametrize("observer", ["statistics", "absmax"])
def test_each_tensor_is_read_before_later_layers_run_so_that_it_can_be_freed(observer, tmp_path):
    sessions = []

    def profiled(file):
        options = onnxruntime.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        sessions.append(onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"]))
        return OrtRunner(sessions[-1])

    network = OnnxNetwork(saved(mlp(), tmp_path / "model.onnx"), tmp_path)
    if observer == "statistics":
        network.observe(mlp_feeds(1), 1, profiled)
    else:
        network.absmax(mlp_feeds(1), profiled)
    events = json.loads(Path(sessions[0].end_profiling()).read_text())
    ran = [event["args"]["op_name"] for event in events if event["cat"] == "Node"]
    steps = "".join("r" if op == "ReduceMax" else "m" if op.endswith(("MatMul", "Gemm")) else "" for op in ran)
    assert steps.count("m") >= 2 and steps.startswith("r") and "mm" not in steps
