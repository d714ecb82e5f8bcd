import numpy as np
import pytest

from narrowcast import InputError
from narrowcast.data.readers.arrays import write_npz
from narrowcast.data.samples import SampleReader, Samples
from narrowcast.data.serving import serving_feed
from narrowcast.data.signature import TensorSpec

from graphs import normal
from words import write_tokenizer

X = TensorSpec("x", np.dtype(np.float32), ("batch", 4))
TOKENS = [TensorSpec(name, np.dtype(np.int64), ("batch", "length")) for name in ("input_ids", "attention_mask")]


def read(data, inputs=(X,), tokenizer=None):
    return list(SampleReader(data, inputs, {"tokenizer": tokenizer}, None))


@pytest.mark.parametrize(
    "save",
    [
        lambda file, rows: np.savez(file, x=rows),
        lambda file, rows: np.savez_compressed(file, x=rows, notes=np.arange(2)),
        lambda file, rows: np.savez(file, x=np.asfortranarray(rows)),
        lambda file, rows: np.savez(file, x=rows.astype(">f8")),
        lambda file, rows: np.savez(file, x=rows[:, None]),
    ],
    ids=["plain", "compressed, with a stray array", "by column", "big-endian float64", "with a batch axis"],
)
def test_axis_0_of_an_npz_counts_samples(save, tmp_path):
    with (tmp_path / "DATA.NPZ").open("wb") as file:
        save(file, normal(5, 4))
    feeds = [sample.feeds["x"] for sample in read(tmp_path / "DATA.NPZ")]
    np.testing.assert_array_equal(feeds, normal(5, 4)[:, None], strict=True)


def test_a_fixed_batch_is_filled_from_the_rows(tmp_path):
    np.savez(tmp_path / "data.npz", x=normal(6, 4), label=np.arange(6))
    samples = read(tmp_path / "data.npz", [TensorSpec("x", X.dtype, (3, 4))])
    assert [sample.label.tolist() for sample in samples] == [[0, 1, 2], [3, 4, 5]]


def test_a_generator_may_reuse_its_buffer_and_the_split_is_disjoint(tmp_path):
    def feeds():
        buffer = np.empty((1, 4), np.float32)
        for number in range(30):
            buffer[:] = number
            yield {"x": buffer}

    samples = Samples(SampleReader(feeds(), [X], {}, None), tmp_path / "spool")
    assert [samples[index].feeds["x"][0, 0] for index in range(30)] == list(range(30))
    assert (len(samples.held_out), sorted(samples.search + samples.held_out)) == (10, list(range(30)))


@pytest.mark.parametrize(
    ("data", "inputs", "cause"),
    [
        (5, [X], "iterable of feeds"),
        (["a sentence"], [X], "Sample 1 of the data is a str"),
        ([{"x": normal(1, 4)}, {"x": normal(1, 5)}], [X], r"Sample 2 .* shape \[1, 5\]"),
        ([{"x": np.ones((1, 4), np.uint8)}], [X], "type uint8"),
        ([{"x": np.full((1, 4), 1e300)}], [X], "cannot hold"),
        ([{"input_ids": normal(1, 4)}], TOKENS[:1], "type float32"),
        (iter([]), [X], "no samples"),
    ],
)
def test_feeds_that_do_not_fit_are_refused(data, inputs, cause):
    with pytest.raises(InputError, match=cause):
        read(data, inputs)


def test_endless_data_is_refused(monkeypatch):
    monkeypatch.setattr("narrowcast.data.limits.MOST_SAMPLES", 10)
    with pytest.raises(InputError, match="more than 10 samples"):
        read(iter(lambda: {"x": normal(1, 4)}, None))


@pytest.mark.parametrize(
    "text", [b"w1 w2 w3\nw4\n", b"\xef\xbb\xbfw1 w2 w3\r\nw4", b"\n  w1 w2 w3 \n \n\nw4\n\n", b"w1 w2 w3\rw4\r"]
)
def test_text_as_people_save_it(text, tmp_path):
    (tmp_path / "lines.txt").write_bytes(text)
    samples = read(tmp_path / "lines.txt", TOKENS, write_tokenizer(tmp_path))
    assert [sample.feeds["input_ids"].tolist() for sample in samples] == [[[1, 2, 3]], [[4]]]


def test_text_is_padded_and_cut_to_a_fixed_length(tmp_path):
    (tmp_path / "lines.txt").write_text("w1 w2 w3\nw4")
    inputs = [TensorSpec(spec.name, spec.dtype, (1, 2)) for spec in TOKENS]
    first, second = read(tmp_path / "lines.txt", inputs, write_tokenizer(tmp_path))
    assert (first.feeds["input_ids"].tolist(), second.feeds["attention_mask"].tolist()) == ([[1, 2]], [[1, 0]])


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_text_in_another_encoding_is_refused(encoding, tmp_path):
    (tmp_path / "lines.txt").write_text("w1\nw2 café au lait", encoding=encoding)
    with pytest.raises(InputError, match="UTF-8"):
        read(tmp_path / "lines.txt", TOKENS, write_tokenizer(tmp_path))


def test_the_serving_shape_reaches_every_input_that_shares_the_dimension():
    sample = {"input_ids": np.array([[1, 2, 3]]), "attention_mask": np.ones((1, 3), np.int64)}
    feed = serving_feed(sample, TOKENS, None, {"input_ids": [2, 4]})
    assert (feed["input_ids"].tolist(), feed["attention_mask"].shape) == ([[1, 2, 3, 1]] * 2, (2, 4))
    assert serving_feed(sample, TOKENS, 8, {})["input_ids"].shape == (8, 3)
    with pytest.raises(InputError, match="contradicts the batch 8"):
        serving_feed(sample, TOKENS, 8, {"input_ids": [2, 4]})


def test_arrays_written_in_parts_read_back_whole(tmp_path):
    parts = {"file": [normal(2, 3), normal(4, 3).T.copy().T], "words": [np.array(["a"]), np.array(["longer"])]}
    write_npz(tmp_path / "out.npz", parts.items())
    for name, array in np.load(tmp_path / "out.npz").items():
        np.testing.assert_array_equal(array, np.concatenate(parts.pop(name)), strict=True)
    assert not parts
