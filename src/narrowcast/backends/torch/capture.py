"""Exporting a module with torch.export, with its batch and lengths left free, and checking the export against it."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from narrowcast.backends.torch.calls import FILE, Calls, Port, describe, is_plain, leaves, rebuild
from narrowcast.backends.torch.examples import Call, Parameters
from narrowcast.backends.torch.setup import free_recurrence, silence_warnings
from narrowcast.data.signature import as_numpy
from narrowcast.errors import InputError, brief

Tensors = list[Any]
_LONGEST_PROBE = 2048
_MOST_ERROR = 1e-5
"""Error energy over signal energy. Another order of summing gives about 1e-12."""


class _Flat(torch.nn.Module):  # type: ignore[misc]
    """Tensors in and tensors out, so that the saved program names none of the user's classes."""

    def __init__(self, model: Any, parameters: Parameters, calls: Calls) -> None:
        super().__init__()
        self.model, self._signature, self._calls = model, parameters, calls

    def forward(self, *tensors: Any) -> Any:
        calls = self._calls
        named = {port.name: tensor for port, tensor in zip(calls.inputs, tensors, strict=True)}
        call = {name: rebuild(template, named) for name, template in calls.arguments.items()}
        outputs = tuple(x for _, x in leaves(calls.returned, self._signature.invoke(self.model, call), "The output"))
        return outputs[0] if "tensor" in calls.returned else outputs


@dataclass(frozen=True)
class Captured:
    program: Any
    calls: Calls
    checks: list[tuple[Tensors, Tensors]]
    """Inputs of different shapes, and what the module itself gives for them."""
    notes: list[str]
    branching: list[str]
    """The dimensions at which the module goes on, by other code, past the export's range."""

    def check(self, run: Callable[[Tensors], Sequence[Any]], what: str) -> None:
        for inputs, wanted in self.checks:
            shapes = " and ".join(str(list(tensor.shape)) for tensor in inputs)
            try:
                found = run([tensor.clone() for tensor in inputs])
            except Exception as error:  # the user's code, or a runtime's
                raise InputError(f"{what} fails on inputs of shape {shapes}: {brief(error)}") from error
            for port, reference, output in zip(self.calls.outputs, wanted, found, strict=True):
                if not _agree(as_numpy(reference), as_numpy(output)):
                    raise InputError(
                        f"{what} gives another {port.name!r} than the module, for inputs of shape {shapes}. "
                        "Take out what is random, or keeps state, or branches on a shape in Python."
                    )


def _agree(reference: np.ndarray, output: np.ndarray) -> bool:
    if reference.shape != output.shape or not np.array_equal(finite := np.isfinite(reference), np.isfinite(output)):
        return False
    wanted, found = reference[finite].astype(np.float64), output[finite].astype(np.float64)
    return bool(np.sum((found - wanted) ** 2) <= _MOST_ERROR * np.sum(wanted**2) + 1e-12)


def capture(module: Any, examples: Sequence[Call], from_data: bool) -> Captured:
    """The examples show which axes vary, and check the export.

    A module's **kwargs may read a tensor, refuse it, or swallow it, as DistilBERT's do with token types.
    """

    def without(names: Sequence[str]) -> list[Call]:
        return [{name: value for name, value in call.items() if name not in names} for call in examples]

    unnamed = Parameters(module).unnamed(examples[0])
    try:
        whole = _capture(module, examples, from_data)
    except InputError as error:
        if not (refused := [name for name in unnamed if f"keyword argument {name!r}" in str(error.__cause__)]):
            raise
        return capture(module, without(refused), from_data)
    nodes = {node.name: node for node in whole.program.graph.find_nodes(op="placeholder")}
    ports = zip(whole.calls.inputs, whole.program.graph_signature.user_inputs, strict=True)
    if not (ignored := [port.name for port, name in ports if port.name in unnamed and not nodes[name].users]):
        return whole
    lean = _capture(module, without(ignored), from_data)
    return replace(lean, calls=lean.calls.model_copy(update={"ignored": ignored}))


