import json

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from narrowcast.data.readers.questions import SEPARATOR
from narrowcast.data.readers.reading import GUESS
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec
from narrowcast.errors import InputError

IMAGE = [TensorSpec("images", np.dtype(np.float32), (1, 3, 40, 40))]
TEXT = [TensorSpec("input_ids", np.dtype(np.int64), ("batch", "tokens"))]
WORDS = ["[UNK]", "[CLS]", "[SEP]", "Ann", "##e", "saw", "Rome", ",", "who", "?"]


def read(path, inputs, task=None, **options):
    return list(SampleReader(path, inputs, options, None, task=task))


@pytest.fixture
def images(tmp_path):
    (folder := tmp_path / "images" / "val").mkdir(parents=True)
    (tmp_path / "labels" / "val").mkdir(parents=True)
    for name in ("a.png", "b.png"):
        Image.new("RGB", (80, 40), (255, 0, 0)).save(folder / name)
    return folder


@pytest.mark.parametrize(
    ("options", "box", "rows"),
    [
        ({"letterbox": "corner"}, [10, 5, 30, 10], range(20)),
        ({"letterbox": "Center"}, [10, 15, 30, 20], range(10, 30)),
        ({}, [10, 10, 30, 20], range(40)),
        ({"resize": 40}, [0, 10, 40, 20], range(40)),
    ],
)
def test_boxes_move_with_their_image(images, options, box, rows):
    (images.parent.parent / "labels/val/a.txt").write_text("79 0.5 0.375 0.5 0.25\n")
    first, second = read(images, IMAGE, "detection", pixel_scale=1, **options)
    np.testing.assert_allclose(first.label, [[[*box, 79, 90, 0]]])
    assert (second.label == -1).all()
    wanted = np.where(np.isin(np.arange(40), rows), np.c_[[255, 0, 0]], 114)
    np.testing.assert_array_equal(first.feeds["images"][0, :, :, 7], wanted)


@pytest.mark.parametrize(
    "content",
    [
        "\ufeffclass x y w h\r\n\r\n1\t0.5\t0.5\t0.5\t0.5\r\n",
        "1,0.5,0.5,0.5,0.5",
        "1, 0.5, 0.5, 0.5, 0.5, 0.93",
        "1.0;0,5;0,5;0,5;0,5 # a note",
        "1 0.25 0.25 0.75 0.25 0.5 0.75",
    ],
)
def test_yolo_labels_as_people_save_them(images, content):
    (images / "a.txt").write_text(content, "utf-8")
    np.testing.assert_allclose(read(images, IMAGE, "detection")[0].label, [[[10, 10, 30, 30, 1, 2, 0]]])


@pytest.mark.parametrize(("content", "cause"), [("1 40 20 10 10", "in pixels"), ("cat .5 .5 .1 .1", "class number")])
def test_bad_yolo_labels_are_refused(images, content, cause):
    (images / "a.txt").write_text(content)
    with pytest.raises(InputError, match=f"Line 1 of .*a.txt .*{cause}"):
        read(images, IMAGE, "detection")


def test_coco_json_is_found_beside_the_images(images):
    content = {
        "images": [{"id": 7, "file_name": "val\\B.png", "width": 160, "height": 80}],
        "categories": [{"id": 9}, {"id": 3}],
        "annotations": [{"image_id": 7, "category_id": 9, "bbox": [40, 20, 80, 20], "iscrowd": 1}],
    }
    (images / "_annotations.coco.json").write_text(json.dumps(content))
    [sample] = read(images, IMAGE, "detection")
    np.testing.assert_allclose(sample.label, [[[10, 10, 30, 20, 1, 9, 1]]])
    for hole in (None, float("nan"), float("inf")):
        content["annotations"][0]["bbox"][1] = hole
        (images / "_annotations.coco.json").write_text(json.dumps(content))
        with pytest.raises(InputError, match=r"bbox \[40, .* does not fit val.B.png"):
            read(images, IMAGE, "detection", labels="_annotations.coco.json")
    (images / "_annotations.coco.json").write_text("{}")
    assert len(read(images, IMAGE, "detection")) == 2
    with pytest.raises(InputError, match="not in COCO's form"):
        read(images, IMAGE, "detection", labels="_annotations.coco.json")


def test_images_are_prepared_as_timms_config_says(images):
    config = {
        "input_size": [3, 40, 40],
        "crop_pct": 0.9,
        "interpolation": "bicubic",
        "mean": [0.5] * 3,
        "std": [0.25] * 3,
    }
    (images.parent / "config.json").write_text(json.dumps({"pretrained_cfg": config}))
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(44, 47, 3), dtype=np.uint8))
    image.save(images / "a.png")
    sample = next(iter(SampleReader(images, IMAGE, {}, str(images.parent / "model.onnx"))))
    wanted = (np.asarray(image)[2:42, 4:44] / 255 - 0.5) / 0.25  # torchvision rounds 3.5 to 4
    np.testing.assert_allclose(sample.feeds["images"][0], wanted.transpose(2, 0, 1), atol=1e-5)


