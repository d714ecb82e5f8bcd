"""Reading a graph file."""

from __future__ import annotations

import json
import math
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, StrictInt, TypeAdapter, ValidationError, model_validator

from narrowcast.data.readers.reading import read_utf8
from narrowcast.errors import InputError, brief
from narrowcast.tools.onednn.case import Case, Op, Tensor
from narrowcast.tools.onednn.dtypes import NUMPY
from narrowcast.tools.onednn.kinds import FPMATH_MODES, PROPERTIES

_Id = Annotated[StrictInt, Field(ge=0)]
_VALUES: dict[str, TypeAdapter[Any]] = {
    "string": TypeAdapter(str),
    "bool": TypeAdapter(bool),
    "s64": TypeAdapter(int),
    "s64[]": TypeAdapter(list[int]),
    "f32": TypeAdapter(float),
    "f32[]": TypeAdapter(list[float]),
}


class _Attribute(BaseModel):
    type: Literal[*_VALUES]  # type: ignore[valid-type]
    value: Any

    @model_validator(mode="after")
    def _typed(self) -> Self:
        self.value = _VALUES[self.type].validate_python(self.value)
        return self


class _Tensor(BaseModel):
    id: _Id
    dtype: Literal[*NUMPY]  # type: ignore[valid-type]
    shape: list[StrictInt]
    stride: list[StrictInt] = []
    layout_type: Literal["strided", "any", "undef"] = "undef"
    property_type: Literal[*PROPERTIES] = "undef"  # type: ignore[valid-type]


class _Op(BaseModel):
    id: _Id
    kind: str
    attrs: dict[str, _Attribute] | None = None
    inputs: list[_Tensor]
    outputs: list[_Tensor]


class _File(BaseModel):
    graph: Annotated[list[_Op], Field(min_length=1)]
    fpmath_mode: Literal[*FPMATH_MODES] = "strict"  # type: ignore[valid-type]
    fpmath_mode_apply_to_int: bool = False
    output_ports: list[int] = []


def read_case(path: Path) -> Case:
    file = _parse(path)
    ops: dict[int, Op] = {}
    tensors: dict[int, Tensor] = {}
    producers: dict[int, int] = {}
    for place, op in enumerate(file.graph):
        where = f"{path}, at graph[{place}]"
        if op.id in ops:
            raise InputError(f"{where}: the op id {op.id} is used twice. Give each op its own.")
        ops[op.id] = Op(op.id, op.kind, _attributes(op), [t.id for t in op.inputs], [t.id for t in op.outputs])
        for output in op.outputs:
            if output.id in producers:
                raise InputError(f"{where}: tensor {output.id} is already an output of op {producers[output.id]}.")
            producers[output.id] = op.id
        for use in (*op.inputs, *op.outputs):
            tensor = tensors.setdefault(use.id, Tensor(use.dtype, None, use.property_type))
            if tensor.dtype != use.dtype:
                raise InputError(f"{where}: tensor {use.id} is {use.dtype} here, and {tensor.dtype} before.")
            if tensor.shape is None and min(use.shape, default=0) >= 0:
                tensor.shape = tuple(use.shape)
    sources = {op.id: [producers[tensor] for tensor in op.inputs if tensor in producers] for op in ops.values()}
    try:
        order = list(TopologicalSorter(sources).static_order())
    except CycleError as error:
        raise InputError(f"{path} has a cycle, through the ops {' -> '.join(map(str, error.args[1]))}.") from error
    return Case([ops[id] for id in order], tensors, frozenset(file.output_ports), file.fpmath_mode)


def _parse(path: Path) -> _File:
    text = read_utf8(path)
    try:
        return _File.model_validate(json.loads(text))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in first["loc"]).lstrip(".")
        problem = "Input should be an object" if first["type"] == "model_type" else first["msg"]
        given = "" if isinstance(first["input"], dict | list) else f", not {first['input']!r:.60}"
        raise InputError(f"{path} is not a graph case, at {place or 'the top level'}: {problem}{given}.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not JSON: {brief(error)}.") from error


def _attributes(op: _Op) -> dict[str, Any]:
    attrs = {name: attribute.value for name, attribute in (op.attrs or {}).items()}
    if op.kind in ("Quantize", "Dequantize") and "scales" in attrs:
        scales = attrs["scales"] if isinstance(attrs["scales"], list) else [attrs["scales"]]
        attrs["scales"] = list(map(_next_power_of_two, scales))
    return attrs


def _next_power_of_two(scale: Any) -> Any:
    """What is no scale is left as it is, for the op's own check to name."""
    return 2.0 ** math.ceil(math.log2(scale)) if isinstance(scale, int | float) and 0 < scale < 2.0**127 else scale