def _capture(module: Any, examples: Sequence[Call], from_data: bool) -> Captured:
    parameters, notes = Parameters(module), list[str]()
    with _for_inference(module, notes) as model:
        first = {name: _as_tensors(value) for name, value in examples[0].items()}
        if getattr(getattr(model, "config", None), "use_cache", False) and "use_cache" in parameters:
            first.setdefault("use_cache", False)  # a cache is an object, which cannot be exported
        calls, batched = _describe_calls(model, parameters, first, from_data)
        flat = _Flat(model, parameters, calls).eval()
        tensors = [_inputs(calls, {**first, **example}, batched) for example in examples]
        free = [_free_axes([inputs[place] for inputs in tensors]) for place in range(len(calls.inputs))]
        by_size = sorted(tensors, key=lambda inputs: sum(x.numel() for x in inputs))
        doubled = list(map(_with_two_rows, by_size[-1]))
        dims = [dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free]
        try:
            program = export(flat, doubled if _runs(flat, doubled) else by_size[-1], dims)
        except Exception as error:  # torch.export lets through whatever the module raises
            raise InputError(
                f"torch.export cannot export the module: {brief(error)} Change it so that torch.export.export takes it."
            ) from error
        distinct = {tuple(x.shape for x in inputs): inputs for inputs in (tensors[0], by_size[0], by_size[-1])}
        checks = [(inputs, _outputs(flat, inputs)) for inputs in distinct.values()]
        calls = _with_shapes(calls, program)
        branching = list(_find_branching(flat, calls, tensors[0]))
        notes += _limits(calls, branching)
        captured, exported = Captured(program, calls, checks, notes, branching), program.module()
        captured.check(lambda inputs: _outputs(exported, inputs), "The module's export")
    return captured


def export(module: Any, tensors: Tensors, dims: Sequence[Mapping[int, Any]]) -> Any:
    shapes = torch.export.ShapesCollection()
    tensors = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
    for tensor, own in zip(tensors, dims, strict=True):
        shapes[tensor] = dict(own)
    # A failure prints the graph.
    with torch.no_grad(), silence_warnings(), free_recurrence(), redirect_stderr(io.StringIO()):
        return torch.export.export(module, tuple(tensors), dynamic_shapes=shapes)


def save(program: Any, calls: Calls, file: Path) -> None:
    """With nothing of the user's samples or machine in it, so that one plan always gives the same bytes."""
    program = copy.copy(program)
    program.example_inputs = tuple(map(torch.zeros_like, program.example_inputs[0])), {}
    for module in program.graph_module.modules():
        for node in module.graph.nodes if hasattr(module, "graph") else ():
            for key in ("stack_trace", "from_node"):
                node.meta.pop(key, None)
    with silence_warnings():
        torch.export.save(program, file, extra_files={FILE: calls.to_text()})


@contextmanager
def _for_inference(module: Any, notes: list[str]) -> Iterator[Any]:
    """In f32, on the CPU and in eval mode. The user's own module is left as it was."""
    held = [*module.parameters(), *module.buffers()]
    if other := next((x.dtype for x in held if x.is_floating_point() and x.dtype != torch.float32), None):
        notes.append(f"The module has {other} weights. It is taken in f32, as are its inputs and outputs.")
    model = copy.deepcopy(module).to("cpu").float() if other or any(not x.is_cpu for x in held) else module
    modes, fast_path = {part: part.training for part in model.modules()}, torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it would hide a transformer's layers inside one op
    try:
        with torch.no_grad():
            yield model.eval()
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
        for part, training in modes.items():
            part.training = training


def _as_tensors(value: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if not hasattr(leaf, "shape"):
            return leaf
        tensor = leaf.detach().cpu() if isinstance(leaf, torch.Tensor) else torch.from_numpy(np.array(leaf))
        return tensor.to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True)

    return torch.utils._pytree.tree_map(convert, dict(value) if isinstance(value, Mapping) else value)


