"""Token merging, against the same transformer in NumPy."""

from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir
import pytest

from narrowcast.backends.onnx.analysis.indices import index_floats
from narrowcast.backends.onnx.analysis.tokens import find_merge_points
from narrowcast.backends.onnx.network import OnnxNetwork
from narrowcast.backends.onnx.passes.merging import merge_tokens
from narrowcast.backends.onnx.passes.preparation import PREPARATION
from narrowcast.quantization.calibrated_plan import CalibratedPlan
from narrowcast.quantization.passes import Pass
from narrowcast.runtimes.registry import TARGETS

from building import Calibrated, recipes_of
from graphs import normal, parse, run, saved

PATCHES, WIDTH, HEADS, DEPTH = 16, 32, 2, 3
FIRST, SECOND, LAST = (f"p{layer}_node" for layer in range(DEPTH))
MERGES = {FIRST: 5, SECOND: 3}
HEAD_TEXTS = {
    "class": "pooled = Gather<axis=1>(z, zero)",
    "two": "a = Gather<axis=1>(z, zero) b = Gather<axis=1>(z, one) pooled = Add(a, b)",
    "mean": "pooled = ReduceMean<keepdims=0>(z, ones)",
    "patches": "a = Slice(z, ones, end, ones) pooled = ReduceMean<keepdims=0>(a, ones)",
    "both": "a = Slice(z, ones, end, ones) b = ReduceMean<keepdims=0>(a, ones) c = Gather<axis=1>(z, zero)"
    " pooled = Add(b, c)",
}


def norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def softmax(x):
    return (e := np.exp(x - x.max(-1, keepdims=True))) / e.sum(-1, keepdims=True)


def merge(x, sizes, weights, protected, count):
    lengths = np.linalg.norm(x, axis=1)
    cosines, patches = x @ x.T / np.outer(lengths, lengths), range(protected, len(x))

    def cost(i):
        return weights[i] * (1 - max((cosines[i, j] for j in patches if weights[j] > weights[i]), default=-1))

    going = sorted(patches, key=cost)[:count]
    groups = {i: [i] for i in range(len(x)) if i not in going}
    for i in going:
        groups[max((j for j in groups if j >= protected), key=lambda j: cosines[i, j])].append(i)
    sums = [sizes[group] @ x[group] for group in groups.values()]
    mean_lengths = [np.average(lengths[group], weights=sizes[group]) for group in groups.values()]
    rows = [total / np.linalg.norm(total) * length for total, length in zip(sums, mean_lengths, strict=True)]
    return np.array(rows), np.array([sizes[group].sum() for group in groups.values()])


