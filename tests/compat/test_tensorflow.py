"""TensorFlow models. Those tests that convert one run only where the [tensorflow] extra is installed."""

import importlib.util

import numpy as np
import onnx
import pytest

from narrowcast import InputError
from narrowcast.compat import PostTrainingQuantConfig, quantization

from graphs import error_energy, mlp, normal, ops, run, saved

pytestmark = [pytest.mark.usefixtures("stopwatch"), pytest.mark.workers]
needs_tensorflow = pytest.mark.skipif(not importlib.util.find_spec("tf2onnx"), reason="needs the [tensorflow] extra")

IMAGES, EXTRAS = normal(16, 8, 8, 3), normal(16, 5)


@pytest.mark.parametrize("name", ["saved/saved_model.pb", "frozen.pb", "model.keras"])
def test_without_the_extra_the_error_names_it(name, tmp_path, monkeypatch):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(b"\n\x10\n\x01x\x12\x0bPlaceholder")  # a GraphDef of one node
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda module: None if module == "tf2onnx" else find(module))
    with pytest.raises(InputError, match=r"\[tensorflow\] extra"):
        quantization.fit(tmp_path / name.partition("/")[0], PostTrainingQuantConfig(backend="itex"))


def test_an_onnx_model_in_a_pb_file_is_not_taken_for_tensorflow(tmp_path):
    with pytest.raises(InputError, match="cannot run ONNX models"):
        quantization.fit(saved(mlp(), tmp_path / "model.pb"), PostTrainingQuantConfig(backend="itex"))


@pytest.fixture(scope="module")
def keras_model():
    """Its inputs are not in alphabetical order, which is that of a signature."""
    import keras

    keras.utils.set_random_seed(0)
    image, extra = keras.Input((8, 8, 3), name="image"), keras.Input((5,), name="extra")
    pooled = keras.layers.GlobalAveragePooling2D()(keras.layers.Conv2D(16, 3, activation="relu")(image))
    return keras.Model([image, extra], keras.layers.Dense(10)(keras.layers.Concatenate()([pooled, extra])))


def in_form(model, form, folder):
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    if form == "keras object":
        return model
    if form in ("model.keras", "model.h5"):
        model.save(folder / form)
    elif form in ("saved", "saved object"):
        model.export(folder / form, verbose=False)
    else:
        specs = [tf.TensorSpec(tensor.shape, name=tensor.name) for tensor in model.inputs]
        function = tf.function(lambda image, extra: model([image, extra])).get_concrete_function(*specs)
        graph = convert_variables_to_constants_v2(function).graph
        if form == "graph object":
            return graph
        (folder / form).write_bytes(graph.as_graph_def().SerializeToString())
    return tf.saved_model.load(folder / form) if form == "saved object" else str(folder / form)


@needs_tensorflow
@pytest.mark.parametrize(
    "form", ["keras object", "model.keras", "model.h5", "saved", "saved object", "frozen.pb", "graph object"]
)
def test_a_model_comes_back_as_onnx_that_agrees_with_tensorflow(keras_model, form, tmp_path):
    feeds, conf = {"image": IMAGES, "extra": EXTRAS}, PostTrainingQuantConfig(quant_format="QDQ")
    batch = {"saved": [EXTRAS, IMAGES], "saved object": feeds}.get(form, [IMAGES, EXTRAS])
    with pytest.warns(UserWarning, match="converted to ONNX"):
        result = quantization.fit(in_form(keras_model, form, tmp_path), conf, [(batch, 0)])
    result.save(tmp_path / "int8.onnx")
    assert ops(onnx.load(tmp_path / "int8.onnx"))["QuantizeLinear"] >= 2
    wanted = [np.asarray(keras_model([IMAGES, EXTRAS]))]
    assert 0 < error_energy(wanted, run(tmp_path / "int8.onnx", feeds)) < 0.001


@needs_tensorflow
def test_a_name_that_the_graph_lacks_is_refused(keras_model, tmp_path):
    with pytest.raises(InputError, match=r"cannot be converted to ONNX.*logits"):
        quantization.fit(in_form(keras_model, "frozen.pb", tmp_path), PostTrainingQuantConfig(outputs=["logits"]))