def _describe_calls(model: Any, parameters: Parameters, call: Call, from_data: bool) -> tuple[Calls, bool]:
    """How the module is called, without the shapes, and whether the examples need a batch axis added."""
    taken: set[str] = set()
    arguments = {name: describe(value, name, taken) for name, value in call.items()}
    given = {name: x for key, template in arguments.items() for name, x in leaves(template, call[key], key)}
    if not given:
        raise InputError("The module's example holds no tensor. Give tensors or NumPy arrays.")
    failures = []
    for batched in (False, True) if from_data else (False,):
        tensors = {name: x[None].clone() if batched else x.clone() for name, x in given.items()}
        try:
            returned = parameters.invoke(model, {name: rebuild(part, tensors) for name, part in arguments.items()})
        except Exception as error:  # the user's code
            failures.append(error)
            continue
        template = describe(returned, "output", taken)
        outputs = [_port(name, x) for name, x in leaves(template, returned, "output")]
        if not outputs:
            raise InputError("The module returns no tensor, so there is nothing to compare. Return its results.")
        defaults = {name: value for name, value in parameters.defaults.items() if is_plain(value)}
        inputs = [_port(name, x) for name, x in tensors.items()]
        call_form = {"positional": parameters.positional(call), "arguments": arguments, "defaults": defaults}
        return Calls.model_validate(call_form | {"returned": template, "inputs": inputs, "outputs": outputs}), batched
    shown = ", ".join(str(_port(name, x)) for name, x in given.items())
    raise InputError(
        f"The module fails on {shown}: {type(failures[0]).__name__}: {brief(failures[0])} "
        "Give example_inputs, or data, as its forward takes them."
    ) from failures[0]


def _port(name: str, tensor: Any) -> Port:
    return Port(name, str(tensor.dtype).removeprefix("torch."), list(tensor.shape))


def _inputs(calls: Calls, call: Call, batched: bool) -> Tensors:
    try:
        given = calls.bind((), {name: _as_tensors(value) for name, value in call.items() if name in calls.arguments})
    except TypeError as error:
        raise InputError(f"The samples differ from the first: {error} Give every one the same arguments.") from error
    tensors = [given[port.name].to(getattr(torch, port.dtype)) for port in calls.inputs]
    return [tensor[None] for tensor in tensors] if batched else tensors


def _free_axes(seen: Tensors) -> list[int]:
    """All of a sequence's, of which the export fixes those that must be. An image's sides only if they vary."""
    rank = seen[0].ndim
    sizes = [{x.shape[axis] for x in seen if x.ndim == rank} for axis in range(rank)]
    return [axis for axis in range(rank) if rank <= 3 or axis == 0 or len(sizes[axis]) > 1]


def _resize(tensor: Any, axis: int, size: int) -> Any:
    return tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])


def _with_two_rows(tensor: Any) -> Any:
    """torch.export takes a size of 1 for a constant. PyTorch's own sequence layers have the batch second."""
    axis = 1 if tensor.ndim == 3 and len(tensor) > 1 else 0
    return _resize(tensor, axis, 2) if tensor.ndim and tensor.shape[axis] == 1 else tensor


def _outputs(module: Any, inputs: Tensors) -> Tensors:
    try:
        outputs = module(*(tensor.clone() for tensor in inputs))
    except Exception as error:  # the user's code
        if not isinstance(module, _Flat):
            raise
        shapes = " and ".join(str(list(tensor.shape)) for tensor in inputs)
        raise InputError(f"The module fails on inputs of shape {shapes}: {brief(error)} Check the data.") from error
    return [x.detach() for x in (outputs if isinstance(outputs, tuple | list) else [outputs])]


def _runs(flat: _Flat, inputs: Tensors) -> bool:
    try:
        return bool(_outputs(flat, inputs))
    except InputError:
        return False


