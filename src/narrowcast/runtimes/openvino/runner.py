"""An OpenVINO compiled model as a Runner."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from narrowcast.data.feeds import Feeds
from narrowcast.formats.dtypes import from_bytes, load_extended, to_bytes
from narrowcast.runtimes.openvino.checks import Ranges, check_ranges
from narrowcast.runtimes.runner import Runner

# The bindings hold these as float16 or as bytes, and would convert a feed's values to that type without a word.
_EXTENDED = {
    "bf16": "bfloat16",
    "f8e4m3": "float8_e4m3fn",
    "f8e5m2": "float8_e5m2",
    "f8e8m0": "float8_e8m0fnu",
    "f4e2m1": "float4_e2m1fn",
    "i4": "int4",
    "u4": "uint4",
}
THREADS = "INFERENCE_NUM_THREADS"


class OpenVinoRunner(Runner):
    def __init__(self, compiled: Any, reopen: Callable[[], Any], ranges: Ranges) -> None:
        """`reopen` gives a copy of `compiled` that shares no state with it."""
        self._compiled, self._reopen = compiled, reopen
        self.ranges = ranges
        self._request: Any = None
        self._failed = False
        self._turn = threading.Lock()  # no call may slip in between a failure and the reopening
        # With one stream of one thread, `infer` drops the error and returns the last call's outputs.
        self._drops_errors = (
            THREADS in compiled.get_property("SUPPORTED_PROPERTIES") and compiled.get_property(THREADS) == 1
        )
        self._inputs = [(port.any_name, port.names) for port in compiled.inputs]
        self._extended_inputs = {
            name: port.element_type
            for port in compiled.inputs
            for name in port.names
            if port.element_type.get_type_name() in _EXTENDED
        }
        self._output_types = [_EXTENDED.get(port.element_type.get_type_name()) for port in compiled.outputs]

    def __call__(self, feeds: Feeds) -> list[np.ndarray]:
        # A request would fill in a missing input from the call before.
        if missing := [name for name, aliases in self._inputs if aliases.isdisjoint(feeds)]:
            raise ValueError(f"The feed lacks the model's inputs {missing}.")
        check_ranges(feeds, self.ranges)
        tensors = {name: _tensor(feeds[name], kind) for name, kind in self._extended_inputs.items() if name in feeds}
        with self._turn:
            results = self._infer({**feeds, **tensors})
            return [
                results[index]
                if dtype is None
                else from_bytes(
                    results[index], load_extended(dtype), list(self._request.get_output_tensor(index).shape)
                )
                for index, dtype in enumerate(self._output_types)
            ]

    def _infer(self, feeds: Mapping[str, Any]) -> Any:
        # A failure leaves the shapes inside the compiled model half updated, for every request that is made from it.
        if self._failed:
            self._compiled, self._request, self._failed = self._reopen(), None, False
        if self._request is None:
            self._request = self._compiled.create_infer_request()
        try:
            if not self._drops_errors:
                return self._request.infer(feeds)
            self._request.start_async(feeds)
            self._request.wait()
            return self._request.results
        except BaseException:
            self._failed = True
            raise

    @property
    def model(self) -> Any:
        return self._compiled


def _tensor(given: np.ndarray, element_type: Any) -> Any:
    import openvino

    array = np.asarray(given, load_extended(_EXTENDED[element_type.get_type_name()]))
    tensor = openvino.Tensor(element_type, openvino.Shape(array.shape))
    tensor.data.reshape(-1).view(np.uint8)[:] = to_bytes(array)
    return tensor
