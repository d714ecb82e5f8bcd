"""Reading and writing ONNX files."""

from __future__ import annotations

import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from narrowcast.errors import InputError, brief

# Protobuf cannot hold 2 GiB, so larger weights go in a file beside the model.
_LARGEST_INLINE_BYTES = 1800 * 2**20


def read_model(path: Path) -> ir.Model:
    if not path.is_file():
        problem = "is a folder, not a model file" if path.is_dir() else "does not exist"
        raise InputError(f"The model {path} {problem}. Give the path of an .onnx file, or hf://owner/name.")
    fix = "It is cut off or in another format: export or download it again as ONNX."
    try:
        proto = onnx.load(path, format="protobuf", load_external_data=False)
        if not (proto.graph.output and proto.opset_import):
            raise InputError(f"{path} is not a whole ONNX model: it has no outputs or no opset. {fix}")
        model = ir.serde.deserialize_model(proto)
    except (DecodeError, ir.serde.SerdeError) as error:
        raise InputError(f"{path} cannot be read as ONNX ({brief(error, 120)}). {fix}") from error
    ir.external_data.set_base_dir(model.graph, path.resolve().parent)
    for value in (*model.graph.inputs, *model.graph.outputs):
        # Some exporters write 0 or -1 for a free dimension, which folding would take for its size.
        if value.shape is not None and not value.is_initializer():
            value.shape = ir.Shape([None if isinstance(size, int) and size <= 0 else size for size in value.shape])
    for value in _initializers(model):
        tensor = value.const_value
        if isinstance(tensor, ir.ExternalTensor):
            _check_external(path, tensor)
        elif tensor is not None and tensor.dtype == ir.DataType.FLOAT:
            # A tensor inside a protobuf is copied on every read.
            value.const_value = ir.Tensor(tensor.numpy(), name=tensor.name)
    return model


def _check_external(path: Path, tensor: ir.ExternalTensor) -> None:
    file = Path(tensor.path)
    if not file.is_file() or file.stat().st_size < (tensor.offset or 0) + tensor.nbytes:
        raise InputError(
            f"{path} keeps its weights in {tensor.location}, which is missing or cut off. Put the whole file beside it."
        )


def write_model(model: ir.Model, path: Path) -> None:
    values = [value for value in _initializers(model) if value.const_value is not None]
    if sum(value.const_value.nbytes for value in values if value.const_value) > _LARGEST_INLINE_BYTES:
        ir.save(model, path, format="protobuf", external_data=f"{path.name}.data")
        return
    if any(isinstance(value.const_value, ir.ExternalTensor) for value in values):
        model = ir.external_data.load_to_model(model.clone())
    ir.save(model, path, format="protobuf")


def copy_model(source: Path, path: Path) -> None:
    """Byte for byte, unless the weights lie in other files that the copy could not count on."""
    model = read_model(source)
    if any(isinstance(value.const_value, ir.ExternalTensor) for value in _initializers(model)):
        write_model(model, path)
    else:
        shutil.copyfile(source, path)


def files_of(path: Path) -> list[Path]:
    """A model that `write_model` wrote, and its weight file if it has one."""
    return [file for file in (path, path.with_name(f"{path.name}.data")) if file.exists()]


def _initializers(model: ir.Model) -> Iterator[ir.Value]:
    for graph in model.graphs():
        yield from graph.initializers.values()


def source_files(model: ir.Model, path: Path) -> list[Path]:
    """A file that was just read, and those that hold its weights."""
    tensors = (value.const_value for value in _initializers(model))
    return [path, *{Path(tensor.path) for tensor in tensors if isinstance(tensor, ir.ExternalTensor)}]


def model_bytes(model: ir.Model, path: Path) -> int:
    """The size of a file that was just read, with the weights that it keeps elsewhere."""
    tensors = (value.const_value for value in _initializers(model))
    return path.stat().st_size + sum(tensor.nbytes for tensor in tensors if isinstance(tensor, ir.ExternalTensor))
