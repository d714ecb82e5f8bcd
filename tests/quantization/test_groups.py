"""Weights in groups: the codes, the methods, and the kernels that read them."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.numpy_helper import to_array

from narrowcast import InputError, convert
from narrowcast.formats.format import Format
from narrowcast.measure.profile import layers_run_in_float
from narrowcast.quantization.plan import cpu_features

from building import ORT, Calibrated, recipe_of
from converting import converter, nodes_of
from graphs import dense, encoder, encoder_feeds, error_energy, normal, ops, parse, run

converted = pytest.fixture(converter)

INTEGERS = ["int4/g32", "uint4/g16", "int8/g64", "uint8/g32", "int8/gall", "uint4/gall", "int4/g48"]
MX = {"mxfp4": ml_dtypes.float4_e2m1fn, "mxfp8": ml_dtypes.float8_e4m3fn, "mxfp8_e5m2": ml_dtypes.float8_e5m2}
PLAIN = dict.fromkeys(("awq", "clip", "gptq", "correct_bias"), False)
# Steps of 1/127 of a peak that every group of 16 holds, so a kernel that rounds its input to int8 changes nothing.
EXACT_INPUT = np.where(np.arange(512) % 16, np.rint(30 * normal(5, 512)).clip(-127, 127), 127).astype(np.float32) / 127


def layer(weight, bias=0.0):
    inputs, outputs = weight.shape
    text = f"g (float[n, {inputs}] x) => (float[n, {outputs}] y) {{ product = MatMul(x, w) y = Add(product, b) }}"
    return parse(text, w=weight, b=np.broadcast_to(np.float32(bias), outputs))


def stored(model):
    """The weights that a standard file's one DequantizeLinear stands for, and the step of each."""
    (node,) = [node for node in nodes_of(model) if node.op_type == "DequantizeLinear"]
    arrays = {tensor.name: to_array(tensor).astype(np.float32) for tensor in model.graph.initializer}
    arrays |= {cast.output[0]: arrays[cast.input[0]] for cast in model.graph.node if cast.op_type == "Cast"}
    settings = {attribute.name: attribute.i for attribute in node.attribute}
    codes, axis = arrays[node.input[0]], settings["axis"]
    groups = np.arange(codes.shape[axis]) // settings["block_size"]
    scale, *zero_point = (arrays[name].take(groups, axis) for name in node.input[1:])
    return (codes - sum(zero_point)) * scale, np.abs(scale)


def groups_of(matrix, size):
    return np.split(matrix, range(size, len(matrix), size))


def in_mx(matrix, element):
    """By the OCP's definition, in blocks down the columns."""
    largest, blocks = float(ml_dtypes.finfo(element).max), []
    for block in groups_of(matrix, 32):
        scale = np.exp2(np.floor(np.log2(np.abs(block).max(axis=0) + 1e-30)) - np.floor(np.log2(largest)))
        blocks.append((block / scale).clip(-largest, largest).astype(element).astype(np.float32) * scale)
    return np.concatenate(blocks)


@pytest.mark.parametrize("dt", INTEGERS)
def test_without_data_each_weight_gets_the_nearest_code_of_its_group(converted, dt):
    weight, format = dense(70, 9, 0) * np.geomspace(1, 100, 70, dtype=np.float32)[:, None], Format.parse(dt)
    model = converted(layer(weight), dt)
    values, steps = stored(model)
    assert model.opset_import[0].version == 21
    for wanted, got, step in zip(
        *(groups_of(a, format.granularity or 70) for a in (weight, values, steps)), strict=True
    ):
        low, high = np.minimum(wanted.min(axis=0), 0), np.maximum(wanted.max(axis=0), 0)
        finest = (
            np.maximum(-low, high) / 2 ** (format.bits - 1) if dt[0] == "i" else (high - low) / (2**format.bits - 1)
        )
        np.testing.assert_allclose(step, np.broadcast_to(finest, step.shape), rtol=1e-6)
        # Opposite the largest weight, a signed type's last code is one step short.
        at_the_end = (dt[0] == "i") & (np.abs(wanted) > (2 ** (format.bits - 1) - 1) * step)
        assert (np.abs(got - wanted) <= np.where(at_the_end, 1.001, 0.501) * step).all()


@pytest.mark.parametrize("dt", MX)
def test_mx_follows_its_definition(converted, dt):
    weight = dense(70, 9, 0) * np.geomspace(1e-3, 1e3, 70, dtype=np.float32)[:, None]
    weight[:32, 0] = 0
    model = converted(layer(weight), dt)
    np.testing.assert_array_equal(stored(model)[0], in_mx(weight, MX[dt]))
    assert onnx.TensorProto.FLOAT8E8M0 in [tensor.data_type for tensor in model.graph.initializer]
    assert converted.report["simulated"] == []


