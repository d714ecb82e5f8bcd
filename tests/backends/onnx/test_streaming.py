"""Large weights are read and written without protobuf, which must not show."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from narrowcast.backends.onnx.io.files import read_model, write_model
from narrowcast.errors import InputError

from graphs import normal, parse, saved

WEIGHTS = {
    "small": normal(200),
    "large": normal(200, 300),
    "table": np.arange(300 * 300).reshape(300, 300).astype(np.int8),
}


@pytest.fixture
def file(tmp_path):
    text = """g (float[200] x) => (float[300] y) {
        a = Add(x, small) b = MatMul(a, large) c = Cast<to = 1>(table) y = MatMul(b, c) }"""
    return saved(parse(text, **WEIGHTS), tmp_path / "model.onnx")


def test_weights_are_read_as_they_were_saved(file):
    read = read_model(file).graph.initializers
    for name, array in WEIGHTS.items():
        np.testing.assert_array_equal(read[name].const_value.numpy(), array, strict=True)


def test_a_large_weight_may_be_a_list_of_floats(file):
    model = onnx.load(file)
    large = next(tensor for tensor in model.graph.initializer if tensor.name == "large")
    large.ClearField("raw_data")
    large.float_data.extend(WEIGHTS["large"].ravel())
    read = read_model(saved(model, file)).graph.initializers["large"]
    np.testing.assert_array_equal(read.const_value.numpy(), WEIGHTS["large"])


def test_the_bytes_are_those_that_protobuf_writes(file, tmp_path):
    model = read_model(file)
    model.graph.initializers["table"].const_value = ir.Tensor(WEIGHTS["table"].T, doc_string="not contiguous")
    write_model(model, tmp_path / "written.onnx")
    assert (tmp_path / "written.onnx").read_bytes() == ir.serde.serialize_model(model).SerializeToString()


@pytest.mark.parametrize("kept", [0, 1, 5000, -3])
def test_a_file_that_is_cut_off_is_refused(file, kept):
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(InputError, match="cut off"):
        read_model(file)
