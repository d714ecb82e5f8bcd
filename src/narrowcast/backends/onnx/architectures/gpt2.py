"""GPT-2."""

from __future__ import annotations

from pathlib import Path

import onnx_ir as ir

from narrowcast.backends.onnx.architectures.builder import INT64, Builder
from narrowcast.backends.onnx.architectures.checkpoint import Checkpoint, Unfusable


def write_gpt2(checkpoint: Checkpoint, folder: Path) -> list[Path]:
    setting = checkpoint.setting
    if setting("scale_attn_by_inverse_layer_idx", False) or not setting("scale_attn_weights", True):
        raise Unfusable("it scales its attention in another way")
    heads, epsilon = setting("n_head"), setting("layer_norm_epsilon", 1e-5)
    if (head_size := setting("n_embd") // heads) % 8:
        raise Unfusable(f"its heads have {head_size} channels, and the kernel takes multiples of 8")
    graph = Builder(checkpoint, folder / "model.onnx", heads, head_size)
    root = "transformer." if "transformer.wte.weight" in checkpoint else ""

    def linear(name: str, x: ir.Value) -> ir.Value:
        """Its weights are stored as [inputs, outputs]."""
        return graph.matmul(name, x, checkpoint[f"{name}.weight"], checkpoint[f"{name}.bias"])

    table = graph.weight(f"{root}wte.weight")
    x, lengths = graph.look_up(f"{root}wte", table, graph.tokens()), graph.lengths()
    positions = graph.input("position_ids", INT64, "batch", "new")
    x = graph.add(f"{root}wpe", x, graph.look_up(f"{root}wpe", graph.weight(f"{root}wpe.weight"), positions))
    for layer in range(setting("n_layer")):
        block = f"{root}h.{layer}"
        qkv = linear(f"{block}.attn.c_attn", graph.layer_norm(f"{block}.ln_1", x, epsilon))
        attended = graph.cached_attention(f"{block}.attn", layer, [qkv], lengths, heads, None)
        x = graph.add(f"{block}.attn", x, linear(f"{block}.attn.c_proj", attended))
        wide = linear(f"{block}.mlp.c_fc", graph.layer_norm(f"{block}.ln_2", x, epsilon))
        wide = graph.activation(f"{block}.mlp", wide, setting("activation_function", "gelu_new"))
        x = graph.add(f"{block}.mlp", x, linear(f"{block}.mlp.c_proj", wide))
    graph.logits("lm_head", graph.layer_norm(f"{root}ln_f", x, epsilon), table, setting("tie_word_embeddings", True))
    checkpoint.ignore(".attn.bias", ".attn.masked_bias")
    return [graph.write()]