@pytest.mark.parametrize("dt", MX)
def test_mx_inputs_are_simulated_and_say_so(converted, target, dt):
    weight, x = dense(70, 9, 0), normal(6, 70) * np.geomspace(1e-4, 1e4, 6, dtype=np.float32)[:, None]
    x[0, :32] = 0
    model = converted(layer(weight), f"{dt}/dynamic", target=target.name)
    got, wanted = target.runtime.open(converted.file, {}, 1)({"x": x})[0], in_mx(x.T, MX[dt]).T @ in_mx(weight, MX[dt])
    np.testing.assert_allclose(got / x.std(axis=1)[:, None], wanted / x.std(axis=1)[:, None], atol=1e-5)
    assert converted.report["simulated"] == [f"{dt}/dynamic"]
    assert {entry.key: entry.value for entry in model.metadata_props}["narrowcast.simulated"] == f"{dt}/dynamic"


@pytest.mark.parametrize(("inputs", "outputs"), [(192, 40), (71, 41)])
@pytest.mark.parametrize("dt", [*INTEGERS, *MX, "int4/g8"])
def test_each_target_computes_the_stored_weights_on_its_kernel(converted, target, dt, inputs, outputs):
    model, feed = layer(dense(inputs, outputs, 0), bias := normal(outputs)), {"x": EXACT_INPUT[:, :inputs].copy()}
    wanted = feed["x"] @ stored(converted(model, dt))[0] + bias
    converted(model, dt, target=target.name)
    options = dict(recipe_of(target, "w4").options)
    exact = options | {name: "0" for name in options if "GROUP_SIZE" in name}
    np.testing.assert_allclose(target.runtime.open(converted.file, exact, 1)(feed)[0], wanted, atol=2e-5)
    has_kernel = dt in INTEGERS if target is ORT else not dt.startswith("mxfp8")
    if dt != "int4/g8" or target is ORT:  # OpenVINO's least group depends on the CPU
        runs = target.runtime.profile(converted.file, options, 1, feed)
        assert layers_run_in_float(runs, ["product_node"], ["product_node"]) == ["product_node"] * (not has_kernel)
    if target is ORT and has_kernel:
        assert [kernel.op for kernel in runs] == ["MatMulNBits"]
        np.testing.assert_allclose(run(converted.file, feed)[0], wanted, atol=2e-5)  # with no constant folding


@pytest.mark.parametrize("sign", [1, -1])
def test_eight_bit_groups_do_not_saturate_on_any_cpu(target, tmp_path, sign):
    weight, feed = np.full((256, 32), sign, np.float32), {"x": np.ones((9, 256), np.float32)}
    weight[::32] *= -1  # the other weights get the largest code of the opposite sign
    calibrated, recipe = Calibrated(layer(weight), [feed], tmp_path), recipe_of(target, "w8")
    plan = calibrated.plan(target, recipe, **PLAIN)
    runner = target.runtime.open(calibrated.build(target, plan), dict(plan.options), 1)
    for x in (feed["x"], -feed["x"][:1]):
        np.testing.assert_allclose(runner({"x": x})[0], x @ weight, rtol=0.02)
    assert cpu_features(plan, calibrated.network.layers()) == []


@pytest.mark.parametrize("width", [64, 37])
@pytest.mark.parametrize("dt", ["int4/g32", "uint4/g16", "uint8/gall", "mxfp4"])
def test_two_lookups_share_one_table(converted, target, dt, width):
    text = f"""g (int64[n] first, int32[1, m] second) => (float[n, {width}] y, float[1, m, {width}] z)
        {{ y = Gather(table, first) z = Gather(table, second) }}"""
    model, feed = parse(text, table=normal(400, width)), {"first": np.array([3, -1, 0]), "second": np.int32([[7, 399]])}
    table = stored(converted(model, dt))[0]
    packed = converted(model, dt, target=target.name)
    for indices, got in zip(feed.values(), target.runtime.open(converted.file, {}, 1)(feed), strict=True):
        np.testing.assert_allclose(got, table[indices], atol=1e-6, strict=True)
    assert converted.report["size_bytes"] < 400 * 64 * (Format.parse(dt).bits + 5) / 8
    assert ops(packed)["GatherBlockQuantized"] == 2 * (target is ORT and dt != "mxfp4")
    with pytest.raises(Exception, match=r"out of data bounds|400 rows"):
        target.runtime.open(converted.file, {}, 1)(feed | {"first": np.array([400])})


def shifted(rows):
    return rows + 3


def uneven(rows):
    return rows * np.where(np.arange(128) % 32, 1, 12)


def correlated(rows):
    return rows[:, :6] @ normal(6, 128) + 0.3 * rows


