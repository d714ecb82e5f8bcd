"""MatMuls with batched or left-hand weights, and Einsums with a constant. NumPy gives the right answer."""

import json

import numpy as np
import onnx
import pytest

import narrowcast
from narrowcast.backends.onnx.network import OnnxNetwork

from building import Calibrated, recipes_of
from graphs import error_energy, normal, parse, saved

# The op with x and w in their places, NumPy's equation for (x, w), and their shapes. The first axis of x is free.
CASES = {
    "batched": ("MatMul(x, w)", "nhmk,hkc->nhmc", (3, 4, 5, 32), (4, 32, 24)),
    "a batch of one": ("MatMul(x, w)", "nmk,okc->nmc", (3, 5, 32), (1, 32, 24)),
    "more axes than the input": ("MatMul(x, w)", "nk,hkc->hnc", (3, 32), (4, 32, 24)),
    "left": ("MatMul(w, x)", "nkm,ck->ncm", (3, 32, 5), (24, 32)),
    "left and batched": ("MatMul(w, x)", "nhkm,hck->nhcm", (3, 4, 32, 5), (4, 24, 32)),
    "into heads": ('Einsum<equation = "nmk,khc->nhmc">(x, w)', "nmk,khc->nhmc", (3, 5, 32), (32, 4, 8)),
    "out of heads": ('Einsum<equation = "hkc, nmhk -> nmc">(w, x)', "nmhk,hkc->nmc", (3, 5, 4, 8), (4, 8, 24)),
    "implicit": ('Einsum<equation = "...k,ck">(x, w)', "nmk,ck->nmc", (3, 5, 32), (24, 32)),
    "a sum of weights alone": ('Einsum<equation = "nk,okc->nc">(x, w)', None, (3, 32), (2, 32, 24)),
    "experts": ('Einsum<equation = "nek,ekc->nec">(x, w)', "nek,ekc->nec", (3, 4, 32), (4, 32, 24)),
    "weights that broadcast": ('Einsum<equation = "nij,ijk->nk">(x, w)', None, (3, 4, 32), (1, 32, 8)),
    "an input that may broadcast": ('Einsum<equation = "ijn,ijk->nk">(x, w)', None, (4, 32, 3), (4, 32, 8)),
    "too many terms": ('Einsum<equation = "nk,kc,c->nc">(x, w)', None, (3, 32), (32, 8)),
    "a diagonal": ('Einsum<equation = "nk,kk->nk">(x, w)', None, (3, 32), (32, 32)),
    "positions by frequencies": ("MatMul(w, x)", None, (3, 1, 40), (32, 1)),
}
LAYERS = [name for name, case in CASES.items() if case[1]]


def build(name):
    op, equation, shape, weight_shape = CASES[name]
    weight = normal(*weight_shape, seed=1) * np.geomspace(0.1, 1, weight_shape[0], dtype="f").reshape(
        -1, *[1] * (len(weight_shape) - 1)
    )
    rank = len(equation.partition("->")[2]) if equation else len(shape)
    sizes = ", ".join(["n", *map(str, shape[1:])])
    model = parse(f"g (float[{sizes}] x) => (float[{', '.join('?' * rank)}] y) {{ y = {op} }}", w=weight)
    return model, [{"x": normal(*shape, seed=seed)} for seed in range(24)], lambda x: np.einsum(equation, x, weight)


@pytest.mark.parametrize("name", LAYERS)
def test_every_int8_recipe_stores_int8_and_agrees_with_numpy(name, target, tmp_path):
    model, feeds, right = build(name)
    calibrated, x = Calibrated(model, feeds, tmp_path), normal(7, *CASES[name][2][1:], seed=99)
    for recipe in (recipe for recipe in recipes_of(target) if recipe.activations and not recipe.weights):
        plan = calibrated.plan(target, recipe)
        file = calibrated.build(target, plan)
        onnx.checker.check_model(built := onnx.load(file))
        assert max(built.graph.initializer, key=lambda tensor: np.prod(tensor.dims)).data_type == onnx.TensorProto.INT8
        (got,) = target.runtime.open(file, dict(plan.options), 1)({"x": x})
        assert got.shape == right(x).shape
        assert 0 < error_energy([right(x)], [got]) < 3e-3, recipe


@pytest.mark.parametrize("name", sorted(set(CASES) - set(LAYERS)))
def test_what_is_no_layer_stays_in_float(name, tmp_path):
    assert OnnxNetwork(saved(build(name)[0], tmp_path / "source.onnx"), tmp_path).layers() == []


@pytest.mark.parametrize("name", ["batched", "left", "into heads"])
def test_a_search_runs_it_on_an_integer_kernel_and_its_plan_replays(name, target, stopwatch, tmp_path):
    model, feeds, _ = build(name)
    result = narrowcast.optimize(source := saved(model, tmp_path / "source.onnx"), feeds, targets=target.name)
    assert (result.report["kernels"]["lowered_layers"], result.report["kernels"]["not_on_integer_kernels"]) == (1, [])
    assert result.report["layers"][0]["sensitivity"]["drift"] > 0
    result.save(tmp_path / "found")
    narrowcast.optimize(source, plan=tmp_path / "found").save(tmp_path / "again")
    assert (tmp_path / "found/model.onnx").read_bytes() == (tmp_path / "again/model.onnx").read_bytes()


def test_a_plan_that_knows_it_only_as_an_op_keeps_its_float_type(stopwatch, tmp_path):
    model, feeds, _ = build("into heads")
    source = saved(model, tmp_path / "source.onnx")
    narrowcast.optimize(source, feeds, targets="ort-cuda", cross=True, recipes="f16").save(tmp_path / "found")
    plan = json.loads((tmp_path / "found/plan.json").read_text())
    plan["layers"]["y_node"] = {"compute": "f16"}
    (tmp_path / "plan.json").write_text(json.dumps(plan | {"format": 1}))
    narrowcast.optimize(source, plan=tmp_path / "plan.json", cross=True).save(tmp_path / "again")
    (weight,) = onnx.load(tmp_path / "again/model.onnx").graph.initializer
    assert weight.data_type == onnx.TensorProto.FLOAT16
