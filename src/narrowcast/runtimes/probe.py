"""Finding out, by running a small model, whether a runtime's int8 kernels saturate and whether its device starts."""

from __future__ import annotations

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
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
# Rows and inputs. One row has a kernel of its own, and so have the inputs that are left over from whole blocks.
_PAIRED_SHAPES = ((64, 64), (1, 64), (5, 55))
_PAIRED_MATMUL = """
    quantized{0} = QuantizeLinear(rows{0}, one, zero)
    real{0} = DequantizeLinear(quantized{0}, one, zero)
    weights{0} = DequantizeLinear<axis = 1>(matrix{0}, ones, zeros{0})
    sums{0} = MatMul(real{0}, weights{0})
    rounded{0} = QuantizeLinear(sums{0}, step, zero)
    product{0} = DequantizeLinear(rounded{0}, step, zero)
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
    feeds = {"image": np.full((1, _WIDTH, 8, 8), 255, np.float32), "rows": np.full((1, 64, _WIDTH), 255, np.float32)}
    outputs = open_runner(_save(model, weights, folder))(feeds)
    # Saturation halves the sum; the output's own rounding moves it by under 1%.
    return all(np.allclose(output, _WIDTH * 255 * 127, rtol=0.02) for output in outputs)


def pairs_neighbours(open_runner: Callable[[Path], Runner], folder: Path) -> bool:
    """Whether MatMuls are exact on weights in the format `pairs`.

    Each pair is 127 and 1 in a random order, so a kernel that adds any other two products saturates in some column.
    """
    random, cases = np.random.default_rng(0), range(len(_PAIRED_SHAPES))
    weights: dict[str, np.ndarray] = {"ones": np.ones(_WIDTH, np.float32)}
    feeds = {f"rows{case}": np.full((1, *shape), 255, np.float32) for case, shape in enumerate(_PAIRED_SHAPES)}
    for case, (_, inputs) in enumerate(_PAIRED_SHAPES):
        first = random.choice([1, 127], (inputs, _WIDTH))
        weights[f"matrix{case}"] = np.stack([first, 128 - first], axis=1).reshape(-1, _WIDTH)[:inputs].astype(np.int8)
        weights[f"zeros{case}"] = np.zeros(_WIDTH, np.int8)
    sources = ", ".join(f"float{list(rows.shape)} {name}" for name, rows in feeds.items())
    results = ", ".join(f"float[1, {rows}, {_WIDTH}] product{case}" for case, (rows, _) in enumerate(_PAIRED_SHAPES))
    nodes = "".join(map(_PAIRED_MATMUL.format, cases))
    model = onnx.parser.parse_model(
        f'<ir_version: 9, opset_import: ["" : 20]> probe ({sources}) => ({results})'
        f"<float one = {{1}}, float step = {{8192}}, uint8 zero = {{0}}> {{{nodes}}}"
    )
    outputs = open_runner(_save(model, weights, folder))(feeds)
    # One saturated pair takes four steps from a sum.
    sums = [255 * weights[f"matrix{case}"].sum(axis=0) for case in cases]
    return all(np.allclose(output, wanted, rtol=0, atol=8192) for output, wanted in zip(outputs, sums, strict=True))


def _save(model: onnx.ModelProto, weights: Mapping[str, np.ndarray], folder: Path) -> Path:
    model.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in weights.items())
    onnx.save(model, file := folder / "probe.onnx")
    return file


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
