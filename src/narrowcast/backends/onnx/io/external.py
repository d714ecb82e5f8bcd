"""Weights that stay on disk: a model's external data, and the copies that passes make of a large model's."""

from __future__ import annotations

import math
import os
import shutil
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath

import numpy as np
import onnx
import onnx_ir as ir

from narrowcast.errors import InputError

_SMALLEST_MAPPED_BYTES = 2**16


def map_tensor(
    file: Path, offset: int, dtype: ir.DataType, shape: tuple[int, ...], name: str | None
) -> ir.TensorProtocol:
    """Mapped anew for each read, so that it holds neither memory nor an open file once that array is dropped."""
    size = math.ceil(math.prod(shape) * dtype.itemsize)

    def read() -> ir.TensorProtocol:
        if size < _SMALLEST_MAPPED_BYTES:
            raw = np.fromfile(file, np.uint8, size, offset=offset)
        else:
            raw = np.asarray(np.memmap(file, np.uint8, "r", offset, size))
        if dtype.bitwidth < 8:
            return ir.PackedTensor(raw, dtype, shape=shape, name=name)
        return ir.Tensor(raw.view(dtype.numpy()).reshape(shape), dtype, name=name)

    return read() if size < _SMALLEST_MAPPED_BYTES else ir.LazyTensor(read, dtype, ir.Shape(shape), name=name)


class WeightStore:
    """Where new weights are kept: in `file` or, without one, in memory."""

    def __init__(self, file: Path | None = None) -> None:
        self.file = file

    def keep(self, array: np.ndarray, name: str | None = None) -> ir.TensorProtocol:
        tensor = ir.Tensor(np.asarray(array, order="C"), name=name)
        if self.file is None or tensor.nbytes < _SMALLEST_MAPPED_BYTES:
            return tensor
        with self.file.open("ab") as stream:
            offset = stream.tell()
            tensor.tofile(stream)
        return map_tensor(self.file, offset, tensor.dtype, array.shape, name)

    def serve(self, model: ir.Model) -> None:
        """Take the constants that passes add to `model`."""
        model.meta["weight_store"] = self

    @staticmethod
    def of(model: ir.Model) -> WeightStore:
        return model.meta.get("weight_store") or WeightStore()


def external_locations(proto: onnx.ModelProto) -> list[str]:
    """Every file that a runtime would open for this model, wherever in it the tensor lies."""
    holders: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    entries = (entry for holder in holders for tensor in _tensors(holder) for entry in tensor.external_data)
    return list(dict.fromkeys(entry.value for entry in entries if entry.key == "location"))


def _tensors(holder: onnx.GraphProto | onnx.FunctionProto) -> Iterator[onnx.TensorProto]:
    attributes = [attribute for node in holder.node for attribute in node.attribute]
    if isinstance(holder, onnx.GraphProto):
        dense, sparse = list(holder.initializer), list(holder.sparse_initializer)
    else:
        dense, sparse = [], []
        attributes += holder.attribute_proto
    for attribute in attributes:
        dense += [*attribute.tensors, attribute.t]  # one that is not set is empty, and so not external
        sparse += [*attribute.sparse_tensors, attribute.sparse_tensor]
        for body in (*attribute.graphs, *([attribute.g] if attribute.HasField("g") else [])):
            yield from _tensors(body)
    dense += [part for tensor in sparse for part in (tensor.values, tensor.indices)]
    yield from (tensor for tensor in dense if tensor.data_location == onnx.TensorProto.EXTERNAL)


def weight_file(model: Path, location: str) -> Path:
    """Refuses a location outside the model's folder: its bytes would end up in a file that the user hands on."""
    written = PureWindowsPath(location)  # which knows both kinds of separator
    if not (written.anchor or ".." in written.parts or "\0" in location):
        file = Path(os.path.realpath(model.parent / location))
        # The model and its weights may both be links into one other folder.
        if any(map(file.is_relative_to, (model.parent.resolve(), model.resolve().parent, *_hub_blobs(model)))):
            return file
    raise InputError(
        f"{model} keeps weights in {location!r}, which leads outside its folder. "
        "Save the model again with its weights beside it."
    )


def _hub_blobs(model: Path) -> list[Path]:
    """For a model in the hub's cache, the folders that its links lead to: its repository's, and the shared one."""
    for folder in model.parent.resolve().parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            return [folder.parent / "blobs", folder.parent.parent / "blobs"]
    return []


def gather_files(model: Path, folder: Path) -> Path:
    """Puts a model whose weights are behind symbolic links into `folder`, as plain files. OpenVINO takes no others."""
    locations = external_locations(onnx.load(model, format="protobuf", load_external_data=False))
    files = {folder / location: weight_file(model, location) for location in locations}
    for place, file in (files | {folder / model.name: model.resolve()}).items():
        place.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(file, place)
    return folder / model.name


def link_or_copy(file: Path, place: Path) -> None:
    try:
        place.hardlink_to(file)
    except OSError:  # another disk, or one without links
        shutil.copyfile(file, place)
