"""A decoder as a stateful model: its cache stays inside the request, and is never copied out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from narrowcast.data.drivers.decoder import Arrays, Decoder, cast_feed, from_tokens
from narrowcast.runtimes.steps import OpenDecoder, Steps


def make_stateful(model: Any, decoder: Decoder) -> None:
    from openvino.passes import MakeStateful, Manager

    # A state starts with 0 along every free axis, so only its length may be free.
    model.reshape({slot.spec.name: slot.shape(1, -1) for slot in decoder.slots})
    manager = Manager()
    manager.register_pass(MakeStateful(dict(zip((s.spec.name for s in decoder.slots), decoder.state, strict=True))))
    manager.run_passes(model)


class StatefulDecoder(OpenDecoder):
    def __init__(self, compiled: Any, decoder: Decoder) -> None:
        self.model, self._decoder = compiled, decoder

    def start(self, context: Arrays, room: int) -> Steps:
        return _StatefulSteps(self.model.create_infer_request(), self._decoder, context)


class _StatefulSteps(Steps):
    def __init__(self, request: Any, decoder: Decoder, context: Arrays) -> None:
        self._request, self._context, self._axis = request, context, decoder.slots[0].length_axis
        self._logits, held = decoder.outputs[decoder.logits].name, {slot.spec.name for slot in decoder.slots}
        self._inputs = [spec for spec in decoder.inputs if spec.name not in held]

    def feed(self, tokens: Sequence[int], every: bool = False) -> np.ndarray:
        arrays = {**self._context, **from_tokens(np.array([tokens]), self.length)}
        self._request.start_async(cast_feed(self._inputs, arrays), share_inputs=True)  # `infer` can hide an error
        self._request.wait()
        self.length += len(tokens)
        return np.array(self._request.get_tensor(self._logits).data[0, 0 if every else -1 :])

    def rewind(self, length: int) -> None:
        import openvino

        for variable in self._request.query_state():
            variable.state = openvino.Tensor(variable.state.data.take(np.arange(length), self._axis))
        self.length = length
