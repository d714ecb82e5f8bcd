import json

import numpy as np
import pytest

from narrowcast import InputError
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec

from words import write_tokenizer


def tokens(*shape):
    return [TensorSpec(name, np.dtype(np.int64), shape) for name in ("input_ids", "attention_mask", "token_type_ids")]


@pytest.fixture
def read(tmp_path):
    write_tokenizer(tmp_path)

    def call(name, content, inputs=None, **options):
        (tmp_path / name).write_bytes(content.encode())
        reader = SampleReader(tmp_path / name, inputs or tokens("n", "length"), options, str(tmp_path / "model.onnx"))
        samples = list(reader)
        call.notes = " ".join(reader.notes)
        return samples

    return call


def plain(samples):
    return [(s.feeds["input_ids"][0].tolist(), None if s.label is None else s.label.item()) for s in samples]


# The comma and the quote are unknown words, and so token 0.
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", 'text,label\n"w1 , w2",1\nw3,0\n'),
        ("A.CSV", '\ufeff Label ,id,"TEXT"\r\n1,7,"w1 ,\r\nw2"\r\n\r\n,,\r\n0.0,8,w3'),
        ("a.csv", "sep=;\nReviews, 2024;;\n\ntext;label;\nw1 , w2;1;\ntext;label;\nw3;0;\n"),
        ("a.csv", 'text, label\n"w1 "" w2", 1\nw3, 0\n,1'),
        ("a.csv", "id|body|label\n7|w1 , w2|1\n8|w3|0"),
        ("a.csv", "sentence\tlabel\nw1 , w2\tTRUE\nw3\tFALSE"),
        ("a.tsv", 'text\tlabel\n"w1 "" w2"\t1\nw3\t0\n'),
        ("a.csv", 'Text\nTarget,sentiment\ntext,label\n"w1 , w2",1\nw3,0'),
        ("a.csv", 'text,"my\nnote",label\n"w1 , w2",a,1\nw3,b,0'),
        ("a.csv", '\ufefftext,label\n"w1 , w2",1\n\ufeff"text","label"\nw3,0'),
        ("a.txt", 'text\tlabel\r\n"w1 , w2"\t1\r\nw3\t0\r\n'),
        ("a.jsonl", '{"text":"w1 , w2","label":1}\n{"text":null}\n{"text":NaN}\n{"text":"w3","label":0}'),
        ("a.tsv", 'text\tlabel\nw1 " w2\t1\nw3\t0\n'),
        ("a.jsonl", '\ufeff{"Text": "w1 , w2", "label": 1}\r\n\r\n{"label": "0", "text": "w3", "more": {}}'),
    ],
)
def test_tables_as_people_save_them(read, name, content):
    assert plain(read(name, content)) == [([1, 0, 2], 1), ([3], 0)]


@pytest.mark.parametrize(("second", "ids"), [("w2", [2]), ('w2"', [2, 0])])
def test_a_stray_quote_in_a_tsv_swallows_no_row(read, second, ids):
    assert plain(read("a.tsv", f'text\tlabel\n"w1\t1\n{second}\t0\n')) == [([0, 1], 1), (ids, 0)]


def test_a_row_that_holds_the_name_of_a_column_is_not_the_header(read):
    samples = read("a.csv", "message,type\nw1,label\nquestion,text", text_column="message")
    assert plain(samples) == [([1], None), ([0], None)]


def test_what_is_left_out_is_noted(read):
    assert plain(read("a.csv", "Reviews\ntext,label\nw1,1\n,0")) == [([1], 1)]
    assert "is line 2. What is above was left out" in read.notes
    assert "The first is at line 4" in read.notes


def test_prose_in_a_txt_file_is_not_a_table(read):
    assert len(read("a.txt", "Question\nw1, class, w2\nw3\tscore\ntext, context")) == 4


def test_a_column_shows_that_its_commas_are_decimal(read):
    assert plain(read("a.csv", "text;score\nw1;2,333\nw2;0,500")) == [([1], 2.333), ([2], 0.5)]


def test_a_lone_column_keeps_its_commas(read):
    assert plain(read("a.csv", 'text\nw1 , w2\n"w3"')) == [([1, 0, 2], None), ([3], None)]


@pytest.mark.parametrize(
    ("header", "options"),
    [
        ("Sentence 1;sentence_2;score", {}),
        ("a;b;how close", {"text_column": "A", "pair_column": "b", "labels": "how_close"}),
    ],
)
def test_pairs(read, header, options):
    (sample,) = read("a.csv", f"{header}\nw1 w2;w3;4,75\nTotal;;4,75", **options)
    assert plain([sample]) == [([1, 2, 3], 4.75)]
    assert sample.feeds["token_type_ids"].tolist() == [[0, 0, 1]]