def _symbolic_shapes(program: Any) -> tuple[list[Any], list[Any]]:
    values = {node.name: node.meta.get("val") for node in program.graph.nodes}
    signature = program.graph_signature
    inputs = [values[name].shape for name in signature.user_inputs]
    return inputs, [values[name].shape for name in signature.user_outputs]


def dimension_names(program: Any, calls: Calls) -> dict[str, str]:
    """For the symbols in the inputs' shapes."""
    names: dict[str, str] = {}
    for port, shape in zip(calls.inputs, _symbolic_shapes(program)[0], strict=True):
        for axis, size in enumerate(shape):
            if not str(size).isdigit() and str(size) not in names:
                word = "length" if axis else "batch"
                count = len({name for name in names.values() if name.startswith(word)})
                # Hugging Face models only index their mask, so the export cannot see that it has the same batch.
                shared = not axis and port.name == "attention_mask" and count == 1
                names[str(size)] = f"{word}_{count + 1}" if count and not shared else word
    return names


def _with_shapes(calls: Calls, program: Any) -> Calls:
    names = dimension_names(program, calls)

    def shaped(ports: list[Port], shapes: list[Any]) -> list[Port]:
        return [
            replace(port, shape=[int(text) if text.isdigit() else names.get(text, text) for text in map(str, shape)])
            for port, shape in zip(ports, shapes, strict=True)
        ]

    inputs, outputs = _symbolic_shapes(program)
    ranges: dict[str, list[int | None]] = {
        # A least size of 2 is only the exporter's way to say "not a constant".
        names[str(symbol)]: [int(span.lower) if span.lower > 2 else 1, int(span.upper) if span.upper < 2**62 else None]
        for symbol, span in program.range_constraints.items()
        if str(symbol) in names
    }
    lookups = program.graph.find_nodes(op="call_function", target=torch.ops.aten.embedding.default)
    rows = {_skip_views(node.args[1]).name: node.args[0].meta["val"].shape[0] for node in lookups}
    ports = [
        replace(port, index_limit=limit if isinstance(limit := rows.get(name), int) else None)
        for port, name in zip(shaped(calls.inputs, inputs), program.graph_signature.user_inputs, strict=True)
    ]
    return calls.model_copy(update={"inputs": ports, "outputs": shaped(calls.outputs, outputs), "ranges": ranges})


def _skip_views(node: Any) -> Any:
    is_view = node.target in (torch.ops.aten.view.default, torch.ops.aten.reshape.default)
    return _skip_views(node.args[0]) if is_view else node


def _find_branching(flat: _Flat, calls: Calls, example: Tensors) -> Iterator[str]:
    """The dimensions at which the module takes sizes that its export does not."""
    places = [
        (index, axis, dim)
        for index, port in enumerate(calls.inputs)
        for axis, dim in enumerate(port.shape)
        if isinstance(dim, str)
    ]

    def takes(name: str, size: int) -> bool:
        """A mask's length may have a name of its own, so axes that were as long as this one change with it."""
        was, is_batch = next((example[index].shape[axis], not axis) for index, axis, dim in places if dim == name)
        inputs = list(example)
        for index, axis, _ in places:
            if example[index].shape[axis] == was and (not axis) == is_batch:
                inputs[index] = _resize(inputs[index], axis, size)
        return _runs(flat, inputs)

    for name, (least, most) in calls.ranges.items():
        takes_less = least and least > 1 and takes(name, least - 1)
        if takes_less or (most and (most > _LONGEST_PROBE or takes(name, most + 1))):
            yield name


def _limits(calls: Calls, branching: Sequence[str]) -> Iterator[str]:
    for name in branching:
        yield f"The module's code depends on its {name}, so the result holds only where that is {calls.span(name)}."
    if not any(isinstance(size, str) for port in calls.inputs for size in port.shape[:1]):
        yield f"The module's code fixes its batch size, so the result takes only {', '.join(map(str, calls.inputs))}."