@pytest.mark.parametrize(
    ("dt", "method", "inputs", "share"),
    [
        ("int4/g32", "correct_bias", shifted, 0.15),
        ("int4/g32", "awq", uneven, 0.7),
        ("int4/g32", "clip", uneven, 0.7),
        ("uint4/g32", "clip", uneven, 0.7),
        ("mxfp4", "clip", uneven, 0.99),
        ("uint4/g32", "gptq", correlated, 0.3),
        ("mxfp4", "gptq", correlated, 0.3),
    ],
)
def test_each_method_cuts_the_error_on_new_rows(converted, dt, method, inputs, share):
    model, rows = layer(dense(128, 48, 0)), inputs(normal(1024, 128)).astype(np.float32)
    data, errors = [{"x": part} for part in np.split(rows[:768], 4)], []
    for methods in (PLAIN, {**PLAIN, method: "auto"}):
        quantized = converted(model, dt, data, target=ORT.name, methods=methods)
        errors.append(error_energy(*(run(source, {"x": rows[768:]}) for source in (model, quantized))))
    assert errors[1] < share * errors[0]


def gated_block(norm):
    text = f"""g (float[1, n, 64] x) => (float[1, n, 64] y) {{ {norm}
        gate = MatMul(normed, w_gate)  up = MatMul(normed, w_up)  open = Sigmoid(gate)  active = Mul(gate, open)
        hidden = Mul(active, up)  y = MatMul(hidden, w_down) }}"""
    weights = {"w_gate": dense(64, 96, 0), "w_up": dense(64, 96, 1) * np.exp(normal(96)), "w_down": dense(96, 64, 2)}
    return parse(text, opset=23, gain=np.exp(normal(64)), last=[-1], **weights)


@pytest.mark.parametrize(
    "norm",
    [
        "normed = RMSNormalization(x, gain)",
        "normed = LayerNormalization(x, gain)",
        "s = Mul(x, x) m = ReduceMean(s, last) r = Sqrt(m) unit = Div(x, r) normed = Mul(gain, unit)",
    ],
)
def test_awq_folds_into_the_norm_and_the_weights_before_it(converted, norm):
    model, data = gated_block(norm), [{"x": normal(1, 60, 64, seed=seed)} for seed in range(3)]
    plain, scaled = (converted(model, "int8/g16", data, methods={**PLAIN, "awq": awq}) for awq in (False, 0.6))
    assert ops(scaled) == ops(plain)
    assert error_energy(run(plain, data[0]), run(scaled, data[0])) > 0
    assert error_energy(run(model, data[0]), run(scaled, data[0])) < 2e-4


def test_pins_mix_groups_with_other_formats(converted, target):
    model, data = gated_block("normed = Relu(x)"), [{"x": normal(1, 60, 64, seed=seed)} for seed in range(3)]
    pins = {"w_up": "int8/g16", "y_node": "int8"}
    converted(model, "int8/g32", data, target=target.name, pins=pins, methods={"clip": False})
    formats = {name: op["format"].removesuffix("/7bit") for name, op in converted.report["ops"].items()}
    assert formats == {"gate_node": "int8/g32", "up_node": "int8/g16", "y_node": "int8/channel"}
    assert error_energy(run(model, data[0]), target.runtime.open(converted.file, {}, 1)(data[0])) < 5e-3


def test_each_recipe_keeps_a_transformer_close(target, tmp_path):
    model, feed = encoder(), encoder_feeds(1, seed=1)[0]
    calibrated = Calibrated(model, encoder_feeds(32), tmp_path)
    bounds = {"w4": 0.02, "mxfp4": 0.03, "w8": 2e-4, "int16": 2e-4, "mxfp8": 2e-3, "fp8": 3e-3}
    for recipe in (recipe for recipe in target.capabilities.recipes(target.runtime.features) if recipe.weights):
        file = calibrated.build(target, plan := calibrated.plan(target, recipe))
        onnx.checker.check_model(file, full_check=True)
        got = target.runtime.open(file, dict(plan.options), 1)(feed)
        assert 0 < error_energy(run(model, feed), got) < bounds[recipe.family], recipe.family


WIDE = {"fp8_e4m3": ml_dtypes.float8_e4m3fn, "fp8_e5m2": ml_dtypes.float8_e5m2, "int16": np.int16}


def rounded(values, element, reach):
    whole = np.issubdtype(element, np.integer)
    largest = np.iinfo(element).max if whole else float(ml_dtypes.finfo(element).max)
    step = (reach.astype(np.float64) / largest).astype(np.float32)
    steps = (values / step).clip(-largest - whole, largest)
    return (np.rint(steps) if whole else steps.astype(element).astype(np.float32)) * step


