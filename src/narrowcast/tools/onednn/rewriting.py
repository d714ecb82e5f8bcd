"""Applying a run's flags to its case, in the order that the format sets."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress

from narrowcast.tools.onednn import kinds
from narrowcast.tools.onednn.case import Case, CaseError, Op, RewriteError, UnknownKindError, shape_text
from narrowcast.tools.onednn.dtypes import FLOATS
from narrowcast.tools.onednn.flags import UNCHANGED, Layout, Rewrites
from narrowcast.tools.onednn.shapes import infer_shapes, require

_KEEP_THEIR_PARAMETERS = ("BatchNormInference", "BatchNormForwardTraining", "GroupNorm", "LayerNorm", "Dropout")


def check_ids(case: Case, rewrites: Rewrites) -> None:
    ops = {op.id for op in case.ops}
    _require_known("--op-attrs", "op", rewrites.op_attrs, ops)
    _require_known("--op-kind", "op", rewrites.op_kind, ops)
    _require_known("--dt", "tensor", () if isinstance(rewrites.dt, str) else rewrites.dt, case.tensors)
    _require_known("--tensor-property", "tensor", rewrites.tensor_property, case.tensors)


def rewrite_case(original: Case, rewrites: Rewrites) -> tuple[Case, list[str]]:
    """A valid case with every shape and attribute filled in, and notes on flags that had no effect."""
    case = copy.deepcopy(original)
    with _blame_flags(bool(rewrites.in_shapes or rewrites.op_attrs or rewrites.op_kind or rewrites.mb)):
        reshaped = _set_input_shapes(case, rewrites.in_shapes)
        _set_attributes(case, rewrites)
        if rewrites.mb:
            reshaped |= _set_batch(case, original, rewrites.mb)
        _infer(case)
        notes = _check_output_shapes(case, rewrites.in_shapes, bool(rewrites.mb))
        for op in case.ops:
            if op.kind in ("Quantize", "Dequantize"):
                _fit_lists(case, op)
        _set_kinds(case, rewrites.op_kind)
        notes += _drop_foreign_attributes(case, rewrites)
        case.fpmath = rewrites.attr_fpmath or case.fpmath
        for op in case.ops:
            if op.kind in ("DynamicQuantize", "DynamicDequantize"):
                _link_scales(case, op, reshaped, "group_shape" in rewrites.op_attrs.get(op.id, ()))
        _infer(case)
    _set_types(case, rewrites.dt)
    for tensor in rewrites.tensor_property.keys() & case.tensors.keys():
        case.tensors[tensor].property = rewrites.tensor_property[tensor]
    for op in case.ops:
        kinds.check_types(case, op)
    if not case.outputs():
        raise CaseError("the graph computes nothing")
    return case, notes


@contextmanager
def _blame_flags(given: bool) -> Iterator[None]:
    try:
        yield
    except CaseError as error:
        if not given or isinstance(error, UnknownKindError):
            raise
        raise RewriteError(str(error)) from error


def _require_known(flag: str, what: str, ids: Collection[int], known: Collection[int]) -> None:
    for id in ids:
        if id not in known:
            raise RewriteError(f"{flag} names {what} {id}, which is not in the graph")


def _infer(case: Case) -> None:
    for op in case.ops:
        kinds.complete(op)
    infer_shapes(case)


def _set_input_shapes(case: Case, layouts: Mapping[int, Layout]) -> set[int]:
    producers, outputs, reshaped = case.producers(), case.outputs(), set()
    for tensor, layout in layouts.items():
        if tensor in producers and tensor not in outputs:
            raise CaseError(f"--in-shapes names tensor {tensor}, an inner result of {producers[tensor]}")
        if tensor in case.tensors and tensor not in producers and layout.shape is not None:
            case.tensors[tensor].shape = layout.shape
            reshaped.add(tensor)
    return reshaped


def _check_output_shapes(case: Case, layouts: Mapping[int, Layout], has_mb: bool) -> list[str]:
    notes = []
    for tensor, layout in layouts.items():
        if tensor not in case.tensors:
            continue
        shape, first = case.shape(tensor), int(has_mb)  # --mb overrules axis 0
        differs = layout.shape is not None and layout.shape[first:] != shape[first:]
        if differs and (op := case.producers().get(tensor)):
            problem = f"{op} makes tensor {tensor} as {shape_text(shape)}, and not as --in-shapes has it"
            if tensor in case.declared_outputs:
                raise CaseError(problem)
            notes.append(f"{problem}. It is not among the output_ports, so that shape was ignored.")
        elif layout.tag and len(layout.tag) != len(shape):
            raise CaseError(f"the tag {layout.tag} does not fit tensor {tensor}, which is {shape_text(shape)}")
    return notes


def _set_attributes(case: Case, rewrites: Rewrites) -> None:
    for op in case.ops:
        given = rewrites.op_attrs.get(op.id, {})
        if op.kind == "Interpolate" and "scales" in given:
            op.attrs.pop("sizes", None)
        for name, text in given.items():
            # One --op-attrs may serve several kinds that --op-kind swaps in.
            family = kinds.UNARY if op.kind in kinds.UNARY else (op.kind, rewrites.op_kind.get(op.id, ""))
            own = (kinds.KINDS.get(kind, kinds.Kind()).attrs for kind in family)
            if name not in op.attrs and not any(name in attrs for attrs in own):
                raise CaseError(f"{op} has no attribute {name!r}")
            op.attrs[name] = None if text == "-" else kinds.attribute_from_text(name, text)


def _drop_foreign_attributes(case: Case, rewrites: Rewrites) -> list[str]:
    """Those that a swap left behind go without a note."""
    notes = []
    for op in case.ops:
        for name in sorted(op.attrs.keys() - kinds.KINDS[op.kind].attrs.keys()):
            del op.attrs[name]
            if op.id not in rewrites.op_kind or name in rewrites.op_attrs.get(op.id, ()):
                notes.append(f"{op} has no attribute {name!r}, so that was ignored.")
    return notes


def _set_batch(case: Case, original: Case, size: int) -> set[int]:
    try:
        _infer(shaped := copy.deepcopy(case))
    except CaseError:  # the new shapes may only agree once they all have the new batch
        _infer(shaped := copy.deepcopy(original))
    blocked: set[int] = set()
    for op in reversed(shaped.ops):
        downstream = blocked.isdisjoint(op.outputs[:1])
        carriers = {tensor for place, tensor in enumerate(op.inputs) if downstream and _carries(shaped, op, place)}
        blocked.update(set(op.inputs) - carriers)
    batched = {tensor for tensor in case.inputs() if tensor not in blocked and case.shape(tensor)}
    if not batched:
        raise CaseError("--mb finds no input that carries the batch")
    for tensor in batched:
        case.tensors[tensor].shape = (size, *case.shape(tensor)[1:])
    return batched


def _carries(case: Case, op: Op, place: int) -> bool:
    """Whether this input's axis 0 is that of the op's result."""
    shape, result = case.shape(op.inputs[place]), case.shape((*op.outputs, *op.inputs)[0])
    if op.kind in (*kinds.BINARY, "Select") or (op.kind, place) in (("PReLU", 1), ("MatMul", 2)):
        return len(shape) == len(result) and shape[:1] == result[:1]
    if op.kind in ("MatMul", "DynamicDequantize") and len(result) > 2:
        return len(shape) == len(result)
    return place == 0 or op.kind == "Concat"


def _fit_lists(case: Case, op: Op) -> None:
    per_channel = op.attrs["qtype"] == "per_channel"
    count = max(case.shape(op.inputs[0])[op.attrs["axis"]], 1) if per_channel else 1
    if not op.attrs["scales"]:
        raise CaseError(f"{op} has no scales for tensor {op.inputs[0]}")
    op.attrs["scales"] = list(itertools.islice(itertools.cycle(op.attrs["scales"]), count))
    op.attrs["zps"] = (op.attrs["zps"] + [0] * count)[:count]


def _set_kinds(case: Case, new_kinds: Mapping[int, str]) -> None:
    for op in [op for op in case.ops if op.id in new_kinds]:
        family = next((family for family in (kinds.UNARY, kinds.BINARY) if op.kind in family), None)
        if family is None:
            raise CaseError(f"--op-kind changes only elementwise and binary ops, and not {op}")
        if (kind := new_kinds[op.id]) == UNCHANGED:
            _delete(case, op)
        elif kind in family:
            op.kind = kind
        else:
            raise CaseError(f"{op}, which reads tensor {op.inputs[0]}, cannot become {kind}")


def _delete(case: Case, op: Op) -> None:
    producers, result = case.producers(), op.outputs[0]
    passed = [tensor for tensor in op.inputs if tensor in producers or len(op.inputs) == 1]
    if len(passed) != 1:
        count = "both" if passed else "neither"
        raise CaseError(f"{op} cannot be deleted: an op produces {count} of the tensors {op.inputs}")
    if result in case.outputs():
        case.ops.append(Op(op.id, "End", {}, [result], []))
    case.ops.remove(op)
    for reader in case.ops:
        reader.inputs = [passed[0] if tensor == result else tensor for tensor in reader.inputs]


def _link_scales(case: Case, op: Op, reshaped: set[int], regrouped: bool) -> None:
    source, parameters = case.shape(op.inputs[0]), op.inputs[1:]
    if op.attrs["qtype"] != "per_group":
        count = source[op.attrs["axis"]] if op.attrs["qtype"] == "per_channel" else 1
        for place, tensor in enumerate(parameters, 1):
            require(math.prod(case.shape(tensor)) in (1, count), case, op, place, f"it must hold {count} values")
        return
    scales, groups = case.shape(parameters[0]), op.attrs["group_shape"]
    if regrouped and reshaped.isdisjoint(op.inputs):
        with suppress(ValueError):  # another rank, which is named below
            scales = tuple(size // group for size, group in zip(source, groups, strict=True))
            for tensor in parameters:
                if tensor == parameters[0] or math.prod(case.shape(tensor)) != 1:
                    case.tensors[tensor].shape = scales
    elif not regrouped and (not groups or not reshaped.isdisjoint(op.inputs)):
        groups = [max(size // max(count, 1), 1) for size, count in zip(source, scales, strict=False)]
        op.attrs["group_shape"] = groups
    whole = len(groups) == len(scales) and source == tuple(map(math.prod, zip(scales, groups, strict=True)))
    need = f"tensor {parameters[0]} is {shape_text(scales)}, and group_shape is {shape_text(groups)}"
    require(whole, case, op, 0, need)
    zero_points = case.shape(parameters[-1])
    require(zero_points == scales or math.prod(zero_points) == 1, case, op, -1, f"its scales are {shape_text(scales)}")


def _set_types(case: Case, types: str | Mapping[int, str]) -> None:
    used = {tensor for op in case.ops for tensor in (*op.inputs, *op.outputs)}
    if isinstance(types, str):
        types = {} if types == UNCHANGED else _for_whole_graph(case, types, used)
    _require_known("--dt", "tensor", types, used)
    for tensor, dtype in types.items():
        if dtype != UNCHANGED:
            case.tensors[tensor].dtype = dtype


def _for_whole_graph(case: Case, dtype: str, used: set[int]) -> dict[int, str]:
    if dtype not in FLOATS:
        raise RewriteError(f"--dt={dtype} cannot retype a whole graph: only {', '.join(FLOATS)} can")
    kept: set[int] = set()
    for op in case.ops:
        if op.kind in ("TypeCast", *kinds.QUANTIZERS):
            problem = f"{op} sets the type of tensor {op.outputs[0]}"
            raise RewriteError(f"--dt={dtype} cannot retype the whole graph, as {problem}; use --dt=ID:{dtype}")
        if op.kind == "Select":
            kept.add(op.inputs[0])
        if op.kind in ("GenIndex", "GreaterEqual"):
            kept.update(op.outputs)
        if op.kind in ("GreaterEqual", "Add", "Subtract") and case.dtype(op.inputs[0]) not in FLOATS:
            kept.update(op.inputs, op.outputs)
        if op.kind in _KEEP_THEIR_PARAMETERS:
            kept.update(op.inputs[1:], op.outputs[1:])
    return dict.fromkeys(used - kept, dtype)
