"""The checks that OpenVINO leaves out. Without them it answers, wrongly, where ONNX says to fail or to be exact."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from narrowcast.data.feeds import Feeds

EXACT_INTEGERS = 2**24
"""It holds integers in 32 bits, and multiplies and divides them in f32."""

Ranges = Mapping[str, tuple[int, int, str]]
"""For an input: its least value, its greatest, and why."""

_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Transpose", "Convert", "Identity")


def integer_ranges(model: Any) -> Ranges:
    ranges: dict[str, tuple[int, int, str]] = {}
    for port in model.inputs:
        if not port.element_type.is_integral_number():
            continue
        if rows := min(_table_rows(port), default=0):  # it would look up zeros
            limits = -rows, rows - 1, f"the model's table has {rows} rows"
        elif port.element_type.bitwidth < 32 or _is_only_made_a_float(port):
            continue
        else:
            limits = -EXACT_INTEGERS, EXACT_INTEGERS, "OpenVINO's integers are exact only up to 2^24. Use ort-cpu"
        ranges |= dict.fromkeys(port.names, limits)
    return ranges


def check_ranges(feeds: Feeds, ranges: Ranges) -> None:
    for name, (least, greatest, reason) in ranges.items():
        if name in feeds and (array := np.asarray(feeds[name])).size and array.dtype.kind in "iuf":
            for extreme in (array.min().item(), array.max().item()):
                if not least <= extreme <= greatest:
                    raise ValueError(f"{name!r} holds {extreme}, and {reason}.")


def _is_only_made_a_float(port: Any) -> bool:
    """Then it is converted as it is handed in, at its full width."""
    readers = [use.get_node() for use in port.get_target_inputs()]
    return len(readers) == 1 and readers[0].get_type_name() == "Convert" and readers[0].get_element_type().is_real()


def _table_rows(port: Any) -> Iterator[int]:
    for use in port.get_target_inputs():
        node, kind = use.get_node(), use.get_node().get_type_name()
        if kind in _RESHAPES and use.get_index() == 0 and node.get_element_type().bitwidth >= 32:
            yield from _table_rows(node.output(0))
        elif kind == "Gather" and use.get_index() == 1:
            shape, axis = node.input(0).get_partial_shape(), node.input_value(2).get_node()
            if axis.get_type_name() == "Constant" and shape.rank.is_static:
                rows = shape[axis.get_data().item() % len(shape)]
                if rows.is_static:
                    yield rows.get_length()


def check_widths(model: Any) -> None:
    """Make a MatMul fail on rows of the wrong width, which its kernel would read as if they had the right one.

    Only for the first on each path: past it the weights set the widths, and a Reshape might hinder a fusion.
    """
    import openvino.opset13 as ops

    if not model.is_dynamic():
        return
    waiting, seen = [port for port in model.inputs if port.element_type.is_real()], set()
    while waiting:
        for use in waiting.pop().get_target_inputs():
            node = use.get_node()
            if node.get_type_name() == "MatMul":
                if use.get_index() == 0 and (shape := _expected_shape(node)):
                    checked = ops.reshape(use.get_source_output(), np.array(shape), special_zero=True)
                    use.replace_source_output(checked.output(0))
            elif node.get_type_name() != "ShapeOf" and node.get_instance_id() not in seen:
                seen.add(node.get_instance_id())
                waiting += node.outputs()


def _expected_shape(matmul: Any) -> list[int] | None:
    """Of its first operand, with 0 for any size. None if the width is fixed already, or the second's is not."""
    rows, weights = (matmul.input(index).get_partial_shape() for index in (0, 1))
    if rows.rank.is_dynamic or weights.is_dynamic or len(weights) != 2:
        return None
    transposed = matmul.get_attributes()
    axis = len(rows) - 2 if transposed["transpose_a"] and len(rows) > 1 else len(rows) - 1
    width = weights[1 if transposed["transpose_b"] else 0].get_length()
    return None if rows[axis].is_static else [width if place == axis else 0 for place in range(len(rows))]