@pytest.mark.parametrize(
    ("config", "labels", "note"),
    [
        ({}, [1, 0, 1], "sorted order"),
        ({"label2id": {"LABEL_0": 0, "LABEL_1": 1}}, [1, 0, 1], "sorted order"),
        ({"label2id": {"GOOD": 0, "BAD": 2, "FAIR": 1}}, [0, 2, 0], "as in the model's config.json"),
        ({"id2label": {"5": "fine, good", "3": "bad"}}, [5, 3, 5], "as in the model's config.json"),
        ({"label2id": {"good": 0, "poor": 1}}, ["good", "bad", "\uff27ood."], "'bad' are not among the 2 classes"),
    ],
)
def test_class_names(read, tmp_path, config, labels, note):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert [label for _, label in plain(read("a.csv", "text,label\nw1,good\nw2,bad\nw3,\uff27ood."))] == labels
    assert note in read.notes


@pytest.mark.parametrize(
    "spellings",
    [
        ("l'\u00e9t\u00e9", "l'e\u0301te\u0301"),
        ("l'e\u0301te\u0301", "l'e\u0301te\u0301"),
        ("l'\u00e9t\u00e9", "\ufeffl'\u00e9t\u00e9\u200b"),
    ],
)
def test_a_class_keeps_its_number_however_its_name_is_saved(read, spellings):
    names = [*spellings, "l'hiver", "Mars"]
    content = "text,cate\u0301gorie\n" + "\n".join(f"w1,{name}" for name in names)
    assert [label for _, label in plain(read("a.csv", content, labels="cat\u00e9gorie"))] == [2, 2, 1, 0]


def test_a_typeset_apostrophe_makes_no_new_class(read):
    assert [label for _, label in plain(read("a.csv", "text,label\nw1,it's\nw2,it\u2019s\nw3,b"))] == [1, 1, 0]


def test_a_fixed_batch_is_padded_and_filled(read):
    first, last = read("a.csv", "text,label\nw1 w2,0\nw3,1\nw4,2", tokens(2, "length"))
    assert (first.feeds["attention_mask"].tolist(), first.label.tolist()) == ([[1, 1], [1, 0]], [0, 1])
    assert last.feeds["input_ids"].tolist() == [[4], [4]]
    assert "repeats 1" in read.notes


def test_a_model_that_takes_strings_gets_the_text_itself(read):
    (sample,) = read("a.txt", "as it is\n", [TensorSpec("words", np.dtype(object), ("n", 1))], mean=0.5)
    assert sample.feeds["words"].tolist() == [["as it is"]]
    assert "no effect: mean" in read.notes


@pytest.mark.parametrize(
    ("name", "content", "options", "cause"),
    [
        ("a.csv", "title,body,label\nw1,w2,0", {}, "--text-column: 'title', 'body', 'label'"),
        ("a.csv", "My notes\ntitle;body\nw1;w2", {}, "begins with 'title', 'body'"),
        ("a.tsv", "w1\t0\nw2\t1", {}, "no header"),
        ("a.csv", "text,label\nw1,0", {"labels": "stars"}, "no column 'stars'. Choose from: 'text', 'label'"),
        ("a.csv", "text,Text\nw1,w2", {}, "two columns"),
        ("a.csv", "text,label\nw1,0\nw1, w2,0", {}, "Line 3 .* 3 cells"),
        ("a.csv", "text,label\nw1,0\nw2", {}, "Line 3 .* no 'label'"),
        ("a.csv", 'text,label\n"w1,0\nw2,1', {}, "line 2 .* Close its quotes"),
        ("a.csv", "text,label\nw1,0\nw2,N/A", {}, "mix numbers with 'N/A'"),
        ("a.csv", "text;label\nw1;0.5\nw2;1,234", {}, "'1,234' .* not plain numbers"),
        ("a.csv", "text;label\nw1;3,800\nw2;1,234", {}, "'1,234', '3,800' .* not plain numbers"),
        ("a.csv", "text,label\nw1,80%\nw2,100%", {}, "not plain numbers"),
        ("a.csv", "message,type\nw1,image\nw2,text\nw3,image", {}, "line 3 .* header or a row"),
        ("a.csv", "text,label\n,0\n,1", {}, "'text' is empty"),
        ("a.csv", "text,label\n", {}, "no samples"),
        ("a.jsonl", '{"text": "w1"}\n{"text": "w', {}, "Line 2 .* not JSON"),
        ("a.jsonl", "[" * 100_000, {}, "Line 1 .* not JSON"),
        ("a.jsonl", '[{"text": "w1"}]', {}, "not an object"),
        ("a.jsonl", '{"text": "w1"}\n{"txt": "w1"}', {}, "Line 2 .* no 'text'"),
        ("a.jsonl", '{"text": ["w1"]}', {}, "JSON list"),
        ("a.jsonl", '{"text": "w1 \\ud83d"}', {}, "tokenizer fails"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_unclear_tables_are_refused(read, name, content, options, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content, **options)


@pytest.mark.parametrize(("limit", "cause"), [("MOST_SAMPLES", "more than 10 samples"), ("MOST_TEXT_BYTES", "MiB")])
@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
def test_too_much_text_is_refused_before_it_is_tokenized(read, monkeypatch, name, limit, cause):
    monkeypatch.setattr(f"narrowcast.data.limits.{limit}", 10)
    with pytest.raises(InputError, match=cause):
        read(name, "text\n" + "w1\n" * 11, tokenizer="missing.json")
