"""T5, with or without a gated FFN. Its encoder also makes the keys and values for the decoder's cross-attention."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx_ir as ir

from narrowcast.backends.onnx.architectures.builder import Builder
from narrowcast.backends.onnx.architectures.checkpoint import Checkpoint


def write_t5(checkpoint: Checkpoint, folder: Path) -> list[Path]:
    sizes = checkpoint.setting("num_heads"), checkpoint.setting("d_kv")
    layers = checkpoint.setting("num_decoder_layers", checkpoint.setting("num_layers"))
    decoder, encoder = (Builder(checkpoint, folder / file, *sizes) for file in ("model.onnx", "encoder.onnx"))
    files = [_decoder(decoder, layers), _encoder(encoder, layers)]
    checkpoint.ignore("embed_tokens.weight", "EncDecAttention.relative_attention_bias.weight")
    return files


def _encoder(graph: Builder, decoder_layers: int) -> Path:
    tokens = graph.tokens("source")
    x = graph.look_up("encoder.embed_tokens", graph.weight("shared.weight"), tokens)
    positions = graph.range("positions", None, graph.size("positions", tokens, 1))
    bias = _position_bias(graph, "encoder", graph.offsets(positions, positions))
    for layer in range(graph.checkpoint.setting("num_layers")):
        name = f"encoder.block.{layer}.layer.0.SelfAttention"
        normed = _norm(graph, name, x)
        attended = graph.self_attention(name, [graph.linear(f"{name}.{part}", normed) for part in "qkv"], 1.0, bias)
        x = graph.add(name, x, graph.linear(f"{name}.o", attended))
        x = _feed_forward(graph, f"encoder.block.{layer}.layer.1.DenseReluDense", x)
    x = graph.rms_norm("encoder.final_layer_norm", x, _epsilon(graph))
    for layer in range(decoder_layers):
        name = f"decoder.block.{layer}.layer.1.EncDecAttention"
        cache = [graph.by_head(name, graph.linear(f"{name}.{part}", x)) for part in "kv"]
        graph.present(f"{layer}.encoder", cache, graph.heads, "source")
    return graph.write()


def _decoder(graph: Builder, layers: int) -> Path:
    setting, table, tokens = graph.checkpoint.setting, graph.weight("shared.weight"), graph.tokens()
    pasts = [graph.past(f"{layer}.decoder", graph.heads) for layer in range(layers)]
    offsets = graph.offsets(*graph.positions(tokens, pasts[0]))
    bias = graph.add("causal_mask", _position_bias(graph, "decoder", offsets), graph.causal_bias(offsets))
    x = graph.look_up("decoder.embed_tokens", table, tokens)
    for layer, past in enumerate(pasts):
        name = f"decoder.block.{layer}.layer.0.SelfAttention"
        normed = _norm(graph, name, x)
        query, key, value = (graph.linear(f"{name}.{part}", normed) for part in "qkv")
        attended = graph.attention(name, query, graph.extend(layer, past, key, value), 1.0, bias)
        x = graph.add(name, x, graph.linear(f"{name}.o", attended))
        name = f"decoder.block.{layer}.layer.1.EncDecAttention"
        query = graph.linear(f"{name}.q", _norm(graph, name, x))
        attended = graph.attention(name, query, graph.past(f"{layer}.encoder", graph.heads, "source"), 1.0, None)
        x = graph.add(name, x, graph.linear(f"{name}.o", attended))
        x = _feed_forward(graph, f"decoder.block.{layer}.layer.2.DenseReluDense", x)
    x, tied = graph.rms_norm("decoder.final_layer_norm", x, _epsilon(graph)), setting("tie_word_embeddings", True)
    if setting("scale_decoder_outputs", tied):
        x = graph.op("Mul", "lm_head/Scale", x, graph.number("lm_head.scale", setting("d_model") ** -0.5))
    graph.logits("lm_head", x, table, tied)
    return graph.write()


def _epsilon(graph: Builder) -> float:
    return float(graph.checkpoint.setting("layer_norm_epsilon", 1e-6))


def _norm(graph: Builder, module: str, x: ir.Value) -> ir.Value:
    return graph.rms_norm(f"{module.rpartition('.')[0]}.layer_norm", x, _epsilon(graph))


def _feed_forward(graph: Builder, name: str, x: ir.Value) -> ir.Value:
    kind, normed = graph.checkpoint.setting("feed_forward_proj", "relu"), _norm(graph, name, x)
    usual = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    activation = graph.checkpoint.setting("dense_act_fn", usual)
    if kind.startswith("gated-"):
        gate = graph.activation(name, graph.linear(f"{name}.wi_0", normed), activation)
        wide = graph.op("Mul", f"{name}/Mul", gate, graph.linear(f"{name}.wi_1", normed))
    else:
        wide = graph.activation(name, graph.linear(f"{name}.wi", normed), activation)
    return graph.add(name, x, graph.linear(f"{name}.wo", wide))


def _position_bias(graph: Builder, part: str, offsets: ir.Value) -> ir.Value:
    """[1, heads, queries, keys], from a table with a column for each offset. Beyond its ends, all are alike."""
    checkpoint, name = graph.checkpoint, f"{part}.block.0.layer.0.SelfAttention.relative_attention_bias"
    by_bucket, reach = checkpoint[f"{name}.weight"], checkpoint.setting("relative_attention_max_distance", 128)
    table = by_bucket[_buckets(np.arange(-reach, reach + 1), len(by_bucket), reach, part == "encoder")].T[None]
    within = graph.op("Clip", name, offsets, graph.integers(name, -reach), graph.integers(name, reach))
    columns = graph.add(name, within, graph.integers(name, reach))
    return graph.op("Gather", name, graph.constant(name, table), columns, axis=2)


def _buckets(offsets: np.ndarray, count: int, reach: int, both_ways: bool) -> np.ndarray:
    """Near offsets have a bucket each, and far ones share theirs on a logarithmic scale."""
    count //= 2 if both_ways else 1
    distance, near = np.abs(offsets) if both_ways else np.maximum(-offsets, 0), count // 2
    # In f32, as the model was trained: several distances lie on the edge between two buckets.
    share = np.log(np.maximum(distance, near).astype(np.float32) / near) / np.float32(np.log(reach / near))
    far = np.minimum(near + (share * (count - near)).astype(int), count - 1)
    return np.asarray(np.where(distance < near, distance, far) + count * (both_ways & (offsets > 0)))
