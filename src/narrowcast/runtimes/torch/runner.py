"""An exported PyTorch program as a Runner, and as a module that is called like the original."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from narrowcast.backends.torch.calls import Calls, Port, rebuild
from narrowcast.data.feeds import Feeds
from narrowcast.data.signature import as_numpy
from narrowcast.runtimes.runner import Runner
from narrowcast.runtimes.torch.engines import Engine


class Program(torch.nn.Module):  # type: ignore[misc]
    """For inference only. Its weights are inside its engine, so it has no parameters."""

    def __init__(self, calls: Calls, engine: Engine, device: str) -> None:
        super().__init__()
        self._calls, self._engine, self.device = calls, engine, torch.device(device)
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        calls = self._calls
        # Hugging Face models take this in every call, and it changes only the container.
        as_dict = None if "return_dict" in calls.arguments else kwargs.pop("return_dict", None)
        outputs = self.run(calls.bind(args, kwargs))
        returned = rebuild(calls.returned, {port.name: x for port, x in zip(calls.outputs, outputs, strict=True)})
        return tuple(returned.values()) if as_dict is False and isinstance(returned, Mapping) else returned

    def run(self, given: Mapping[str, Any]) -> list[Any]:
        ports = self._calls.inputs
        if missing := [port.name for port in ports if port.name not in given]:
            raise ValueError(f"The feed lacks the model's inputs {missing}.")
        tensors = [self._tensor(given[port.name], port) for port in ports]
        self._calls.check_shapes([tensor.shape for tensor in tensors])
        with torch.no_grad():
            return self._engine(tensors)

    def _tensor(self, given: Any, port: Port) -> Any:
        """A dense copy: compiled code assumes the strides, and a model may write to its input."""
        tensor = given.detach() if isinstance(given, torch.Tensor) else torch.from_numpy(np.array(given, order="C"))
        dtype = getattr(torch, port.dtype)
        if tensor.is_floating_point() != dtype.is_floating_point:
            raise ValueError(f"{port.name!r} is {tensor.dtype}, and the model takes {dtype}.")
        # A compiled kernel that meets such an index may end the process.
        if port.index_limit and len(stray := tensor[(tensor < 0) | (tensor >= port.index_limit)]):
            raise ValueError(f"{port.name!r} holds {stray[0]}, and the model's table has {port.index_limit} rows.")
        return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)


class TorchRunner(Runner):
    def __init__(self, program: Program, threads: int | None) -> None:
        self._program, self._threads = program, threads

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        before = torch.get_num_threads()  # torch has one setting for all models
        if self._threads not in (None, before):
            torch.set_num_threads(self._threads)
        try:
            return list(map(as_numpy, self._program.run(feeds)))
        finally:
            if torch.get_num_threads() != before:
                torch.set_num_threads(before)

    @property
    def model(self) -> Program:
        return self._program
