"""Any generating model of transformers as plain ONNX with a KV cache, checked against the model itself."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from narrowcast.backends.onnx.io.files import files_of, write_model
from narrowcast.backends.onnx.passes.opset import OPSET
from narrowcast.backends.torch.cached_steps import (
    POSITIONS,
    CausalStep,
    CrossEncoder,
    CrossStep,
    Tensors,
    as_past,
    caches_keys_and_values,
)
from narrowcast.backends.torch.pretrained import load_pretrained
from narrowcast.backends.torch.setup import silence_warnings
from narrowcast.backends.torch.to_onnx import root_cause, tidy_export
from narrowcast.data.drivers.decoder import MASK, TOKENS
from narrowcast.data.drivers.speech import FEATURES
from narrowcast.errors import InputError, brief

_NEW, _PAST, _SOURCE, _TOTAL = "sequence_length", "past_sequence_length", "encoder_sequence_length", "total_length"
_TRACED_NEW, _TRACED_PAST, _TRACED_SOURCE = 3, 5, 7  # torch.export takes 0 and 1 for constants
_CHECKED_STEPS, _CHECKED_SOURCE = (6, 1, 1, 4), 70
_WINDOWS, _LONGEST_CHECKED_WINDOW = ("sliding_window", "window_size", "attention_chunk_size"), 512
_LIMITS, _NO_LIMIT = ("max_target_positions", "max_position_embeddings", "max_seq_len"), 2**15
_MOST_ERROR = 0.01
"""Of any logit, over the logits' median deviation."""


def export_with_cache(name: str, folder: Path) -> dict[str, Path]:
    """The "decoder" file, and the "encoder" if the model has one. Both are f32, for a batch of 1 and any lengths."""
    model = load_pretrained(name)
    if not model.can_generate():
        raise InputError(f"{name} is a {type(model).__name__}, which does not generate. Give a model that does.")
    if any(type(module).__name__.endswith("Experts") for module in model.modules()):
        raise _refusal(name, "it is a mixture of experts, whose routing has no usable form in standard ONNX.")
    parts = ("encoder", "decoder") if model.config.is_encoder_decoder else ("decoder",)
    files = {part: folder / f"{part}.onnx" for part in parts}
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with torch.no_grad(), silence_warnings():
            model.set_attn_implementation("eager")  # the others branch on lengths, and some drop a soft cap
            _check(name, model, _export(name, model, files), files)
    except Exception as error:  # transformers, the exporter and the runtime share no base class
        for file in (file for path in files.values() for file in files_of(path)):
            file.unlink()
        if isinstance(error, InputError):
            raise
        if isinstance(error, GuardOnDataDependentSymNode):
            raise _refusal(name, "its code branches on a tensor's values, as dynamic RoPE scaling does.") from error
        raise _refusal(name, brief(root_cause(error), 300)) from error
    return files


def _refusal(name: str, cause: str) -> InputError:
    return InputError(f"{name} cannot be exported with a cache: {cause}")


def _export(name: str, model: Any, files: Mapping[str, Path]) -> CausalStep | CrossStep:
    source, prompt = _make_source(name, model, _TRACED_SOURCE), _make_tokens(model, _TRACED_PAST)
    returned = _run_whole(model, source, prompt, use_cache=True)
    if not caches_keys_and_values(returned):
        raise _refusal(name, "its state is not attention's keys and values alone.")
    longest = _position_limit(model) - 1  # a slice of a whole table has a guard of its own, for its strides
    cross: Tensors = {}
    step = CrossStep(model, returned.encoder_last_hidden_state.shape[-1]) if source else CausalStep(model)
    if source:
        encoder = CrossEncoder(model)
        free = {TOKENS: (1, _SOURCE)} if TOKENS in source else {}
        _write(name, encoder, source, free, [{_SOURCE: longest}], files["encoder"])
        cross = as_past(encoder(source))
    own = as_past(step({**step.make_inputs(prompt, 0), **cross}))
    inputs = {**step.make_inputs(_make_tokens(model, _TRACED_NEW), _TRACED_PAST), **own, **cross}
    free = {TOKENS: (1, _NEW), POSITIONS: (1, _NEW), MASK: (1, _TOTAL)}
    free |= dict.fromkeys(own, (2, _PAST)) | dict.fromkeys(cross, (2, _SOURCE))
    extremes = [{_NEW: new, _PAST: longest - new, _TOTAL: longest, _SOURCE: longest} for new in (2, longest - 2)]
    _write(name, step, inputs, free, extremes, files["decoder"])
    return step


def _write(
    name: str,
    module: Any,
    inputs: Tensors,
    free: Mapping[str, tuple[int, str]],
    extremes: Sequence[Mapping[str, int]],
    file: Path,
) -> None:
    """`free` has the axis and the name of each input's length. The trace must hold at the lengths in `extremes`."""
    inputs = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in inputs.items()}
    dims = {key: {free[key][0]: torch.export.Dim.DYNAMIC} if key in free else None for key in inputs}
    with redirect_stderr(io.StringIO()):  # a failure prints the graph
        program = torch.export.export(module.eval(), (inputs,), dynamic_shapes=(dims,))
    values = {node.name: node.meta["val"] for node in program.graph.find_nodes(op="placeholder")}
    traced = zip(inputs, program.graph_signature.user_inputs, strict=True)
    lengths = [(values[node].shape[free[key][0]].node, free[key][1]) for key, node in traced if key in free]
    _refuse_branches(name, lengths, extremes)
    names = {"input_names": list(inputs), "output_names": program.call_spec.out_spec.context}
    exported = torch.onnx.export(program, dynamo=True, opset_version=OPSET, verbose=False, **names).model
    tidy_export(exported, {str(size.expr): length for size, length in lengths})
    write_model(exported, file)


