"""Whisper. Its encoder also makes the keys and values that the decoder's cross-attention reads."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from narrowcast.backends.onnx.architectures.builder import FLOAT, INT64, Builder
from narrowcast.backends.onnx.architectures.checkpoint import Checkpoint
from narrowcast.data.drivers.speech import FEATURES, POSITIONS, ROWS


def write_whisper(checkpoint: Checkpoint, folder: Path) -> list[Path]:
    def builder(file: str, part: str) -> Builder:
        heads = checkpoint.setting(f"{part}_attention_heads")
        return Builder(checkpoint, folder / file, heads, checkpoint.setting("d_model") // heads)

    decoder = builder("model.onnx", "decoder")
    return [_decoder(decoder), _encoder(builder("encoder.onnx", "encoder"), decoder.heads, decoder.head_size)]


def _encoder(graph: Builder, decoder_heads: int, decoder_head_size: int) -> Path:
    setting, root = graph.checkpoint.setting, "model.encoder"
    x = graph.input(FEATURES, FLOAT, "batch", setting("num_mel_bins", 80), "frames")
    for name, stride in ((f"{root}.conv1", 1), (f"{root}.conv2", 2)):
        weights = graph.weight(f"{name}.weight"), graph.weight(f"{name}.bias")
        x = graph.op("Conv", f"{name}/Conv", x, *weights, kernel_shape=[3], pads=[1, 1], strides=[stride])
        x = graph.activation(name, x, "gelu")
    x = graph.op("Transpose", f"{root}/Transpose", x, perm=[0, 2, 1])
    x = graph.op("Gather", f"{root}/Rows", x, graph.input(ROWS, INT64, "source"), axis=1)
    name = f"{root}.embed_positions"
    x = graph.add(name, x, graph.look_up(name, graph.weight(f"{name}.weight"), graph.input(POSITIONS, INT64, "source")))
    for layer in range(setting("encoder_layers")):
        name = f"{root}.layers.{layer}.self_attn"
        normed = graph.layer_norm(f"{name}_layer_norm", x)
        qkv = [graph.linear(f"{name}.{part}_proj", normed) for part in "qkv"]
        attended = graph.self_attention(name, qkv, graph.head_size**-0.5, None)
        x = _feed_forward(graph, f"{root}.layers.{layer}", _add_attended(graph, name, x, attended))
    x = graph.layer_norm(f"{root}.layer_norm", x)
    graph.heads, graph.head_size = decoder_heads, decoder_head_size
    for layer in range(setting("decoder_layers")):
        name = f"model.decoder.layers.{layer}.encoder_attn"
        cache = [graph.by_head(name, graph.linear(f"{name}.{part}_proj", x)) for part in "kv"]
        graph.present(f"{layer}.encoder", cache, graph.heads, "source")
    return graph.write()


def _decoder(graph: Builder) -> Path:
    setting, root, scale = graph.checkpoint.setting, "model.decoder", graph.head_size**-0.5
    table, tokens = graph.weight(f"{root}.embed_tokens.weight"), graph.tokens()
    pasts = [graph.past(f"{layer}.decoder", graph.heads) for layer in range(setting("decoder_layers"))]
    new, every = graph.positions(tokens, pasts[0])
    mask, name = graph.causal_bias(graph.offsets(new, every)), f"{root}.embed_positions"
    x = graph.look_up(f"{root}.embed_tokens", table, tokens)
    x = graph.add(name, x, graph.look_up(name, graph.weight(f"{name}.weight"), new))
    for layer, past in enumerate(pasts):
        name = f"{root}.layers.{layer}.self_attn"
        normed = graph.layer_norm(f"{name}_layer_norm", x)
        query, key, value = (graph.linear(f"{name}.{part}_proj", normed) for part in "qkv")
        attended = graph.attention(name, query, graph.extend(layer, past, key, value), scale, mask)
        x = _add_attended(graph, name, x, attended)
        name = f"{root}.layers.{layer}.encoder_attn"
        query = graph.linear(f"{name}.q_proj", graph.layer_norm(f"{name}_layer_norm", x))
        attended = graph.attention(name, query, graph.past(f"{layer}.encoder", graph.heads, "source"), scale, None)
        x = _feed_forward(graph, f"{root}.layers.{layer}", _add_attended(graph, name, x, attended))
    graph.logits("proj_out", graph.layer_norm(f"{root}.layer_norm", x), table, setting("tie_word_embeddings", True))
    return graph.write()


def _add_attended(graph: Builder, attention: str, x: ir.Value, attended: ir.Value) -> ir.Value:
    return graph.add(attention, x, graph.linear(f"{attention}.out_proj", attended))


def _feed_forward(graph: Builder, block: str, x: ir.Value) -> ir.Value:
    wide = graph.linear(f"{block}.fc1", graph.layer_norm(f"{block}.final_layer_norm", x))
    wide = graph.activation(block, wide, graph.checkpoint.setting("activation_function", "gelu"))
    return graph.add(block, x, graph.linear(f"{block}.fc2", wide))
