import ml_dtypes
import numpy as np
import pytest

from narrowcast import InputError
from narrowcast.data.generated import generate_feeds
from narrowcast.data.readers.arrays import as_array
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec

NARROW = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, np.float16]


def spec(name, dtype, *shape, limit=None):
    return TensorSpec(name, np.dtype(dtype), shape, limit)


DECODER = [
    spec("input_ids", np.int64, "batch", "length", limit=50),
    spec("attention_mask", np.int64, "?", "past_length + length"),
    spec("position_ids", np.int32, "batch", "length"),
    spec("token_type_ids", np.int64, "batch", "length", limit=2),
    spec("past.0.key", np.float32, "batch", 4, "past_length", 8),
]


def test_a_decoder_gets_a_consistent_first_call():
    (feed,) = generate_feeds(DECODER, 1, shapes={"input_ids": [2, 500]})
    assert set(feed["input_ids"].ravel()) == set(range(50))
    np.testing.assert_array_equal(feed["attention_mask"], np.ones((2, 500), np.int64), strict=True)
    assert feed["position_ids"].tolist() == [list(range(500))] * 2
    assert (feed["token_type_ids"].any(), feed["past.0.key"].shape) == (False, (2, 4, 0, 8))


@pytest.mark.parametrize(
    ("stated", "shape"),
    [
        (("n", "c", "h", "w"), (1, 3, 224, 224)),
        (("?", "?", "?", 3), (1, 224, 224, 3)),
        ((2, "?", 16), (2, 1, 16)),
        (("n", "t", 5), (1, 128, 5)),
        ((), ()),
    ],
)
@pytest.mark.parametrize("dtype", [*NARROW, np.float64, np.uint8, bool, object])
def test_every_type_gets_the_usual_sizes(stated, shape, dtype):
    (feed,) = generate_feeds([spec("x", dtype, *stated)], 1)
    assert (type(feed["x"]), feed["x"].shape, feed["x"].dtype) == (np.ndarray, shape, dtype)
    assert not shape or len(set(feed["x"].ravel()[:32].tolist())) > 1


def test_the_seed_decides_the_values_and_a_fill_overrules_it():
    inputs = [spec("x", np.float32, 9), spec("y", bool, 2), spec("z", ml_dtypes.bfloat16)]
    first, second = generate_feeds(inputs, 2, fills={"y": 1.0, "z": 0})
    assert (first["y"].tolist(), float(first["z"])) == ([True, True], 0)
    assert first["x"].tolist() == next(generate_feeds(inputs, 1))["x"].tolist() != second["x"].tolist()
    assert first["x"].tolist() != next(generate_feeds(inputs, 1, seed=1))["x"].tolist()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"fills": {"nothing": 0}}, "Unknown input 'nothing'"),
        ({"fills": {"input_ids": 0.5}}, "takes input_ids int64"),
        ({"shapes": {"input_ids": [5]}}, "does not fit"),
        ({"shapes": {"input_ids": [2**20, 2**20]}}, "smaller one"),
    ],
)
def test_what_cannot_be_generated_is_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        generate_feeds(DECODER, 1, **arguments)


def test_random_data_says_that_its_accuracy_means_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reader = SampleReader("random", DECODER, {}, None, shapes={"input_ids": [1, 7]})
    assert {sample.feeds["attention_mask"].shape for sample in reader} == {(1, 7)}
    assert reader.synthetic
    assert "means nothing" in reader.notes[0]
    (tmp_path / "random").mkdir()
    assert not SampleReader("random", DECODER, {}, None).synthetic


@pytest.mark.parametrize("dtype", NARROW)
@pytest.mark.parametrize("given", [np.float64, *NARROW])
def test_floats_convert_to_a_narrow_input_if_they_fit(dtype, given):
    array = spec("x", dtype, 2).conform(np.array([1.5, -3], given), "")
    assert (array.dtype, array.astype(float).tolist()) == (dtype, [1.5, -3])
    with pytest.raises(InputError, match="cannot hold"):
        spec("x", dtype, 1).conform(np.array([1e39]), "")


def test_outputs_that_are_lists_become_arrays():
    assert as_array([{1: 0.75, 0: 0.25}, {0: 1.0, 1: 0.0}]).tolist() == [[0.25, 0.75], [1, 0]]
    assert as_array([np.ones(2), np.zeros(2)]).tolist() == [[1, 1], [0, 0]]
    assert as_array([np.ones((1, 2)), np.zeros(1)]).tolist() == [1, 1, 0]
    assert as_array([]).shape == (0,)
