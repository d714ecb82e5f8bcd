"""Llama, and the models that share its blocks: Mistral, SmolLM2, Qwen2 and Qwen3."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.architectures.builder import FLOAT, Builder, Pair
from narrowcast.backends.onnx.architectures.checkpoint import Checkpoint, Unfusable

_MISTRAL_WINDOW = 4096


def write_llama(checkpoint: Checkpoint, folder: Path) -> list[Path]:
    setting, config = checkpoint.setting, checkpoint.config
    is_mistral, limit = config["model_type"] == "mistral", setting("max_position_embeddings")
    window = config.get("sliding_window", _MISTRAL_WINDOW) if is_mistral or config.get("use_sliding_window") else None
    if (window and window < limit) or "sliding_attention" in setting("layer_types", ()):
        raise Unfusable("its attention has a sliding window")
    heads, epsilon = setting("num_attention_heads"), setting("rms_norm_eps")
    shared_heads, head_size = (
        setting("num_key_value_heads", heads),
        setting("head_dim", setting("hidden_size") // heads),
    )
    if head_size % 16:
        raise Unfusable(f"its heads have {head_size} channels, and the kernel takes multiples of 16")
    graph = Builder(checkpoint, folder / "model.onnx", heads, head_size)
    table = graph.weight("model.embed_tokens.weight")
    x = graph.look_up("model.embed_tokens", table, graph.tokens())
    lengths, rotary = graph.lengths(), _rotary_tables(graph, _frequencies(checkpoint, head_size), limit)
    for layer in range(setting("num_hidden_layers")):
        block = f"model.layers.{layer}"
        attention, mlp = f"{block}.self_attn", f"{block}.mlp"
        qkv = _project(graph, attention, graph.rms_norm(f"{block}.input_layernorm", x, epsilon), epsilon)
        attended = graph.cached_attention(attention, layer, qkv, lengths, shared_heads, rotary)
        x = graph.add(attention, x, graph.linear(f"{attention}.o_proj", attended))
        normed = graph.rms_norm(f"{block}.post_attention_layernorm", x, epsilon)
        gate = graph.activation(mlp, graph.linear(f"{mlp}.gate_proj", normed), setting("hidden_act", "silu"))
        gated = graph.op("Mul", f"{mlp}/Mul", gate, graph.linear(f"{mlp}.up_proj", normed))
        x = graph.add(mlp, x, graph.linear(f"{mlp}.down_proj", gated))
    graph.logits("lm_head", graph.rms_norm("model.norm", x, epsilon), table, setting("tie_word_embeddings", False))
    checkpoint.ignore("rotary_emb.inv_freq")
    return [graph.write()]


def _project(graph: Builder, attention: str, x: ir.Value, epsilon: float) -> list[ir.Value]:
    parts = [f"{attention}.{part}_proj" for part in "qkv"]
    if f"{attention}.q_norm.weight" not in graph.checkpoint:
        return [graph.linear(f"{attention}.qkv_proj", x, parts)]
    qkv = [graph.linear(part, x) for part in parts]
    for place, name in enumerate((f"{attention}.q_norm", f"{attention}.k_norm")):
        by_head = graph.op("Reshape", name, qkv[place], graph.integers(name, [0, 0, -1, graph.head_size]))
        qkv[place] = graph.op("Reshape", name, graph.rms_norm(name, by_head, epsilon), graph.integers(name, [0, 0, -1]))
    return qkv


def _frequencies(checkpoint: Checkpoint, head_size: int) -> np.ndarray:
    """The angle by which each pair of channels turns from one position to the next."""
    config = checkpoint.config
    rope = {**config, **(config.get("rope_scaling") or config.get("rope_parameters") or {})}
    kind = rope.get("rope_type") or rope.get("type") or "default"
    if kind not in ("default", "linear", "llama3") or (rope.get("partial_rotary_factor") or 1) != 1:
        raise Unfusable(f"its rotary embedding is {'partial' if kind == 'default' else kind}")
    frequencies = np.asarray((rope.get("rope_theta") or 1e4) ** -(np.arange(0, head_size, 2) / head_size))
    if kind == "default":
        return frequencies
    kept = np.zeros_like(frequencies)
    if kind == "llama3":  # fast pairs stay as they are, slow ones are stretched, and those between are blended
        turns = rope["original_max_position_embeddings"] * frequencies / (2 * np.pi)
        kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.asarray(frequencies * (kept + (1 - kept) / rope["factor"]))


def _rotary_tables(graph: Builder, frequencies: np.ndarray, limit: int) -> Pair:
    """As ops that the runtime folds when it loads. For a long context the tables would outweigh several layers."""
    name = "rotary"
    positions = graph.cast(name, graph.range(name, None, graph.integers(name, limit)), FLOAT)
    column = graph.op("Unsqueeze", name, positions, graph.integers(name, [1]))
    angles = graph.op("Mul", name, column, graph.constant(name, frequencies.astype(np.float32)))
    return graph.op("Cos", name, angles), graph.op("Sin", name, angles)
