import json

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from tokenizers import Tokenizer, processors

from narrowcast import InputError
from narrowcast.backends.onnx.io.signature import signature_of
from narrowcast.data.readers.lengths import cut_length
from narrowcast.data.readers.reading import Reading
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec

from graphs import normal, parse, saved
from words import write_tokenizer


def words(count):
    return " ".join(f"w{1 + number % 90}" for number in range(count))


def tokens(*shape, limit=None):
    names = ("input_ids", "attention_mask", "position_ids")
    return [TensorSpec(name, np.dtype(np.int64), shape or ("n", "length"), length_limit=limit) for name in names]


def save(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


@pytest.fixture
def read(tmp_path):
    """Its tokenizer.json was saved after a call that cut and padded to 8."""
    tokenizer = Tokenizer.from_file(str(file := write_tokenizer(tmp_path)))
    tokenizer.post_processor = processors.TemplateProcessing("w98 $A w99", special_tokens=[("w98", 98), ("w99", 99)])
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8, pad_token="w0")
    tokenizer.save(str(file))

    def call(counts, inputs=None, **options):
        (tmp_path / "a.txt").write_text("\n".join(map(words, counts)))
        reader = SampleReader(tmp_path / "a.txt", inputs or tokens(), options, str(tmp_path / "model.onnx"))
        feeds = [sample.feeds for sample in reader]
        call.notes = reader.notes
        return feeds

    return call


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        ({}, None),
        ({"tokenizer_config": {"model_max_length": int(1e30)}, "config": {"max_position_embeddings": -1}}, None),
        ({"tokenizer_config": {"model_max_length": 40}}, 40),
        ({"tokenizer_config": {"model_max_length": 16}, "config": {"max_position_embeddings": 40}}, 40),
        ({"config": {"model_type": "roberta", "max_position_embeddings": 42, "pad_token_id": 1}}, 40),
        ({"config": {"n_positions": 40}}, 40),
        ({"config": {"text_config": {"max_position_embeddings": 40}}}, 40),
    ],
)
def test_text_is_cut_only_at_the_models_limit(read, tmp_path, files, limit):
    save(tmp_path, **files)
    assert [feed["input_ids"].shape[1] for feed in read([2, 38, 39, 700])] == [4, 40, limit or 41, limit or 702]
    expected = ["2 of the 4 texts were cut to 40 tokens, which is all that the model takes."]
    assert read.notes == (expected if limit else [])


def test_max_length_and_the_graphs_table_cut_too(read):
    assert read([9], max_length=5)[0]["input_ids"].tolist() == [[98, 1, 2, 3, 99]]
    assert read.notes == ["1 of the 1 texts were cut to 5 tokens, as --max-length says."]
    assert read([30], tokens(limit=20))[0]["input_ids"].shape == (1, 20)
    read([30], tokens(4, 20))
    assert "1 of the 1 texts were cut to 20" in read.notes[-1]


@pytest.mark.parametrize(
    ("inputs", "length", "cause"),
    [
        (tokens(limit=20), 21, "at most 20"),
        (tokens(1, 20), 21, "exactly 20"),
        (None, 2, "3 or more"),
        *((None, length, "whole number") for length in (0, -1, 2.5, "8", True)),
    ],
)
def test_an_impossible_max_length_is_refused(read, inputs, length, cause):
    with pytest.raises(InputError, match=cause):
        read([3], inputs, max_length=length)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_and_cutting_are_those_of_transformers(read, tmp_path, side):
    transformers = pytest.importorskip("transformers")
    save(tmp_path, tokenizer_config={"pad_token": "w97", "padding_side": side, "truncation_side": side})
    theirs = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path)
    expected = theirs([words(2), words(30)], padding="max_length", truncation=True, max_length=12)
    (feed,) = read([2, 30], tokens(2, 12))
    assert feed["input_ids"].tolist() == expected["input_ids"]
    assert feed["attention_mask"].tolist() == expected["attention_mask"]
    assert feed["position_ids"][0][feed["attention_mask"][0] == 1].tolist() == [0, 1, 2, 3]


def test_run_takes_max_length_and_counts_the_cuts(cli, tmp_path, stopwatch):
    model = parse(
        "g (int64[n, l] input_ids) => (float[n, l, 8] y) { e = Gather(t, input_ids) y = MatMul(e, w) }",
        t=normal(100, 8),
        w=normal(8, 8),
    )
    source, tokenizer = saved(model, tmp_path / "model.onnx"), write_tokenizer(tmp_path)
    (tmp_path / "a.txt").write_text(f"{words(600)}\n{words(5)}")
    assert cli("optimize", source, "--data", "a.txt", "--target", "ort-cpu", "-o", "out")[0] in (0, 1)
    command = ("run", "out", "--data", "a.txt", "--tokenizer", tokenizer, "-o")
    assert "cut" not in cli(*command, "whole.npz")[1]
    assert "1 of the 2 texts were cut to 9 tokens" in cli(*command, "cut.npz", "--max-length", 9)[1]
    assert [np.load(name)["y/0"].shape[1] for name in ("whole.npz", "cut.npz")] == [600, 9]


def test_the_limit_is_found_beside_a_given_tokenizer_and_leaves_no_note(tmp_path):
    save(tmp_path, config={"max_position_embeddings": 40})
    (other := tmp_path / "other").mkdir()
    reading = Reading(lambda _: [], {"tokenizer": write_tokenizer(tmp_path)}, str(other / "model.onnx"))
    assert (cut_length(reading), reading.notes) == (40, [])
    assert cut_length(Reading(lambda _: [], {}, None)) is None


_LENGTH = "shape = Shape(input_ids) length = Gather(shape, one) "
_COUNT = "pad = Equal(input_ids, one) {} mask = Cast<to=7>(kept) count = CumSum(mask, one) masked = Mul(count, mask) "


@pytest.mark.parametrize(
    ("body", "limit"),
    [
        (_LENGTH + "at = Range(zero, length, one) y = Gather(table, at)", 6),
        (_LENGTH + "from0 = Range(zero, length, one) at = Add(from0, one) y = Gather(table, at)", 5),
        (_LENGTH + "end = Unsqueeze(length, first) y = Slice(table, first, end, first)", 6),
        (_COUNT.format("kept = Not(pad)") + "at = Add(masked, one) y = Gather(table, at)", 4),
        (_COUNT.format("kept = Identity(pad)") + "y = Gather(table, masked)", None),
        ("shape = Shape(input_ids) n = Gather(shape, zero) at = Range(zero, n, one) y = Gather(table, at)", None),
        ("y = Gather(table, input_ids)", None),
    ],
)
def test_the_graph_shows_its_position_table(tmp_path, body, limit):
    model = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17]>
        g (int64[n, length] input_ids) => (float[] y)
        <float[6, 1] table = {{0, 1, 2, 3, 4, 5}}, int64 zero = {{0}}, int64 one = {{1}}, int64[1] first = {{0}}>
        {{ {body} }}""")
    assert signature_of(ir.from_proto(model).graph, tmp_path)[0][0].length_limit == limit
