"""Arrays in files and folders, and as Python objects."""

import tracemalloc
import zipfile
from collections import UserDict

import numpy as np
import onnx
import pytest

from narrowcast import InputError
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec

from graphs import normal

X, Y = (TensorSpec(name, np.dtype(np.float32), ("batch", "width")) for name in "xy")
A, B = normal(4, 3), normal(4, 3) + 1
ROWS = [slice(row, row + 1) for row in range(4)]


def read(data, inputs=(X,)):
    return list(SampleReader(data, inputs, {}, None))


def joined(samples, name="x"):
    return np.concatenate([sample.feeds[name] for sample in samples])


@pytest.mark.parametrize("array", [A, np.asfortranarray(A), A.astype(">f8")])
def test_an_npy_file_holds_rows_but_in_a_folder_it_is_one_feed(array, tmp_path):
    np.save(tmp_path / "a.npy", array)
    np.testing.assert_array_equal([s.feeds["x"] for s in read(tmp_path / "a.npy")], A[:, None], strict=True)
    np.testing.assert_array_equal([s.feeds["x"] for s in read(tmp_path)], A[None], strict=True)
    with pytest.raises(InputError, match="only one array"):
        read(tmp_path, [X, Y])


def test_a_folder_is_read_in_natural_order_and_may_hold_scalars(tmp_path):
    for number in (10, 2, 1):
        np.savez(tmp_path / f"feed{number}.npz", x=np.ones((1, number)), rate=number, label=number)
    for stray in ("._feed1.npz", "README.md", "old.pkl"):
        (tmp_path / stray).write_text("stray")
    reader = SampleReader(tmp_path, [X, TensorSpec("rate", np.dtype(np.int64), ())], {}, None)
    found = [(s.feeds["x"].shape[1], s.feeds["rate"].tolist(), s.label.tolist()) for s in reader]
    assert found == [(1, 1, 1), (2, 2, 2), (10, 10, 10)]
    assert reader.notes[0].endswith("other files: 1 .pkl.")
    np.savez(tmp_path / "feed3.npz", x=np.ones((1, 1, 1)))
    with pytest.raises(InputError, match=r"feed3\.npz: 'x' has the shape"):
        read(tmp_path)


@pytest.mark.parametrize("order", "CF")
def test_a_large_file_is_not_read_whole(order, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((2000, 2000), np.float32, order))
    tracemalloc.start()
    next(iter(SampleReader(tmp_path / "a.npz", [X], {}, None)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8e6  # the array has 16 MB


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        ((2_000_000, 1), "1,000,000 samples"),
        ((10**5, 10**6), "64 GiB"),
        ((1, 2**31), "smaller"),
        ((2, 3), "not a whole"),
    ],
)
def test_the_header_is_enough_to_refuse_a_file(shape, cause, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive, archive.open("x.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "a.npz")


def test_nothing_is_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(InputError, match="never unpickled"):
        read(tmp_path)


def write_test_set(folder, *tensors):
    folder.mkdir()
    for place, (name, array) in enumerate(tensors):
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), folder / f"input_{place}.pb")
    (folder / "output_0.pb").write_bytes(b"")
    return folder


def test_onnx_test_sets_go_by_name_or_else_by_position(tmp_path):
    one = write_test_set(tmp_path / "test_data_set_10", ("y", B[2:]), ("x", A[2:]))
    write_test_set(tmp_path / "test_data_set_2", ("", A[:2]), ("", B[:2]))
    samples = read(tmp_path, [X, Y])
    np.testing.assert_array_equal([joined(samples), joined(samples, "y")], [A, B])
    np.testing.assert_array_equal(joined(read(one, [X, Y])), A[2:])
    with pytest.raises(InputError, match="by its name or in that order"):
        read(write_test_set(tmp_path / "mixed", ("y", B), ("", A)), [X, Y])


