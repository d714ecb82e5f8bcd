"""Depthwise convolutions, SiLU, hard-swish and squeeze-and-excite in int8."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

from narrowcast.formats.format import F32, INT8_WEIGHTS
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.plan import cpu_features
from narrowcast.quantization.quantizer import Quantizer
from narrowcast.store.plan_file import PlanFile

from building import ORT, Calibrated, recipe_of, recipes_of
from graphs import assert_same, convnet, convnet_feeds, error_energy, normal, ops, parse, run

GATES = {
    "silu": "{0}_gate = Sigmoid({0}) {0}_lit = Mul({0}, {0}_gate)",
    "hard-swish": "{0}_lit = HardSwish({0})",
}
SPELLINGS = {
    "{0}_gate = HardSigmoid({0}) {0}_lit = Mul({0}_gate, {0})": True,
    "{0}_a = Add({0}, three) {0}_b = Clip({0}_a, zero, six) {0}_c = Mul({0}, {0}_b) {0}_lit = Div({0}_c, six)": True,
    "{0}_a = Add({0}, three) {0}_b = Clip({0}_a, zero, six) {0}_c = Div({0}_b, six) {0}_lit = Mul({0}_c, {0})": True,
    "{0}_a = Add({0}, three) {0}_b = Clip({0}_a, zero, six) {0}_c = Div({0}_b, three) {0}_lit = Mul({0}_c, {0})": False,
}
*FEEDS, UNSEEN = [{"x": normal(8, 8, 8, 8, seed=seed)} for seed in range(9)]
INTEGER = recipe_of(ORT, "qoperator")


def mobile_block(gate, spread=40, outputs="", width=16):
    """The channels of both hidden tensors differ in size by `spread`, and matter alike."""
    sizes = np.geomspace(10 / spread, 10, width, dtype=np.float32)
    return parse(
        f"""block (float[8, 8, 8, 8] x) => (float[8, 8, 8, 8] y {outputs}) {{
            wide = Conv(x, w1)  {gate.format("wide")}
            deep = Conv<group = {width}, pads = [1, 1, 1, 1]>(wide_lit, w2)  {gate.format("deep")}
            mean = ReduceMean(deep_lit, positions)  few = Conv(mean, w3)  few_lit = Relu(few)
            many = Conv(few_lit, w4)  shares = HardSigmoid(many)  excited = Mul(deep_lit, shares)
            y = Conv(excited, w5)
        }}""",
        w1=normal(width, 8, 1, 1, scale=0.35) * sizes[:, None, None, None],
        w2=normal(width, 1, 3, 3, scale=0.5),
        w3=normal(4, width, 1, 1, scale=0.5) / sizes[:, None, None],
        w4=normal(width, 4, 1, 1, scale=0.5),
        w5=normal(8, width, 1, 1) / sizes[:, None, None],
        positions=[2, 3],
        zero=0.0,
        three=3.0,
        six=6.0,
    )


def error_of(model, file, target=ORT, plan=None):
    runner = target.runtime.open(file, dict(plan.options) if plan else {}, 1)
    return error_energy(run(model, UNSEEN), runner(UNSEEN))


@pytest.fixture(scope="module", params=GATES)
def block(request, tmp_path_factory):
    model = mobile_block(GATES[request.param])
    return model, Calibrated(model, FEEDS, tmp_path_factory.mktemp("block"))


@pytest.mark.parametrize("equalize", [False, True])
def test_a_block_stays_in_integers_and_computes_what_its_qdq_form_says(block, equalize):
    calibrated = block[1]
    plan = calibrated.plan(ORT, INTEGER, equalize_gate=equalize)
    fused, spelled = (calibrated.build(ORT, replace(plan, form=form)) for form in ("qoperator", "qdq"))
    others = {op: count for op, count in ops(onnx.load(fused)).items() if not op.startswith("QLinear")}
    assert others.pop("HardSigmoid", 0) <= 1  # that of squeeze-and-excite, on one value for each channel
    assert others.keys() == {"QuantizeLinear", "DequantizeLinear"} and max(others.values()) <= 2
    assert error_energy(run(spelled, UNSEEN), run(fused, UNSEEN)) < 1e-4


def test_equalizing_through_gates_saves_small_channels(block, target):
    model, calibrated = block
    plans = [calibrated.plan(target, recipes_of(target)[0], equalize_gate=setting) for setting in (False, "auto")]
    plain, equalized = (error_of(model, calibrated.build(target, plan), target, plan) for plan in plans)
    assert equalized < min(plain / 2, 0.01)


@pytest.mark.parametrize(("spelling", "is_gate"), SPELLINGS.items())
def test_hard_gates_are_known_however_they_are_spelled(spelling, is_gate, tmp_path):
    model = mobile_block(spelling, spread=4)
    calibrated = Calibrated(model, FEEDS, tmp_path)
    file = calibrated.build(ORT, calibrated.plan(ORT, INTEGER))
    assert ops(onnx.load(file))["QLinearMul"] == (3 if is_gate else 0)
    assert error_of(model, file) < 0.005


def test_any_one_layer_can_fall_back_between_equalized_ones(tmp_path):
    model = mobile_block(GATES["silu"], spread=4)
    calibrated = Calibrated(model, FEEDS, tmp_path)
    plan = calibrated.plan(ORT, INTEGER, equalize_gate=1.0)
    for layer in sorted(plan.integer_layers):
        assert error_of(model, calibrated.build(ORT, plan.widen({layer: ""}, F32))) < 0.005, layer


@pytest.mark.parametrize(("outputs", "groups"), [("", 32), (", float[8, 24, 1, 1] shares", 24)])
def test_depthwise_channels_are_padded_unless_they_can_be_seen(outputs, groups, tmp_path):
    calibrated = Calibrated(mobile_block(GATES["hard-swish"], outputs=outputs, width=24), FEEDS, tmp_path)
    plan = calibrated.plan(ORT, INTEGER, equalize_gate=True)
    others = [step for step in ORT.capabilities.passes() if step.name != "pad_depthwise"]
    plain = calibrated.network.build(CalibratedPlan(plan, calibrated.statistics), others)
    padded = onnx.load(calibrated.build(ORT, plan))
    assert {given.i for node in padded.graph.node for given in node.attribute if given.name == "group"} == {groups}
    assert_same(onnx.load(plain), padded, UNSEEN)


def test_a_stored_plan_builds_the_same_file(block):
    calibrated = block[1]
    plan = calibrated.plan(ORT, INTEGER, equalize_gate=True)
    stored = PlanFile.model_validate_json(PlanFile.of(ORT.name, plan, calibrated.statistics, "").model_dump_json())
    quantizer = Quantizer(calibrated.network)
    again = quantizer.build(
        quantizer.validate(stored.plan, stored.statistics, ORT.capabilities), ORT.capabilities.passes()
    )
    assert again.read_bytes() == calibrated.build(ORT, plan).read_bytes()


def test_a_gates_input_is_clipped_only_if_nothing_else_reads_it(tmp_path):
    lows = []
    for index, outputs in enumerate(("", ", float[8, 16, 8, 8] wide")):
        (folder := tmp_path / str(index)).mkdir()
        lows.append(
            Calibrated(mobile_block(GATES["hard-swish"], outputs=outputs), FEEDS, folder).statistics["wide"].low.min()
        )
    assert lows[0] == pytest.approx(-3) and lows[1] < -20


@pytest.mark.parametrize(("channels", "size"), [(16, 3), (64, 5), (20, 3), (3, 1)])
def test_depthwise_kernels_take_eight_bit_weights_without_saturating(channels, size, target, tmp_path):
    """Every weight is the largest, and so is nearly every input."""
    model = parse(
        f"""g (float[1, {channels}, 8, 8] x) => (float[1, 4, ?, ?] y) {{
            deep = Conv<group = {channels}>(x, w)  y = Conv(deep, mean)
        }}""",
        w=np.ones((channels, 1, size, size)),
        mean=np.full((4, channels, 1, 1), 1 / channels),
    )
    feed = {"x": np.ones((1, channels, 8, 8), np.float32)}
    calibrated = Calibrated(model, [feed], tmp_path)
    plan = calibrated.plan(target, target.capabilities.recipes(frozenset())[0], clip=False)
    assert plan.at("deep_node", "weight").format == INT8_WEIGHTS
    assert cpu_features(plan, calibrated.network.layers()) == []
    result = target.runtime.open(calibrated.build(target, plan), dict(plan.options), 1)(feed)[0]
    np.testing.assert_allclose(result, size**2, rtol=0.01)


def test_a_convolution_that_multiplies_channels_keeps_seven_bits(tmp_path):
    text = "g (float[8, 8, 8, 8] x) => (float[8, 16, 6, 6] y) { y = Conv<group = 8>(x, w) }"
    plan = Calibrated(parse(text, w=normal(16, 1, 3, 3)), FEEDS[:2], tmp_path).plan(ORT, INTEGER)
    assert plan.at("y_node", "weight").format.used_bits == 7


def test_a_concat_and_its_resampled_inputs_are_rounded_once(tmp_path):
    model = parse(
        """neck (float[8, 8, 8, 8] x) => (float[8, 8, 8, 8] y) {
            small = Conv<strides = [2, 2]>(x, w1)  large = Resize(small, , twice)
            side = Conv(x, w2)  joined = Concat<axis = 1>(large, side)  y = Conv(joined, w3)
        }""",
        w1=normal(8, 8, 1, 1),
        w2=normal(8, 8, 1, 1, seed=1, scale=0.5),
        w3=normal(8, 16, 1, 1),
        twice=[1.0, 1.0, 2.0, 2.0],
    )
    calibrated = Calibrated(model, FEEDS, tmp_path)
    plan = calibrated.plan(ORT, INTEGER)
    shared, apart = (error_of(model, calibrated.build(ORT, p)) for p in (plan, replace(plan, rewrites=())))
    assert shared < apart < 0.005


def test_a_pool_that_no_concat_reads_gains_no_rounding(tmp_path):
    calibrated = Calibrated(convnet(), convnet_feeds(4), tmp_path)
    plan = calibrated.plan(ORT, INTEGER)
    shared, apart = (calibrated.build(ORT, p).read_bytes() for p in (plan, replace(plan, rewrites=())))
    assert shared == apart


def test_the_halves_of_a_split_are_added_and_joined_in_integers(target, tmp_path):
    """As in YOLOv8's blocks."""
    model = parse(
        f"""block (float[8, 8, 8, 8] x) => (float[8, 8, 8, 8] y) {{
            wide = Conv(x, w1)  {GATES["silu"].format("wide")}  one, other = Split<axis = 1, num_outputs = 2>(wide_lit)
            inner = Conv(other, w2)  {GATES["silu"].format("inner")}  sum = Add(other, inner_lit)
            joined = Concat<axis = 1>(one, other, sum)  y = Conv(joined, w3)
        }}""",
        w1=normal(16, 8, 1, 1, scale=0.35),
        w2=normal(8, 8, 1, 1, scale=0.35),
        w3=normal(8, 24, 1, 1),
    )
    calibrated = Calibrated(model, FEEDS, tmp_path)
    plan = calibrated.plan(target, recipes_of(target)[0])
    assert {"sum_node", "joined_node"} <= plan.integer_layers
    assert error_of(model, calibrated.build(target, plan), target, plan) < 0.005
