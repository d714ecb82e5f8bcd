"""Types that NumPy lacks cross every Runner as ml_dtypes arrays."""

import ml_dtypes
import numpy as np
import onnx
import pytest

from narrowcast.data.signature import TensorSpec
from narrowcast.formats.dtypes import from_bytes, to_bytes
from narrowcast.progress import NO_LIMIT
from narrowcast.runtimes.workers.remote import Launch, RemoteRunner
from narrowcast.tasks.registry import fit_kind

from building import ORT
from graphs import normal, parse, saved

TYPES = ["bfloat16", "float8e4m3fn", "float8e5m2", "int4", "uint4"]


def dtype_of(name):
    return onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, name.upper()))


def casts(name, folder, dims="[n, m]"):
    number = getattr(onnx.TensorProto, name.upper())
    text = f"""casts ({name}{dims} narrow, float{dims} wide) => (float{dims} widened, {name}{dims} narrowed) {{
        widened = Cast<to = 1>(narrow)  narrowed = Cast<to = {number}>(wide) }}"""
    return saved(parse(text, opset=21), folder / "casts.onnx")


def every_normal_value(dtype):
    if "int" in dtype.name:
        return np.arange(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1).astype(dtype)
    values = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    with np.errstate(invalid="ignore"):
        sizes = np.abs(values.astype(np.float64))
    return values[np.isfinite(sizes) & (sizes >= 2.0**-126)]  # a CPU may flush what is subnormal in f32


def assert_crosses(runner, array):
    widened, narrowed = runner({"narrow": array, "wide": array.astype(np.float32)})
    runner({"narrow": np.zeros_like(array), "wide": np.zeros(array.shape, np.float32)})  # must leave those alone
    np.testing.assert_array_equal(widened, array.astype(np.float32), strict=True)
    assert (narrowed.dtype, narrowed.shape, narrowed.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize("name", TYPES)
def test_every_value_crosses_exactly(target, name, tmp_path):
    values = every_normal_value(dtype_of(name))
    runner = target.runtime.open(casts(name, tmp_path), target.capabilities.float_options, 1)
    for array in (values.reshape(2, -1), values.reshape(2, -1).T, values[:9].reshape(3, 3), values[:0].reshape(0, 2)):
        assert_crosses(runner, array)


def test_a_scalar_crosses_to_a_worker(target, tmp_path):
    with RemoteRunner(
        Launch(target, casts("bfloat16", tmp_path, ""), target.capabilities.float_options, 1), NO_LIMIT
    ) as runner:
        assert_crosses(runner, np.array(-1.5, ml_dtypes.bfloat16))


def test_a_sequence_comes_out_beside_a_narrow_output(tmp_path):
    text = "g (float[2] x) => (seq(float[2]) s, bfloat16[2] y) { s = SequenceConstruct(x, x) y = Cast<to = 16>(x) }"
    sequence, y = ORT.runtime.open(saved(parse(text), tmp_path / "m.onnx"), {}, 1)({"x": np.float32([1, 2])})
    assert (np.array(sequence).tolist(), y.dtype, y.tolist()) == ([[1, 2], [1, 2]], ml_dtypes.bfloat16, [1, 2])


def test_four_bit_values_are_packed_as_onnx_packs_them():
    array = np.array([-8, 7, -1], ml_dtypes.int4)
    assert to_bytes(array).tolist() == [0x78, 0x0F]
    assert from_bytes(np.uint8([0x78, 0x0F]), array.dtype, [3]).tolist() == [-8, 7, -1]


@pytest.mark.parametrize("name", ["logits", "y"])
def test_narrow_outputs_are_measured_as_their_values(name):
    wanted, got = (x.astype(ml_dtypes.bfloat16) for x in (normal(8, 300), normal(8, 300) + normal(8, 300, seed=1)))
    tasks = [fit_kind(TensorSpec(name, x.dtype, None), [x], None) for x in (wanted, wanted.astype(np.float32))]
    assert tasks[0].name == tasks[1].name != "exact"
    wide = tasks[1].terms(wanted.astype(np.float32), got.astype(np.float32))
    np.testing.assert_array_equal(tasks[0].terms(wanted, got), wide)
