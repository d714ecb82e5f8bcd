"""One scale for all of a layer's weights, and symmetric activations."""

from dataclasses import replace

import onnx
import pytest

import narrowcast
from narrowcast.formats.format import INT8
from narrowcast.measure.profile import layers_run_in_float
from narrowcast.quantization.rules import Rule, Rules
from narrowcast.search.policy import Policy

from building import ORT, Calibrated, recipe_of
from graphs import convnet, convnet_feeds, encoder, encoder_feeds, error_energy, mlp, mlp_feeds, run

MODELS = [(mlp, mlp_feeds), (convnet, convnet_feeds), (encoder, encoder_feeds)]
CHANGES = [{"one_weight_scale": True}, {"activations": INT8}, {"one_weight_scale": True, "activations": INT8}]


@pytest.mark.parametrize(("build", "feeds"), MODELS)
def test_both_forms_are_close_to_float_and_on_integer_kernels(build, feeds, tmp_path):
    model, unseen = build(), feeds(4, seed=1)
    calibrated = Calibrated(model, feeds(96), tmp_path)
    products = {layer.name for layer in calibrated.network.layers() if layer.type.linear}
    wanted = [run(model, feed)[0] for feed in unseen]
    for recipe in (replace(recipe_of(ORT, form), **change) for form in ("qdq", "qoperator") for change in CHANGES):
        plan = calibrated.plan(ORT, recipe)
        file = calibrated.build(ORT, plan)
        onnx.checker.check_model(file)
        for site, choice in plan.choices:
            if site.role == "weight":
                assert (choice.format.granularity == "tensor") == recipe.one_weight_scale
            elif choice.format.is_scaled:
                assert choice.format == recipe.activations
        runner = ORT.runtime.open(file, dict(plan.options), 1)
        assert error_energy(wanted, [runner(feed)[0] for feed in unseen]) < 3e-3, recipe
        in_float = layers_run_in_float(ORT.runtime.profile(file, dict(plan.options), 1, unseen[0]), products, products)
        # On x86 the runtime fuses signed Q/DQ only where one op reads the codes, and a residual reads these too.
        assert set(in_float) <= ({"wide_node"} if (recipe.form, recipe.activations) == ("qdq", INT8) else set())


@pytest.mark.parametrize("form", ["qdq", "qoperator"])
def test_one_layer_can_have_one_scale_and_the_plan_replays(form, stopwatch, tmp_path):
    class Symmetric(Rules):
        def for_layers(self, layers, recipe):
            signed = replace(recipe, activations=INT8)
            one_scale = Rule(INT8, recipe=replace(signed, one_weight_scale=True))
            return {layer.name: Rule(INT8, recipe=signed) for layer in layers} | {"wide_node": one_scale}

    settings = {"targets": "ort-cpu", "recipes": form, "_policy": Policy(any_loss=True), "_rules": Symmetric()}
    narrowcast.optimize(convnet(), convnet_feeds(20), **settings).save(tmp_path / "a")
    narrowcast.optimize(convnet(), plan=tmp_path / "a").save(tmp_path / "b")
    built = onnx.load(tmp_path / "a/model.onnx")
    assert built == onnx.load(tmp_path / "b/model.onnx")
    shapes = {tensor.name: list(tensor.dims) for tensor in built.graph.initializer}
    assert (shapes["wide_node_weight_scale"], shapes["narrow_node_weight_scale"]) == ([], [32])