def test_a_tensor_with_external_data_is_refused(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tensor = onnx.numpy_helper.from_array(A, "x")
    (tmp_path / "values").write_bytes(tensor.raw_data)
    onnx.external_data_helper.set_external_data(tensor, "values")
    (tmp_path / "input_0.pb").write_bytes(tensor.SerializeToString())
    with pytest.raises(InputError, match="another file"):
        read(tmp_path)


class Tensor:
    """Like PyTorch's, it cannot be converted until it is detached."""

    def __init__(self, array, attached=True):
        self.array, self.shape, self.dtype, self.attached = array, array.shape, "torch.float32", attached

    def __getitem__(self, rows):
        return Tensor(self.array[rows])

    def detach(self):
        return Tensor(self.array, attached=False)

    def cpu(self):
        return self

    def numpy(self):
        assert not self.attached
        return self.array


class CalibrationReader:
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize(
    "data",
    [A, Tensor(A), list(A), A.tolist(), [(A[rows],) for rows in ROWS], CalibrationReader([{"x": A}, {}]), {"x": A}],
)
def test_python_data_for_one_input(data):
    np.testing.assert_array_equal(joined(read(data)), A, strict=True)


@pytest.mark.parametrize(
    ("inputs", "item"),
    [
        ([X], (A, [0, 1, 2, 3])),
        ([X], [Tensor(A), Tensor(np.arange(4))]),
        ([X], ((A,), np.arange(4))),
        ([X, Y], ({"y": B, "x": A}, np.arange(4))),
        ([X, Y], [[A, B], np.arange(4)]),
        ([X, Y], (A, B, np.arange(4))),
        ([X, Y], UserDict(x=A, y=Tensor(B), labels=Tensor(np.arange(4)))),
    ],
)
def test_inputs_with_a_label(inputs, item):
    (sample,) = read([item], inputs)
    np.testing.assert_array_equal(list(sample.feeds.values()), [A, B][: len(inputs)])
    assert sample.label.tolist() == [0, 1, 2, 3]


def test_two_inputs_are_not_confused_with_a_pair():
    (sample,) = read([(A, B)], [X, Y])
    assert (sample.label, sample.feeds["y"].tolist()) == (None, B.tolist())
    with pytest.raises(InputError, match="end with a label"):
        read([(A, A[:, 0])], [X, Y])
    with pytest.raises(InputError, match="end with a label"):
        read([(A, B, A[:, 0])], [X, Y, TensorSpec("z", X.dtype, X.shape)])
    with pytest.raises(InputError, match="tuple of 4"):
        read([(A, B, A, B)], [X, Y])


def test_the_rows_of_a_batch_encoding_may_differ_in_length():
    samples = read(UserDict(ids=[[1, 2, 3], [4]], other=None), [TensorSpec("ids", np.dtype(np.int32), ("n", "length"))])
    assert [sample.feeds["ids"].tolist() for sample in samples] == [[[1, 2, 3]], [[4]]]


def test_arrays_that_lack_the_batch_axis_are_one_sample(tmp_path):
    np.savez(tmp_path / "a.npz", x=A[0], label=2)
    for data in (tmp_path / "a.npz", {"x": A[0].tolist(), "label": 2}):
        (sample,) = read(data)
        assert (sample.feeds["x"].tolist(), sample.label.tolist()) == (A[:1].tolist(), 2)
    column = TensorSpec("x", X.dtype, ("batch", 1))
    np.testing.assert_array_equal(joined(read(A[:, 0], [column])), A[:, :1], strict=True)


def test_lists_that_a_loader_has_transposed_are_refused():
    def default_collate(rows):
        return {"x": list(np.array(rows).T)}

    class Loader(list):
        collate_fn = staticmethod(default_collate)

    with pytest.raises(InputError, match="batch axis last"):
        read(Loader([default_collate(A)]))
    np.testing.assert_array_equal(joined(read([{"x": list(A)}])), A)


@pytest.mark.parametrize("name", ["{}.npy", "input_{}.pb"])
def test_too_large_a_folder_is_refused_before_it_is_read(name, tmp_path, monkeypatch):
    monkeypatch.setattr("narrowcast.data.limits.MOST_BYTES", 1000)
    for number in range(2):
        (tmp_path / name.format(number)).write_bytes(bytes(600))
    with pytest.raises(InputError, match="GiB"):
        read(tmp_path)


def test_too_much_python_data_is_refused(monkeypatch):
    with pytest.raises(InputError, match="1,000,000 samples"):
        read(range(10**9))
    monkeypatch.setattr("narrowcast.data.limits.MOST_BYTES", 1000)
    with pytest.raises(InputError, match="GiB"):
        read(iter(lambda: {"x": A}, None))


def test_torch_loaders_datasets_and_tensors():
    torch = pytest.importorskip("torch")
    rows = torch.arange(12.0).reshape(4, 3)
    dataset = torch.utils.data.TensorDataset(rows, torch.arange(4))
    for data in (torch.utils.data.DataLoader(dataset, batch_size=3), dataset):
        samples = read(data)
        assert joined(samples).tolist() == rows.tolist()
        assert np.hstack([sample.label for sample in samples]).tolist() == [0, 1, 2, 3]
    np.testing.assert_array_equal(joined(read(rows.bfloat16().requires_grad_())), rows.numpy(), strict=True)
