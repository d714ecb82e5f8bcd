"""Finding out, by running a small model, whether a runtime's int8 kernels saturate and whether its device starts."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnx

from narrowcast.runtimes.runner import Runner

_ONE_OP = '<ir_version: 9, opset_import: ["" : 20]> probe (float[1, 8] x) => (float[1, 8] y) { y = Relu(x) }'
_START_SECONDS = 120
_MISSING_LIBRARY = re.compile(r'(\S+): cannot open shared object|depends on "([^"]+)" which is missing')
_WIDTH = 64
# Both layers end in Q/DQ, since without it a runtime may run them in float and hide what its integer kernels do.
_MODEL = """
<ir_version: 9, opset_import: ["" : 20]>
probe (float[1, 64, 8, 8] image, float[1, 64, 64] rows) => (float[1, 64, 8, 8] convolved, float[1, 64, 64] product)
<float one = {1}, float step = {16384}, uint8 zero = {0}>
{
    image_quantized = QuantizeLinear(image, one, zero)
    image_real = DequantizeLinear(image_quantized, one, zero)
    filters_real = DequantizeLinear<axis = 0>(filters, ones, filter_zeros)
    convolved_real = Conv(image_real, filters_real)
    convolved_quantized = QuantizeLinear(convolved_real, step, zero)
    convolved = DequantizeLinear(convolved_quantized, step, zero)
    rows_quantized = QuantizeLinear(rows, one, zero)
    rows_real = DequantizeLinear(rows_quantized, one, zero)
    matrix_real = DequantizeLinear<axis = 1>(matrix, ones, matrix_zeros)
    product_real = MatMul(rows_real, matrix_real)
    product_quantized = QuantizeLinear(product_real, step, zero)
    product = DequantizeLinear(product_quantized, step, zero)
}
"""


def sums_exactly(open_runner: Callable[[Path], Runner], folder: Path) -> bool:
    model = onnx.parser.parse_model(_MODEL)
    weights: dict[str, np.ndarray] = {
        "filters": np.full((_WIDTH, _WIDTH, 1, 1), 127, np.int8),
        "matrix": np.full((_WIDTH, _WIDTH), 127, np.int8),
        "ones": np.ones(_WIDTH, np.float32),
        # One each, as ONNX Runtime's safe mode fails on a shared zero point.
        "filter_zeros": np.zeros(_WIDTH, np.int8),
        "matrix_zeros": np.zeros(_WIDTH, np.int8),
    }
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, folder / "probe.onnx")
    feeds = {"image": np.full((1, _WIDTH, 8, 8), 255, np.float32), "rows": np.full((1, 64, _WIDTH), 255, np.float32)}
    outputs = open_runner(folder / "probe.onnx")(feeds)
    # Saturation halves the sum; the output's own rounding moves it by under 1%.
    return all(np.allclose(output, _WIDTH * 255 * 127, rtol=0.02) for output in outputs)


def start_failure(code_for: Callable[[str], Sequence[str]]) -> str | None:
    """Why this code cannot run a one-op model. It has a process of its own, as a driver may crash, hang or shout."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(onnx.parser.parse_model(_ONE_OP), file := Path(folder) / "probe.onnx")
        script = "\n".join(["import numpy", "feeds = {'x': numpy.ones((1, 8), 'float32')}", *code_for(str(file))])
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
        try:
            command = [sys.executable, "-P", "-c", script]
            done = subprocess.run(command, capture_output=True, env=environment, timeout=_START_SECONDS, check=False)
        except subprocess.TimeoutExpired:
            return f"the device did not answer in {_START_SECONDS} s"
    if not done.returncode:
        return None
    log = done.stderr.decode(errors="replace").replace("\0", "").strip()
    if library := _MISSING_LIBRARY.search(log):
        return f"the library {library[1] or library[2]} was not found"
    last = log.rpartition("\n")[2].partition("Error: ")[2]
    return last[-200:].strip(" .") or f"the runtime crashed as it started (exit status {done.returncode})"