@pytest.mark.parametrize("dt", WIDE)
def test_fp8_and_int16_inputs_are_calibrated_and_saturate(converted, target, dt):
    weight, bias, x = dense(32, 16, 0), normal(16), normal(50, 32)
    if dt == "int16" and target is not ORT:
        with pytest.raises(InputError, match="takes 16-bit rounding out"):
            converted(layer(weight), dt, [{"x": x}], target=target.name)
        return
    converted(layer(weight, bias), dt, [{"x": x}], target=target.name, methods=PLAIN)
    # Values that are on the grid already, or far beyond it, as OpenVINO settles near ties through f16.
    new = np.where(np.abs(x) > 1.5, 100 * x, rounded(x, WIDE[dt], np.abs(x).max()))
    matrix = rounded(weight, np.int8 if dt == "int16" else WIDE[dt], np.abs(weight).max(axis=0))
    wanted = rounded(new, WIDE[dt], np.abs(x).max()) @ matrix + bias
    np.testing.assert_allclose(target.runtime.open(converted.file, {}, 1)({"x": new})[0], wanted, atol=2e-5)
    assert "multiplies in f32" in converted.report["runtimes"][target.name]["note"]


@pytest.mark.parametrize(
    ("dt", "options", "message"),
    [
        ("int4", {}, "/gall"),
        ("int4/g32/asym", {}, "cannot be written"),
        ("int4/g33", {}, "an even N"),
        ("int16/g32", {}, "cannot be written"),
        ("mxfp4/g16", {}, "has blocks of 32"),
        ("fp8_e4m3", {}, "takes its ranges from samples"),
        ("int4/g32", {"methods": {"gptq": "on"}}, "gptq works from samples"),
        ("w:int4/g32+product_node:int8/g32", {}, "disagree"),
        ("x:int4/g32", {}, "cannot take it as int4/g32"),
    ],
)
def test_what_cannot_be_written_is_refused(converted, dt, options, message):
    with pytest.raises(InputError, match=message):
        converted(layer(dense(32, 16, 0)), dt, **options)


@pytest.mark.parametrize(
    "norm", ["GroupNormalization<num_groups = 2>(x, gain, shift)", "SimplifiedLayerNormalization(x, all)"]
)
def test_raising_the_opset_keeps_ops_that_changed_or_are_unknown(converted, tmp_path, norm):
    text = f"g (float[1, 4, 32] x) => (float[1, 4, 8] y) {{ normed = {norm}  y = MatMul(normed, w) }}"
    model = parse(text, gain=[2.0, -3.0], shift=[0.5, 1.0], all=normal(32), w=dense(32, 8, 0))
    convert(model, "int8/g16", file := tmp_path / "raised.onnx", target=ORT.name)
    assert error_energy(run(model, feed := {"x": normal(1, 4, 32)}), run(file, feed)) < 3e-4


def test_a_convolution_stays_in_float_unless_named(converted):
    model = parse("g (float[1, 4, 3, 3] x) => (float[1, 4, 3, 3] y) { y = Conv(x, w) }", w=normal(4, 4, 1, 1))
    converted(model, "int4/g32")
    assert converted.report["ops"] == {
        "y_node": {"format": "f32", "reason": "only embeddings and MatMuls by one right-hand matrix take int4/g32"}
    }
    with pytest.raises(InputError, match="only embeddings and MatMuls"):
        converted(model, "w:int4/g32")


@pytest.mark.parametrize("dt", ["fp8_e4m3", "fp8_e5m2", "int16"])
def test_the_runtime_keeps_the_ops_before_a_rounding(converted, dt):
    """ONNX Runtime takes a Relu before some QuantizeLinears for idle, and moves others over a MaxPool."""
    text = """g (float[1, 4, 6, 6] x)
        => (float[1, 4, 6, 6] a, float[1, 4, 6, 6] b, float[1, 4, 5, 5] c, float[36, 4] d) {
        first = Conv(x, w)  positive = Relu(first)  a = Conv(positive, w)
        bounded = Clip(x, zero, six)  b = Conv(bounded, w)
        pooled = MaxPool<kernel_shape = [2, 2]>(a)  c = Conv(pooled, w)
        again = Relu(b)  rows = Reshape(again, shape)  d = MatMul(rows, m) }"""
    model = parse(text, w=normal(4, 4, 1, 1), m=normal(4, 4), zero=0.0, six=6.0, shape=[36, 4])
    quantized = converted(model, dt, [feed := {"x": normal(1, 4, 6, 6)}])
    for wanted, got in zip(run(quantized, feed), ORT.runtime.open(converted.file, {}, 1)(feed), strict=True):
        assert error_energy([wanted], [got]) < 1e-3