def _refuse_branches(name: str, lengths: Sequence[tuple[Any, str]], extremes: Sequence[Mapping[str, int]]) -> None:
    """A trace takes one side of each `if` on a length. torch notes those as guards, and ONNX drops the notes."""
    if not lengths:
        return
    shapes = lengths[0][0].shape_env
    asserts = [check for checks in shapes.deferred_runtime_asserts.values() for check in checks]
    guards = (shapes.replace(guard.expr) for guard in (*shapes.guards, *asserts))
    symbols = {symbol for size, _ in lengths for symbol in size.expr.free_symbols}
    for guard in (guard for guard in guards if guard.free_symbols <= symbols):
        for sizes in extremes:
            if not guard.subs({size.expr: sizes[length] for size, length in lengths}):
                condition = guard.subs({size.expr: length for size, length in lengths})
                raise _refusal(name, f"its code branches on a length, and would be right only while {condition}.")


def _check(name: str, model: Any, step: CausalStep | CrossStep, files: Mapping[str, Path]) -> None:
    """Step by step in ONNX Runtime, against one call of the model that uses no cache."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, torch.get_num_threads()
    sessions = {
        part: onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"]) for part, file in files.items()
    }

    def run(part: str, inputs: Tensors) -> Tensors:
        outputs = sessions[part].run(None, {key: np.asarray(x) for key, x in inputs.items()})
        return {port.name: x for port, x in zip(sessions[part].get_outputs(), outputs, strict=True)}

    growing = [port for port in sessions["decoder"].get_inputs() if _PAST in port.shape]
    empty = {port.name: np.zeros([0 if size == _PAST else size for size in port.shape], np.float32) for port in growing}
    for source_length, steps in ((1, (1, 1)), (min(_CHECKED_SOURCE, _position_limit(model)), _plan_steps(model))):
        source, tokens = _make_source(name, model, source_length), _make_tokens(model, sum(steps))
        wanted = _run_whole(model, source, tokens, use_cache=False).logits.numpy()
        spread = max(np.median(np.abs(row - np.median(row))) for row in wanted[0, :4])
        cache, past = empty | (as_past(run("encoder", source)) if source else {}), 0
        for new in steps:
            outputs = run("decoder", {**step.make_inputs(tokens[:, past : past + new], past), **cache})
            found, expected = outputs["logits"], wanted[:, past : past + new]
            if found.shape != expected.shape or not np.allclose(found, expected, 0, _MOST_ERROR * spread):
                raise _refusal(name, f"the export gives other logits than the model, for {new} tokens after {past}.")
            cache, past = cache | as_past(outputs), past + new


def _plan_steps(model: Any) -> tuple[int, ...]:
    """How many tokens each checked step takes. For a window too long to run, `_refuse_branches` must do."""
    config = model.config.get_text_config(decoder=True)
    windows = [size for key in _WINDOWS if isinstance(size := getattr(config, key, None), int)]
    window = max((size for size in windows if 0 < size <= _LONGEST_CHECKED_WINDOW), default=0)
    steps = (*_CHECKED_STEPS, window, 1, 2) if window else _CHECKED_STEPS
    ends = np.minimum(np.cumsum((0, *steps)), _position_limit(model))
    return tuple(int(new) for new in np.diff(ends) if new)


def _position_limit(model: Any) -> int:
    config = model.config.get_text_config(decoder=True)
    return next((size for key in _LIMITS if (size := getattr(config, key, None) or 0) > 0), _NO_LIMIT)


def _run_whole(model: Any, source: Tensors, tokens: Any, use_cache: bool) -> Any:
    return model(**source, **{"decoder_input_ids" if source else TOKENS: tokens}, use_cache=use_cache, return_dict=True)


def _make_tokens(model: Any, length: int) -> Any:
    vocabulary = model.config.get_text_config(decoder=True).vocab_size
    return torch.randint(vocabulary, (1, length), generator=torch.Generator().manual_seed(length))


def _make_source(name: str, model: Any, length: int) -> Tensors:
    """The encoder's input, if there is an encoder. Whisper's has a fixed length."""
    config, main, seeded = model.config, model.main_input_name, torch.Generator().manual_seed(length)
    if not config.is_encoder_decoder:
        return {}
    if main == TOKENS:
        return {main: torch.randint(model.get_input_embeddings().weight.shape[0], (1, length), generator=seeded)}
    if main == FEATURES and hasattr(config, "num_mel_bins") and hasattr(config, "max_source_positions"):
        return {main: torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions, generator=seeded)}
    raise _refusal(name, f"its encoder takes {main}. Only tokens, or a spectrogram like Whisper's, are supported.")
