"""Small models, and a plain runtime to get independent answers from."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime

from narrowcast.backends.onnx.analysis.shapes import infer_shapes
from narrowcast.backends.onnx.passes.cleanup import clean_up
from narrowcast.backends.onnx.pipeline import run_passes
from narrowcast.quantization.passes import Pass


def normal(*shape, seed=None, scale=1.0):
    random = np.random.default_rng(shape if seed is None else seed)
    return np.asarray(scale * random.standard_normal(shape), np.float32)


def parse(text, opset=20, **constants):
    """Nodes are named after their first result. Python floats become float32 and integers int64."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}')
    for node in model.graph.node:
        node.name = f"{node.output[0]}_node"
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def saved(model, path):
    onnx.save(model, path)
    return path


def run(model, feeds):
    """Op by op, with none of the runtime's own rewrites."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"]).run(None, feeds)


def rewritten(model, *rewrites):
    edited = ir.serde.deserialize_model(onnx.load_from_string(model.SerializeToString()))
    run_passes(edited, [Pass(step.__name__, step) for step in (clean_up, infer_shapes, *rewrites)])
    return ir.serde.serialize_model(edited)


def ops(model):
    return Counter(node.op_type for node in model.graph.node)


def all_nodes(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from all_nodes(attribute.g)


def assert_same(original, other, *feeds):
    assert (original.graph.input, original.graph.output) == (other.graph.input, other.graph.output)
    for feed in feeds:
        for wanted, got in zip(run(original, feed), run(other, feed), strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5, strict=True)


def error_energy(wanted, got):
    wanted, got = (np.concatenate([np.ravel(part) for part in parts]).astype(np.float64) for parts in (wanted, got))
    return np.sum((got - wanted) ** 2) / np.sum(wanted**2)


def dense(inputs, outputs, seed):
    return normal(inputs, outputs, seed=seed, scale=inputs**-0.5)


def mlp(output="y", width=16):
    return parse(
        f"""mlp (float[batch, 64] x) => (float[batch, {width}] {output}) {{
            first = MatMul(x, w1)  biased = Add(first, b1)  hidden = Relu(biased)
            second = MatMul(hidden, w2)  deeper = Relu(second)
            {output} = Gemm<transB = 1>(deeper, w3, b3)
        }}""",
        w1=dense(64, 128, 1),
        b1=normal(128, scale=0.1),
        w2=dense(128, 128, 2),
        w3=4 * dense(128, width, 3).T,
        b3=normal(width, scale=0.1),
    )


def mlp_feeds(count, seed=0):
    return [{"x": row[None]} for row in normal(count, 64, seed=seed)]


def convnet():
    """A stem with a pool, a depthwise convolution, a residual and a classifier."""
    return parse(
        """convnet (float[batch, 3, height, width] image) => (float[batch, 10] y) {
            stem = Conv<pads = [1, 1, 1, 1]>(image, w1)
            normed = BatchNormalization(stem, gain, bias, mean, variance)
            lit = Relu(normed)
            pooled = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(lit)
            wide = Conv(pooled, w2, b2)  wide_lit = Relu(wide)
            depthwise = Conv<group = 64, pads = [1, 1, 1, 1]>(wide_lit, w3, b3)  clipped = Clip(depthwise, zero, six)
            narrow = Conv(clipped, w4)
            joined = Add(narrow, pooled)  joined_lit = Relu(joined)
            mean_map = GlobalAveragePool(joined_lit)  flat = Flatten(mean_map)
            y = Gemm(flat, w5, b5)
        }""",
        w1=normal(32, 3, 3, 3, scale=0.2),
        gain=1 + normal(32, seed=1, scale=0.2),
        bias=normal(32, seed=2, scale=0.2),
        mean=normal(32, seed=3, scale=0.2),
        variance=np.exp(normal(32, seed=4, scale=0.3)),
        w2=normal(64, 32, 1, 1, scale=0.15),
        b2=normal(64, seed=5, scale=0.1),
        w3=normal(64, 1, 3, 3, scale=0.3),
        b3=normal(64, seed=6, scale=0.1),
        w4=normal(32, 64, 1, 1, scale=0.1),
        w5=dense(32, 10, 7),
        b5=normal(10, scale=0.1),
        zero=0.0,
        six=6.0,
    )


def convnet_feeds(count, seed=0):
    return [{"image": normal(1, 3, 12 + 2 * (i % 3), 16, seed=(seed, i))} for i in range(count)]


ATTENTION = """
    q0 = MatMul(x, wq)  q1 = Add(q0, bq)  q2 = Reshape(q1, by_head)  q = Transpose<perm = [0, 2, 1, 3]>(q2)
    k0 = MatMul(x, wk)  k1 = Add(k0, bk)  k2 = Reshape(k1, by_head)  k = Transpose<perm = [0, 2, 3, 1]>(k2)
    v0 = MatMul(x, wv)  v1 = Add(v0, bv)  v2 = Reshape(v1, by_head)  v = Transpose<perm = [0, 2, 1, 3]>(v2)
    scores = MatMul(q, k)  scaled = Div(scores, four)  masked = Add(scaled, mask)
    chances = Softmax<axis = -1>(masked)
    mixed = MatMul(chances, v)  back = Transpose<perm = [0, 2, 1, 3]>(mixed)  context = Reshape(back, joined)
"""
ATTENTION_CONSTANTS = {
    **{f"w{part}": dense(64, 64, seed) for seed, part in enumerate("qkv")},
    **{f"b{part}": normal(64, seed=seed, scale=0.2) for seed, part in enumerate("qkv")},
    "by_head": [0, 0, 4, 16],
    "joined": [0, 0, 64],
    "four": 4.0,
}
PADDING_MASK = """
    flags = Unsqueeze(attention_mask, middle)  kept = Cast<to = 1>(flags)  dropped = Sub(one, kept)
    mask = Mul(dropped, lowest)
"""


def encoder(mask=PADDING_MASK, **constants):
    """One transformer layer as exporters write it, at opset 17."""
    return parse(
        f"""encoder (int64[batch, length] input_ids, int64[batch, length] attention_mask)
            => (float[batch, length, 64] y) {{
            embedded = Gather(table, input_ids)
            x = LayerNormalization(embedded, gain, bias)
            {mask} {ATTENTION}
            attended = MatMul(context, wo)  residual = Add(attended, x)
            h = LayerNormalization(residual, gain, bias)
            up = MatMul(h, w_up)
            shrunk = Div(up, root_two)  erf = Erf(shrunk)  gate = Add(erf, one)  gated = Mul(up, gate)
            gelu = Mul(gated, half)
            down = MatMul(gelu, w_down)
            y = Add(down, h)
        }}""",
        opset=17,
        table=normal(100, 64),
        gain=np.exp(normal(64, seed=1, scale=0.3)),
        bias=normal(64, seed=2, scale=0.3),
        wo=dense(64, 64, 4),
        w_up=dense(64, 128, 5),
        w_down=dense(128, 64, 6),
        middle=[1, 2],
        one=1.0,
        half=0.5,
        root_two=2**0.5,
        lowest=np.finfo(np.float32).min,
        **ATTENTION_CONSTANTS,
        **constants,
    )


def encoder_feeds(count, seed=0):
    """Of many lengths, in batches of two whose second row ends in padding."""
    random, feeds = np.random.default_rng(seed), []
    for length in random.integers(6, 24, count):
        mask = np.ones((2, length), np.int64)
        mask[1, length // 2 :] = 0
        feeds.append({"input_ids": random.integers(100, size=(2, length)), "attention_mask": mask})
    return feeds
