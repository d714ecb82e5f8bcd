"""The plain export with a KV cache, step by step against transformers' own forward."""

import numpy as np
import onnx
import onnxruntime
import openvino
import pytest
import torch
import transformers

from narrowcast import InputError
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.torch.with_cache import export_with_cache
from narrowcast.data.drivers.decoder import Decoder, cast_feed, from_tokens

VOCABULARY = 96
COMMON = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
GEMMA = {**SIZES, "num_key_value_heads": 2, "head_dim": 8, "intermediate_size": 48, "sliding_window": 4}
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 4, "decoder_start_token_id": 0}
WHISPER = {
    **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in (("layers", 1), ("attention_heads", 4))},
    **{"d_model": 32, "num_mel_bins": 8, "max_source_positions": 20, "decoder_start_token_id": 1, "init_std": 0.2},
}
# The class, its config, and how many weights the decoder multiplies by, with the head.
MODELS = {
    "gemma2": ("Gemma2ForCausalLM", {**GEMMA, "num_hidden_layers": 2, "initializer_range": 0.2}, 15),
    "t5": ("T5ForConditionalGeneration", T5, 9),
    "whisper": ("WhisperForConditionalGeneration", WHISPER, 9),
}


def save_model(folder, kind, settings):
    torch.manual_seed(0)
    kind = getattr(transformers, kind)
    model = kind(kind.config_class(**COMMON, **settings, attn_implementation="eager")).eval()
    model.save_pretrained(folder)
    return model


def open_in_ort(file):
    session = onnxruntime.InferenceSession(file)
    return lambda feed: session.run(None, feed)


def open_in_openvino(file):
    compiled = openvino.Core().compile_model(file, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feed: list(compiled(feed).to_tuple())


@pytest.fixture(scope="module", params=MODELS)
def exported(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    kind, settings, weights = MODELS[request.param]
    return save_model(folder, kind, settings), export_with_cache(str(folder), folder / "export"), weights


@pytest.mark.parametrize("open_file", [open_in_ort, open_in_openvino])
def test_steps_of_any_length_give_the_models_logits(exported, open_file, tmp_path):
    model, files, _ = exported
    network, run = OnnxNetwork(files["decoder"], tmp_path), open_file(files["decoder"])
    torch.manual_seed(1)
    tokens = torch.randint(VOCABULARY, (1, 40))
    cache = {s.name: np.zeros((*s.shape[:2], 0, s.shape[3])) for s in network.inputs if len(s.shape) == 4}

    def keep(outputs, arrays):
        cache.update({s.name.replace("present", "past_key_values"): x for s, x in zip(outputs, arrays, strict=True)})

    if model.config.is_encoder_decoder:
        main = model.main_input_name
        source = torch.randint(VOCABULARY, (1, 150)) if main == "input_ids" else torch.randn(1, 8, 40)
        keep(OnnxNetwork(files["encoder"], tmp_path).outputs, open_file(files["encoder"])({main: source.numpy()}))
        wanted = model(source, decoder_input_ids=tokens).logits
    else:
        wanted = model(tokens).logits
    found, past = [], 0
    for new in (2, 1, 1, 1, 9, 1, 25):
        step = from_tokens(tokens[:, past : past + new].numpy(), past)
        logits, *presents = run(cast_feed(network.inputs, step | cache))
        keep(network.outputs[1:], presents)
        found.append(logits)
        past += new
    np.testing.assert_allclose(np.concatenate(found, 1), wanted.detach().numpy(), rtol=0, atol=2e-4)


def test_the_decoder_is_recognized_and_its_weights_are_found(exported, tmp_path):
    model, files, weights = exported
    network = OnnxNetwork(files["decoder"], tmp_path)
    decoder = Decoder.of(network.inputs, network.outputs)
    assert decoder.logits == 0 and decoder.follows_encoder == model.config.is_encoder_decoder
    assert decoder.state == [spec.name for spec in network.outputs[1:]]
    assert sum(layer.type.name == "matmul" for layer in network.layers()) == weights
    assert list(files) == (["encoder", "decoder"] if model.config.is_encoder_decoder else ["decoder"])
    for file in files.values():
        assert all(node.domain == "" and node.op_type != "If" for node in onnx.load(file).graph.node)


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("MambaForCausalLM", SIZES, "not attention's keys and values"),
        ("GPT2Model", SIZES, "GPT2Model, which does not generate"),
        ("MixtralForCausalLM", GEMMA, "mixture of experts"),
    ],
)
def test_other_kinds_of_model_are_refused(kind, settings, message, tmp_path):
    save_model(tmp_path, kind, settings)
    with pytest.raises(InputError, match=message):
        export_with_cache(str(tmp_path), tmp_path / "export")


@pytest.mark.parametrize(
    ("mlp", "message"),
    [
        (lambda x: x.flip(1), "other logits than the model"),  # it reads later tokens
        (lambda x: -x if x.shape[1] > 1000 else x, "right only while sequence_length <= 1000"),
        (lambda x: -x if x.sum() > 0 else x, "branches on a tensor's values"),
    ],
)
def test_an_export_that_would_be_wrong_is_refused(mlp, message, tmp_path, monkeypatch):
    save_model(tmp_path, "GPT2LMHeadModel", SIZES)
    monkeypatch.setattr(transformers.models.gpt2.modeling_gpt2.GPT2MLP, "forward", staticmethod(mlp))
    with pytest.raises(InputError, match=message):
        export_with_cache(str(tmp_path), tmp_path / "export")
    assert not list((tmp_path / "export").iterdir())