@dataclass
class Vit:
    head: str = "class"
    special: int = 1
    inner: int = WIDTH
    """The width of all heads together, which pruning may have cut."""
    positions: float = 1.0
    edits: dict = field(default_factory=dict)
    """Replacements in the graph's text."""

    def __post_init__(self):
        shapes = {"patch": (WIDTH, 3, 2, 2), "lead": (1, self.special, WIDTH), "out": (WIDTH, 10)}
        for i in range(DEPTH):
            shapes |= {f"w{part}{i}": (WIDTH, self.inner) for part in "qkv"} | {f"bk{i}": (self.inner,)}
            shapes |= {f"wo{i}": (self.inner, WIDTH), f"up{i}": (WIDTH, 48), f"down{i}": (48, WIDTH), f"g{i}": (WIDTH,)}
        self.w = {name: normal(*shape, seed=seed, scale=0.2) for seed, (name, shape) in enumerate(shapes.items())}
        self.w["position"] = normal(1, self.tokens, WIDTH, scale=0.2 * self.positions)

    @property
    def tokens(self):
        return PATCHES + self.special

    def model(self):
        lead = "n = Shape<end=1>(image) size = Concat<axis=0>(n, ones, ones) leads = Expand(lead, size)"
        text = f"""g (float[batch, 3, 8, 8] image) => (float[batch, 10] y) {{
            grid = Conv<strides=[2, 2]>(image, patch) flat = Reshape(grid, flatten) t = Transpose<perm=[0, 2, 1]>(flat)
            {lead + " all = Concat<axis=1>(leads, t)" if self.special else "all = Identity(t)"}
            x0 = Add(all, position)"""
        for i in range(DEPTH):
            text += f"""
            h{i} = LayerNormalization(x{i}, gain) q{i} = MatMul(h{i}, wq{i}) v{i} = MatMul(h{i}, wv{i})
            kk{i} = MatMul(h{i}, wk{i}) k{i} = Add(kk{i}, bk{i})
            qc{i} = Reshape(q{i}, cut) kc{i} = Reshape(k{i}, cut) vc{i} = Reshape(v{i}, cut)
            qh{i} = Transpose<perm=[0, 2, 1, 3]>(qc{i}) kh{i} = Transpose<perm=[0, 2, 3, 1]>(kc{i})
            vh{i} = Transpose<perm=[0, 2, 1, 3]>(vc{i})
            qk{i} = MatMul(qh{i}, kh{i}) s{i} = Mul(qk{i}, scale) p{i} = Softmax(s{i}) pv{i} = MatMul(p{i}, vh{i})
            back{i} = Transpose<perm=[0, 2, 1, 3]>(pv{i}) a{i} = Reshape(back{i}, join)
            o{i} = MatMul(a{i}, wo{i}) scaled{i} = Mul(o{i}, g{i}) r{i} = Add(x{i}, scaled{i})
            m{i} = LayerNormalization(r{i}, gain) u{i} = MatMul(m{i}, up{i}) f{i} = Relu(u{i})
            d{i} = MatMul(f{i}, down{i}) x{i + 1} = Add(r{i}, d{i})"""
        text += f" z = LayerNormalization(x{DEPTH}, gain) {HEAD_TEXTS[self.head]} y = MatMul(pooled, out) }}"
        for old, new in self.edits.items():
            assert old in text
            text = text.replace(old, new)
        shapes = {"flatten": [0, WIDTH, PATCHES], "join": [0, self.tokens, self.inner]}
        shapes["cut"] = [0, self.tokens, HEADS, self.inner // HEADS]
        numbers = {"zero": 0, "one": 1, "last": -1, "ones": [1], "end": [2**62], "scale": 0.25, "gain": np.ones(WIDTH)}
        others = {"bias": normal(1, HEADS, self.tokens, self.tokens), "table": normal(50, WIDTH)}
        return parse(text, **self.w, **shapes, **numbers, **others)

    def answer(self, image, merges):
        w, sizes = self.w, np.ones(self.tokens)
        patches = np.einsum("cyixj,ocij->yxo", image.reshape(3, 4, 2, 4, 2), w["patch"]).reshape(PATCHES, WIDTH)
        x = np.concatenate([w["lead"][0], patches]).astype(np.float64) + w["position"][0]
        for i in range(DEPTH):
            q, k, v = (norm(x) @ w[f"w{part}{i}"] for part in "qkv")
            q, k, v = (part.reshape(len(x), HEADS, -1).swapaxes(0, 1) for part in (q, k + w[f"bk{i}"], v))
            scores = 0.25 * q @ k.swapaxes(1, 2) + np.log(sizes)
            x = x + (softmax(scores) @ v).swapaxes(0, 1).reshape(len(x), -1) @ w[f"wo{i}"] * w[f"g{i}"]
            if count := merges.get(f"p{i}_node"):
                x, sizes = merge(x, sizes, softmax(scores.mean(1)).mean(0), self.special, count)
            x = x + np.maximum(norm(x) @ w[f"up{i}"], 0) @ w[f"down{i}"]
        z = norm(x)
        mean, patch_mean = np.average(z, 0, sizes), np.average(z[1:], 0, sizes[1:])
        pooled = {"class": z[0], "two": z[0] + z[1], "mean": mean, "patches": patch_mean, "both": z[0] + patch_mean}
        return pooled[self.head] @ w["out"]


def network_of(vit, folder, merges=None):
    network = OnnxNetwork(saved(vit.model(), folder / "vit.onnx"), folder)
    if merges is not None:
        network.preparation = [*PREPARATION, Pass("merge_tokens", lambda model: merge_tokens(model, merges))]
    return network


def prepared(vit, folder):
    return ir.load(network_of(vit, folder).write([]))


def answers(target, file, images):
    with target.runtime.open(file, target.capabilities.float_options, 1) as runner:
        return runner({"image": images})[0]


@pytest.mark.parametrize("target", ["ort-cpu", "openvino-cpu"])
@pytest.mark.parametrize(
    ("vit", "merges"),
    [
        (Vit(), MERGES),
        (Vit(), {SECOND: PATCHES - 1, FIRST: 0}),
        (Vit("two", special=2), MERGES),
        (Vit("class", special=3, inner=16), MERGES),
        (Vit("mean", special=0), MERGES | {LAST: 2}),
        (Vit("patches"), MERGES),
        (Vit("both"), MERGES | {LAST: 2}),
    ],
)
def test_merged_model_matches_numpy(tmp_path, target, vit, merges):
    file = network_of(vit, tmp_path, merges).write([])
    for images in (normal(1, 3, 8, 8), normal(3, 3, 8, 8)):
        wanted = np.array([vit.answer(image, merges) for image in images])
        np.testing.assert_allclose(answers(TARGETS[target], file, images), wanted, rtol=1e-4, atol=2e-5)
        assert np.abs(wanted - [vit.answer(image, {}) for image in images]).max() > 1e-3


@pytest.mark.parametrize("head", ["class", "both"])
def test_merging_copies_equals_the_original(tmp_path, head):
    vit, images = Vit(head, positions=0), normal(2, 3, 8, 8)
    images[:, :, 2:] = np.tile(images[:, :, :2, :2], (3, 4))  # 13 patches are one
    file = network_of(vit, tmp_path, {FIRST: 12}).write([])
    np.testing.assert_allclose(run(file, {"image": images}), run(vit.model(), {"image": images}), rtol=1e-4, atol=2e-5)


def test_points_have_their_tokens_and_work(tmp_path):
    points = find_merge_points(prepared(Vit("both", special=2), tmp_path))
    assert [(point.name, point.tokens, point.protected) for point in points] == [
        (n, 18, 2) for n in (FIRST, SECOND, LAST)
    ]
    ffn, attention = 2 * WIDTH * 48, 4 * WIDTH * WIDTH + 2 * 18 * WIDTH
    total = PATCHES * 12 * WIDTH + 18 * DEPTH * (ffn + attention) + WIDTH * 10
    assert [point.work * total for point in points] == pytest.approx([ffn + n * (ffn + attention) for n in (2, 1, 0)])


def test_a_patch_that_is_read_by_position_is_protected(tmp_path):
    assert {point.protected for point in find_merge_points(prepared(Vit("two"), tmp_path))} == {2}


@pytest.mark.parametrize(
    ("edits", "reason"),
    [
        ({"10] y)": "10] y, float[batch, 17, 32] z)"}, "every token of 'z' is needed"),
        ({"10] y)": "10] y, float[batch, 2, 17, 17] p2)"}, "inside of the attention|'qc2_node'"),
        ({"p2 = Softmax(s2)": "b2 = Add(s2, bias) p2 = Softmax(b2)"}, "has a mask or a position bias"),
        ({"x2 = Add(r1, d1)": "e = Add(r1, d1) x2 = Add(e, position)"}, "'x2_node' depends on the tokens' number"),
        ({"x2 = Add(r1, d1)": "x2 = Add(x0, d1)"}, "'x2_node' depends"),
        ({"f1 = Relu(u1)": "f1 = CumSum(u1, one)"}, "CumSum 'f1_node' depends"),
        ({"f1 = Relu(u1)": "f1 = Softmax<axis=1>(u1)"}, "Softmax 'f1_node' depends"),
        ({"v2 = MatMul(h2": "v2 = MatMul(h0"}, "keys or values from elsewhere"),
        ({"(z, zero)": "(z, last)"}, "Gather .* depends"),
        ({"Gather<axis=1>(z, zero)": "ReduceSum<keepdims=0>(z, ones)"}, "ReduceSum 'pooled_node' depends"),
    ],
)
def test_declines_where_tokens_are_needed(tmp_path, edits, reason):
    model = prepared(Vit(edits=edits), tmp_path)
    assert FIRST not in [point.name for point in find_merge_points(model)]
    with pytest.raises(ValueError, match=reason):
        merge_tokens(model, {FIRST: 2})


def test_declines_text(tmp_path):
    edits = {"image) =>": "image, int64[batch, 17] ids) =>", "x0 = Add(all, position)": "x0 = Gather(table, ids)"}
    model = prepared(Vit(edits=edits), tmp_path)
    assert find_merge_points(model) == []
    with pytest.raises(ValueError, match="do not come from images"):
        merge_tokens(model, {FIRST: 2})


@pytest.mark.parametrize(
    ("merges", "reason"),
    [
        ({"nowhere": 1}, "'nowhere': it is not the Softmax of an attention"),
        ({FIRST: -1}, "whole number from 0, not -1"),
        ({FIRST: 1.5}, "whole number from 0, not 1.5"),
        ({SECOND: 6, FIRST: 10}, "6 tokens cannot be merged at 'p1_node': the most is 5"),
    ],
)
def test_a_schedule_that_does_not_fit_is_refused(tmp_path, merges, reason):
    with pytest.raises(ValueError, match=reason):
        merge_tokens(prepared(Vit(), tmp_path), merges)


@pytest.mark.parametrize("name", ["ort-cpu", "openvino-cpu"])
def test_the_unmerged_models_plans_build_the_merged_one(tmp_path, name):
    vit, target, images = Vit("both"), TARGETS[name], normal(16, 3, 8, 8)
    (tmp_path / "merged").mkdir()
    unmerged, merged = (
        Calibrated(vit.model(), [{"image": images}], tmp_path),
        network_of(vit, tmp_path / "merged", MERGES),
    )
    before, after = ([replace(layer, type=layer.type.name) for layer in n.layers()] for n in (unmerged.network, merged))
    assert before == after
    assert not index_floats(ir.load(merged.write([])))
    wanted = np.array([vit.answer(image, MERGES) for image in images])
    for recipe in recipes_of(target)[:3]:
        plan = unmerged.plan(target, recipe)
        assert merged.refusal(plan, target.capabilities) is None
        file = merged.build(CalibratedPlan(plan, unmerged.statistics, merged.new_cache()), target.capabilities.passes())
        assert np.linalg.norm(answers(target, file, images) - wanted) < 0.08 * np.linalg.norm(wanted)
        if "fuse_attention" in plan.rewrites:
            assert sum(node.op_type in ("QAttention", "Attention") for node in ir.load(file).graph) == DEPTH
