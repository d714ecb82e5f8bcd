import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.backends.onnx.analysis.padding import find_padding
from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.layers.registry import find_layers
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.attention import find_attention
from narrowcast.backends.onnx.passes.unpadding import unpad
from narrowcast.backends.onnx.pipeline import run_passes
from narrowcast.quantization.passes import Pass
from narrowcast.quantization.unpadding import Padding, Unpadding

from building import ORT, Calibrated, recipe_of
from encoders import BIASES, HEADS, WRONG_BIASES, WRONG_HEADS, encoder, feeds_of
from graphs import error_energy, ops, run, saved

FILL = -7.0
RIGHT_PADDED = feeds_of("11100000", "11111000", "10000000")
CALLS = [
    RIGHT_PADDED,
    feeds_of("00000111", "00011111", "00000001"),
    feeds_of("10100100", "10000110", "11000000"),
    feeds_of("01000100", "00000110", "11000000"),
    feeds_of("11100000", "00000000", "11000000"),
    feeds_of("00000000", "00000000", "00000000"),
    feeds_of("11111111", "11111111", "11111111"),
]


def prepared(model, folder):
    return OnnxNetwork(saved(model, folder / "model.onnx"), folder)._prepared


def unpadded(model, pack):
    unpadding = Unpadding("mask", pack, tuple((name, FILL) for name in find_padding(model).outputs))
    model = model.clone()
    run_passes(model, [Pass("unpad", lambda model: unpad(model, unpadding)), Pass("infer_shapes", infer_shapes)])
    return model


@pytest.mark.parametrize("fixed", [False, True])
@pytest.mark.parametrize(
    ("bias", "head"), [*((bias, "hidden") for bias in BIASES), *(("causal", head) for head in list(HEADS)[1:])]
)
def test_real_tokens_keep_their_values(bias, head, fixed, tmp_path):
    model = prepared(original := encoder(bias, head, fixed), tmp_path)
    versions = [ir.serde.serialize_model(unpadded(model, pack)) for pack in (False, True)]
    for rewritten in versions:
        onnx.checker.check_model(rewritten, full_check=True)
        assert (rewritten.graph.input, rewritten.graph.output) == (original.graph.input, original.graph.output)
    for feeds in CALLS if fixed else [*CALLS, feeds_of("1"), feeds_of("110")]:
        (wanted,) = run(original, feeds)
        if head in ("hidden", "logits", "tokens last", "flattened"):
            (wanted.swapaxes(1, 2) if head == "tokens last" else wanted)[feeds["mask"] == 0] = FILL
        for rewritten in versions:
            np.testing.assert_allclose(run(rewritten, feeds)[0], wanted, rtol=1e-4, atol=2e-5, strict=True)


@pytest.mark.parametrize("head", ["hidden", "mean", "first"])
@pytest.mark.parametrize(("pack", "rows"), [(False, (3, 5)), (True, (1, 9))])
def test_layers_run_without_padding(head, pack, rows, tmp_path):
    model = ir.serde.serialize_model(unpadded(prepared(encoder("flat", head), tmp_path), pack))
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in ("up0", "p0"))
    assert [output.shape for output in run(model, RIGHT_PADDED)[1:]] == [(*rows, 32), (3, 2, 5, 5)]


@pytest.mark.parametrize(("head", "outputs"), [("logits", {"y": (0, 1)}), ("tokens last", {"y": (0, 2)}), ("mean", {})])
def test_the_outputs_that_padding_reaches_are_named(head, outputs, tmp_path):
    assert find_padding(prepared(encoder(head=head), tmp_path)) == Padding("mask", outputs)


@pytest.mark.parametrize(
    ("bias", "head"), [*((bias, "hidden") for bias in WRONG_BIASES), *(("flat", head) for head in WRONG_HEADS)]
)
def test_it_declines_where_padding_may_count(bias, head, tmp_path):
    model = prepared(encoder(bias, head), tmp_path)
    assert find_padding(model) is None
    with pytest.raises(ValueError, match=r"may carry padding into real tokens|does not hold floats for each token"):
        unpad(model, Unpadding("mask"))


@pytest.mark.parametrize(
    ("unpadding", "message"),
    [
        (Unpadding("other"), "no input 'other'"),
        (Unpadding("ids", fills=(("y", 0.0),)), "Softmax 'p0_node' may carry"),
        (Unpadding("mask"), r"reaches the outputs \['y'\]"),
    ],
)
def test_an_unpadding_that_does_not_fit_is_refused(unpadding, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        unpad(prepared(encoder(), tmp_path), unpadding)


@pytest.mark.parametrize("pack", [False, True])
def test_layers_and_attention_keep_their_names(pack, tmp_path):
    def names(model):
        layers = {found.layer.name for found in find_layers(model.graph)}
        return layers, [found.name for found in find_attention(model.graph)]

    model = prepared(encoder("flat"), tmp_path)
    assert names(unpadded(model, pack)) == names(model)
    assert names(model)[1] == ["p0_node", "p1_node"]


@pytest.mark.parametrize("bias", ["arithmetic", "flat", "causal"])
@pytest.mark.parametrize(("pack", "kernel"), [(False, "QAttention"), (True, "Attention")])
def test_attention_still_fuses_in_int8(bias, pack, kernel, tmp_path):
    model = ir.serde.serialize_model(unpadded(prepared(encoder(bias), tmp_path), pack))
    calibrated = Calibrated(model, CALLS, tmp_path)
    file = calibrated.build(ORT, calibrated.plan(ORT, recipe_of(ORT, "qoperator")))
    assert ops(onnx.load(file))[kernel] == 2
    real = RIGHT_PADDED["mask"] == 1
    assert error_energy([run(model, RIGHT_PADDED)[0][real]], [run(file, RIGHT_PADDED)[0][real]]) < 0.01
