"""Finding out whether a runtime's int8 kernels saturate on this CPU, by running the worst case."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx

from narrowcast.targets.runner import Runner

_WIDTH = 64
# Both layers end in Q/DQ, since without it a runtime may run them in float and hide what its integer kernels do.
_MODEL = """
<ir_version: 9, opset_import: ["" : 20]>
probe (float[1, 64, 8, 8] image, float[1, 64, 64] rows) => (float[1, 64, 8, 8] convolved, float[1, 64, 64] product)
<float one = {1}, float step = {16384}, uint8 zero = {0}>
{
    image_codes = QuantizeLinear(image, one, zero)
    image_real = DequantizeLinear(image_codes, one, zero)
    filters_real = DequantizeLinear<axis = 0>(filters, ones, filter_zeros)
    convolved_real = Conv(image_real, filters_real)
    convolved_codes = QuantizeLinear(convolved_real, step, zero)
    convolved = DequantizeLinear(convolved_codes, step, zero)
    rows_codes = QuantizeLinear(rows, one, zero)
    rows_real = DequantizeLinear(rows_codes, one, zero)
    matrix_real = DequantizeLinear<axis = 1>(matrix, ones, matrix_zeros)
    product_real = MatMul(rows_real, matrix_real)
    product_codes = QuantizeLinear(product_real, step, zero)
    product = DequantizeLinear(product_codes, step, zero)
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
