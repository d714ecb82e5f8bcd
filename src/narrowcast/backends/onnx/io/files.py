"""Reading and writing ONNX files."""

from __future__ import annotations

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from narrowcast.backends.onnx.io.external import external_locations, map_tensor, weight_file
from narrowcast.backends.onnx.io.limits import check_limits, too_deep
from narrowcast.backends.onnx.io.streaming import load_streamed, save_streamed
from narrowcast.errors import InputError, brief

# Protobuf cannot hold 2 GiB, so larger weights go in a file beside the model.
_LARGEST_INLINE_BYTES = 1800 * 2**20
# Writing or loading weights inside a model takes several copies of them, which those kept on disk must be spared.
_LARGEST_INLINED_FROM_DISK = 128 * 2**20
_FILES, _EXTERNAL_BYTES = "weight_files", "external_bytes"
_MAP_TYPE = "narrowcast.map_type"

Fetch = Callable[[list[str]], None]
"""Puts the weight files of these names beside the model."""


def read_model(path: Path, fetch: Fetch | None = None) -> ir.Model:
    if not path.is_file():
        problem = "is a folder, not a model file" if path.is_dir() else "does not exist"
        raise InputError(f"The model {path} {problem}. Give the path of an .onnx file, or hf://owner/name.")
    fix = "It is cut off or in another format: export or download it again as ONNX."
    try:
        proto, arrays = load_streamed(path)
        if not (proto.graph.output and proto.opset_import):
            raise InputError(f"{path} is not a whole ONNX model: it has no outputs or no opset. {fix}")
        check_limits(proto, path)
        locations = external_locations(proto)
        for location in locations:
            weight_file(path, location)  # refused before it is fetched. Only afterwards can its links be followed
        if fetch and locations:
            fetch(locations)
        _set_map_types_aside(proto.graph)
        _fill_in_sparse(proto.graph, path.parent)
        model = ir.serde.deserialize_model(proto)
        for name, value in model.graph.initializers.items():
            if name in arrays:
                value.const_value = ir.Tensor(arrays[name], name=name)
        _open_tensors(model, path, {location: weight_file(path, location) for location in locations})
    except InputError:
        raise
    except (DecodeError, ir.serde.SerdeError, ValueError, IndexError, onnx.checker.ValidationError) as error:
        if isinstance(error, DecodeError) and "depth" in str(error).lower():
            raise too_deep(path) from error
        raise InputError(f"{path} cannot be read as ONNX ({brief(error, 120)}). {fix}") from error
    for value in (*model.graph.inputs, *model.graph.outputs):
        # Some exporters write 0 or -1 for a free dimension, which folding would take for its size.
        if value.shape is not None and not value.is_initializer():
            value.shape = ir.Shape([None if isinstance(size, int) and size <= 0 else size for size in value.shape])
    return model


def _set_map_types_aside(graph: onnx.GraphProto) -> None:
    """The IR has no maps, which scikit-learn's classifiers return. They travel in a note until the model is written."""
    for value in (*graph.input, *graph.value_info, *graph.output):
        if value.type.HasField("map_type") or value.type.sequence_type.elem_type.HasField("map_type"):
            value.metadata_props.add(key=_MAP_TYPE, value=value.type.SerializeToString().hex())
            value.ClearField("type")


def _fill_in_sparse(graph: onnx.GraphProto, folder: Path) -> None:
    """The IR would drop a sparse weight. A runtime makes it dense as it loads, too."""
    for sparse in graph.sparse_initializer:
        values, places = (onnx.numpy_helper.to_array(part, str(folder)) for part in (sparse.values, sparse.indices))
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        dense.put(places if places.ndim == 1 else np.ravel_multi_index(tuple(places.T), dense.shape), values)
        graph.initializer.append(onnx.numpy_helper.from_array(dense, sparse.values.name))
    graph.ClearField("sparse_initializer")
    for body in (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        _fill_in_sparse(body, folder)


def _restore_map_types(path: Path) -> None:
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    for value in (*proto.graph.input, *proto.graph.value_info, *proto.graph.output):
        for note in [note for note in value.metadata_props if note.key == _MAP_TYPE]:
            value.type.ParseFromString(bytes.fromhex(note.value))
            value.metadata_props.remove(note)
    path.write_bytes(proto.SerializeToString())


def _open_tensors(model: ir.Model, path: Path, files: Mapping[str, Path]) -> None:
    model.meta[_FILES], model.meta[_EXTERNAL_BYTES] = list(files.values()), 0

    def opened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        if not isinstance(tensor, ir.ExternalTensor):
            # A tensor inside a protobuf is copied on every read.
            return ir.Tensor(tensor.numpy(), name=tensor.name) if tensor.dtype == ir.DataType.FLOAT else tensor
        file, offset = files.get(str(tensor.location)), tensor.offset or 0
        if file is None or not file.is_file() or file.stat().st_size < offset + tensor.nbytes:
            raise InputError(
                f"{path} keeps its weights in {tensor.location}, which is missing or cut off. "
                "Put the whole file beside it."
            )
        model.meta[_EXTERNAL_BYTES] += tensor.nbytes
        return map_tensor(file, offset, tensor.dtype, tensor.shape.numpy(), tensor.name)

    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = opened(value.const_value)
            for node in graph:
                for name, attribute in tuple(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        node.attributes[name] = ir.AttrTensor(name, opened(attribute.value))


def write_model(model: ir.Model, path: Path) -> None:
    held = (value.const_value for graph in model.graphs() for value in graph.initializers.values())
    tensors = [tensor for tensor in held if tensor is not None]
    on_disk = any(isinstance(tensor, ir.LazyTensor) for tensor in tensors)
    limit = _LARGEST_INLINED_FROM_DISK if on_disk else _LARGEST_INLINE_BYTES
    if sum(tensor.nbytes for tensor in tensors) > limit:
        # Shape inference cannot read a shape or an axis from another file, so small tensors stay inside.
        ir.save(model, path, "protobuf", external_data=f"{path.name}.data", size_threshold_bytes=1024)
    else:
        save_streamed(model, path)
    if any(_MAP_TYPE in value.metadata_props for node in model.graph for value in node.outputs):
        _restore_map_types(path)


def copy_model(source: Path, path: Path) -> None:
    """Byte for byte, unless the weights lie in other files that the copy could not count on."""
    model = read_model(source)
    if model.meta[_FILES]:
        write_model(model, path)
    else:
        shutil.copyfile(source, path)


def files_of(path: Path) -> list[Path]:
    """A model that `write_model` wrote, and its weight file if it has one."""
    return [file for file in (path, path.with_name(f"{path.name}.data")) if file.exists()]


def read_blocks(files: Iterable[Path]) -> Iterator[bytes]:
    for file in files:
        with file.open("rb") as stream:
            while block := stream.read(2**20):
                yield block


def source_files(model: ir.Model, path: Path) -> list[Path]:
    """A file that was just read, and those that hold its weights."""
    return [path, *model.meta[_FILES]]


def model_bytes(model: ir.Model, path: Path) -> int:
    """The size of a file that was just read, with the weights that it keeps elsewhere."""
    return path.stat().st_size + int(model.meta[_EXTERNAL_BYTES])


def files_digest(files: Iterable[Path]) -> str:
    """Of their content, in order. For one file, that is its SHA-256."""
    digest = hashlib.sha256()
    for block in read_blocks(files):
        digest.update(block)
    return digest.hexdigest()
