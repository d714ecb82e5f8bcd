"""Taking in a PyTorch model. torch is imported only once there is one."""

from __future__ import annotations

import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from narrowcast.backends.torch import INSTALL
from narrowcast.data.options import DataOptions
from narrowcast.data.samples import Data
from narrowcast.errors import InputError
from narrowcast.quantization.network import Network

if TYPE_CHECKING:
    from narrowcast.backends.torch.capture import Captured


def is_module(model: object) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


def capture_module(
    model: Any, name: str | None, data: Data | None, example: object, options: DataOptions
) -> tuple[Captured, Data | None]:
    """`name` is that of a pretrained model to load. The data comes back too, as some can be read only once."""
    if name and (missing := [part for part in ("torch", "transformers") if not importlib.util.find_spec(part)]):
        own_file = f"{name.rstrip('/')}/path/to/file.onnx"
        raise InputError(f"{name} is a PyTorch model, which needs {missing[0]}: {INSTALL}. Or name {own_file}.")
    from narrowcast.backends.torch.capture import capture
    from narrowcast.backends.torch.examples import Parameters, no_example, peek
    from narrowcast.backends.torch.pretrained import load_pretrained, usual_call

    module = load_pretrained(name) if name else getattr(model, "_orig_mod", model)  # under torch.compile's wrapper
    if isinstance(module, sys.modules["torch"].jit.ScriptModule):
        raise InputError("The model is TorchScript, which torch.export cannot read. Give the module that it came from.")
    parameters = Parameters(module)
    if example is not None:
        return capture(module, [parameters.from_example(example)], from_data=False), data
    items, data = peek(data)
    if items:
        return capture(module, [parameters.from_item(x, options.get("labels")) for x in items], from_data=True), data
    if (call := usual_call(module, name, options)) is None:
        raise no_example()
    return capture(module, [call], from_data=False), data


def as_network(module: Captured, scratch: Path) -> Network:
    from narrowcast.backends.torch.network import TorchNetwork

    return TorchNetwork(module, scratch)


def export_onnx(module: Captured, scratch: Path) -> Path:
    from narrowcast.backends.torch.to_onnx import write_onnx

    write_onnx(module, file := scratch / "exported.onnx")
    return file