@pytest.fixture
def texts(tmp_path):
    tokenizer = Tokenizer(models.WordPiece({word: number for number, word in enumerate(WORDS)}, unk_token="[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    tokenizer.save(str(tmp_path / "tokenizer.json"))

    def read_text(name, content, task):
        (tmp_path / name).write_text(content, "utf-8")
        return read(tmp_path / name, TEXT, task, tokenizer=tmp_path / "tokenizer.json")

    return read_text


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", "-DOCSTART- -X- -X- O\n\nAnne NNP B-NP B-PER\n, , O O\nRome NNP B-NP I-LOC\n\n\nsaw VB B-VP O"),
        ("a.txt", "My data\r\nword\ttag\r\nAnne\tB-PER\r\n,\tO\r\nRome\tI-LOC\r\n\t\r\nsaw\tO\r\n"),
        ("a.csv", 'word,tag\nAnne,B-PER\n",",O\nRome,I-LOC\n,\nsaw,O\n'),
        ("a.IOB2", "# id = 1\n1\tAnne\tB-PER\t-\n2\t,\tO\t-\n3\tRome\tI-LOC\t-\n\n# id = 2\n1\tsaw\tO\t-\n"),
        (
            "a.jsonl",
            '{"Tokens": ["Anne", ",", "Rome"], "ner_tags": ["B-PER", "O", "I-LOC"]}\n\n'
            '{"tokens": ["saw"], "tags": ["O"]}',
        ),
        (
            "a.json",
            '{"tokens": ["Anne", ",", "Rome"], "tags": ["B-PER", "O", "I-LOC"]}\r\n{"tokens": ["saw"], "tags": ["O"]}',
        ),
    ],
)
def test_a_words_tag_goes_to_its_first_token(texts, name, content):
    first, second = texts(name, content, "token-labels")
    assert first.feeds["input_ids"].tolist() == [[1, 3, 4, 7, 6, 2]]
    assert (first.label.tolist(), second.label.tolist()) == ([["", "B-PER", "", "O", "I-LOC", ""]], [["", "O", ""]])


TAGGER = {"architectures": ["BertForTokenClassification"], "id2label": {"0": "O", "1": "B-PER"}}


@pytest.mark.parametrize(
    ("content", "tag"),
    [
        ("Anne B-NP B-PER\nsaw B-VP O\nRome B-NP O\n", "B-PER"),
        ("1\tAnne\tB-PER\tO\n2\tsaw\tO\tO\n3\tRome\tO\tO\n", "B-PER"),
        ("word\ttag\nAnne\tperson\nsaw\tO\nRome\tO\n\n,\tO\n,\tO\nAnne\tperson", "person"),
    ],
)
def test_a_taggers_own_config_tells_its_column_in_a_text_file(texts, tmp_path, content, tag):
    (tmp_path / "config.json").write_text(json.dumps(TAGGER))
    assert texts("valid.txt", content, GUESS)[0].label.tolist() == [["", tag, "", "O", "O", ""]]


def test_a_word_without_its_tag_is_refused(texts):
    with pytest.raises(InputError, match=r"Line 3 of .*'Rome'.* not a word and its tag"):
        texts("a.conll", "Anne B-PER\nsaw O\nRome\n", None)


ASKED = {"question": "who?", "answers": [{"text": "Anne", "answer_start": 0}]}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", {"data": [{"paragraphs": [{"context": "Anne saw Rome", "qas": [ASKED]}]}]}),
        ("a.json", [{"context": "Anne saw Rome", **ASKED}]),
        ("a.jsonl", {"Question": "who?", "context": "Anne saw Rome", "answers": ["Anne"]}),
        (
            "a.jsonl",
            {"question": "who?", "context": "Anne saw Rome", "answers": {"text": ["Anne"], "answer_start": [0]}},
        ),
        ("a.jsonl", {"question": "who?", "context": "Anne saw Rome", "answer": "Anne"}),
    ],
)
def test_questions_keep_the_text_of_each_token(texts, name, content):
    [sample] = texts(name, json.dumps(content), "question-answering")
    assert sample.feeds["input_ids"].tolist() == [[1, 8, 9, 2, 3, 4, 5, 6, 2]]
    assert sample.label.tolist() == [[SEPARATOR.join(["", "", "", "", "Ann", "e ", "saw ", "Rome", ""]), "Anne", ""]]


def test_a_slip_in_squads_json_is_named_by_its_own_line(texts):
    with pytest.raises(InputError, match=r"is not JSON .*line 3"):
        texts("a.json", '{\n"data": [\n{"paragraphs": [] "title": ""}\n]}', "question-answering")


def test_the_texts_of_a_pair_are_embedded_apart(texts):
    [sample] = texts("a.csv", "sentence1;sentence2;score\nAnne;saw Rome;4,5\n", "embeddings")
    assert [feeds["input_ids"].tolist() for feeds in sample.calls] == [[[1, 3, 4, 2]], [[1, 5, 6, 2]]]
    assert sample.label.tolist() == [4.5]


@pytest.mark.parametrize(("head", "task", "calls"), [("Model", GUESS, 2), ("Model", None, 1), ("ForNSP", GUESS, 1)])
def test_only_a_model_that_is_guessed_to_embed_takes_them_apart_unasked(texts, tmp_path, head, task, calls):
    (tmp_path / "config.json").write_text(json.dumps({"architectures": [f"Bert{head}"]}))
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    first, _ = texts("a.json", '{"text1": "Anne", "text2": "Rome"}\n' * 2, task)
    assert len(first.calls) == calls
