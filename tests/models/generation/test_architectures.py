"""The fused form of each architecture, against transformers' own module."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from narrowcast.backends.onnx.architectures.checkpoint import Checkpoint, Unfusable, find_weights
from narrowcast.backends.onnx.architectures.registry import write_fused
from narrowcast.data.drivers.script import KEPT, SCORED
from narrowcast.errors import InputError
from narrowcast.models.generation.opening import open_generating
from narrowcast.runtimes.context import Context
from narrowcast.runtimes.generation.manifest import Manifest
from narrowcast.runtimes.generation.runtime import generating
from narrowcast.runtimes.registry import find_target

from generators import VOCABULARY, logits_of, save_model

_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}
CASES = [
    ("llama", {}),
    ("llama", {"rope_parameters": _LLAMA3, "attention_bias": True, "mlp_bias": True}),
    ("mistral", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
    ("qwen2", {}),
    ("qwen3", {}),
    ("gpt2", {}),
    ("t5", {}),
    ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False, "relative_attention_max_distance": 20}),
    ("whisper", {}),
]


def open_float(folder, scratch, target):
    network = open_generating(str(folder), Context(scratch), {}).network
    assert network.plain_reason is None
    manifest = Manifest.read(network.source)
    for graph in filter(None, (manifest.decoder, manifest.encoder)):
        graph.target, graph.options = target, dict(find_target(target).capabilities.float_options)
    network.source.write_text(manifest.to_text())
    return generating(find_target(target)).runtime.open(network.source, {}, 1)


@pytest.mark.parametrize("target", ["ort-cpu", "openvino-cpu"])
@pytest.mark.parametrize(("kind", "changes"), CASES)
def test_a_prompt_and_its_decode_steps_give_the_modules_logits(tmp_path, kind, changes, target):
    model, random = save_model(tmp_path / "model", kind, **changes), np.random.default_rng(0)
    tokens = random.integers(VOCABULARY, size=(1, 20 if kind == "whisper" else 150))
    feeds = {"input_ids": tokens}
    if kind == "t5":
        feeds = {"input_ids": random.integers(VOCABULARY, size=(1, 140)), "decoder_input_ids": tokens}
    if kind == "whisper":
        feeds = {"input_features": random.standard_normal((1, 80, 400), np.float32), "decoder_input_ids": tokens}
    wanted, run = logits_of(model, **feeds), open_float(tmp_path / "model", tmp_path, target)

    np.testing.assert_allclose(run(feeds)[0], wanted, atol=2e-4)
    for _ in range(2):  # the second call rewinds the first one's cache
        [steps] = run(feeds | {SCORED: np.array(6), KEPT: np.array(9)})
        np.testing.assert_allclose(steps, wanted[:, -6:], atol=2e-4)


def test_weights_in_bf16_and_in_shards(tmp_path):
    model = save_model(tmp_path / "model", "llama").to(torch.bfloat16)
    (tmp_path / "model/model.safetensors").unlink()
    model.save_pretrained(tmp_path / "model", max_shard_size="50KB")
    assert len(find_weights(str(tmp_path / "model"))) > 1
    feeds = {"input_ids": np.arange(10, 30)[None]}
    wanted = logits_of(type(model).from_pretrained(tmp_path / "model", dtype="float32"), **feeds)
    np.testing.assert_allclose(open_float(tmp_path / "model", tmp_path, "ort-cpu")(feeds)[0], wanted, atol=2e-4)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("mistral", {"sliding_window": 16}, "sliding window"),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e4}}, "rotary .* yarn"),
        ("llama", {"hidden_act": "relu2"}, "activation is relu2"),
        ("llama", {"num_attention_heads": 8}, "8 channels"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scales its attention"),
        ("gpt2", {"add_cross_attention": True}, "no place for its weight .*crossattention"),
    ],
)
def test_what_the_fused_form_would_get_wrong_is_declined(tmp_path, kind, changes, reason):
    save_model(tmp_path, kind, **changes)
    checkpoint = Checkpoint(json.loads((tmp_path / "config.json").read_text()), find_weights(str(tmp_path)))
    with pytest.raises(Unfusable, match=reason):
        write_fused(checkpoint, tmp_path)


def test_a_missing_weight_and_a_cut_file_are_named(tmp_path):
    save_model(tmp_path, "gpt2")
    file, config = tmp_path / "model.safetensors", json.loads((tmp_path / "config.json").read_text())
    save_file({name: array for name, array in load_file(file).items() if "ln_f" not in name}, file)
    with pytest.raises(Unfusable, match=r"no weight transformer\.ln_f"):
        write_fused(Checkpoint(config, [file]), tmp_path)
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(InputError, match=r"model\.safetensors cannot be read"):
        Checkpoint(config, [file])
