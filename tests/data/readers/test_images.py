import json

import numpy as np
import pytest
from PIL import Image

from narrowcast import InputError
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec

PIXELS = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
PLANES = PIXELS.transpose(2, 0, 1)
GREY = PIXELS[..., 0]


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def save(tmp_path):
    def call(name, content=None, **settings):
        (file := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            file.write_bytes(content.encode())
        else:
            (content or Image.fromarray(PIXELS)).save(file, **settings)
        return file

    return call


def read(shape=("n", 3, "h", "w"), dtype=np.float32, data="data", **options):
    reader = SampleReader(data, [TensorSpec("x", np.dtype(dtype), shape)], options, "model.onnx")
    return list(reader), " ".join(reader.notes)


def first(*arguments, **options):
    return read(*arguments, **options)[0][0].feeds["x"]


def labels(**options):
    return [None if sample.label is None else sample.label.item() for sample in read(**options)[0]]


def resized(height, width, resample=Image.Resampling.BILINEAR):
    return np.asarray(Image.fromarray(PIXELS).resize((width, height), resample)).transpose(2, 0, 1)


def test_options_give_a_worked_value(save):
    save("data/a.png")
    found = first(crop="2x4", mean="0.1, 0.2,0.3", std=0.5)
    np.testing.assert_allclose(found[0], (PLANES[:, 2:4, 2:6] / 255 - [[[0.1]], [[0.2]], [[0.3]]]) * 2, atol=1e-6)
    found = first(pixel_scale=1, mean=(100, 110, 120), channel_order="BGR")
    assert found[0, :, 0, 0].tolist() == (PIXELS[0, 0, ::-1] - np.array([100, 110, 120])).tolist()


@pytest.mark.parametrize(
    ("shape", "options", "expected"),
    [
        (("n", 3, 4, 4), {}, resized(4, 4)[None]),
        (("n", 3, 2, 2), {"resize": 3}, resized(3, 4)[None, :, :2, 1:3]),
        (("n", 3, 3, "w"), {}, resized(3, 4)[None]),
        (("n", "h", "w", 3), {}, PIXELS[None]),
        (("?", "?", "?", "?"), {"layout": "NHWC"}, PIXELS[None]),
        ((3, "h", "w"), {}, PLANES),
        ((2, 3, 6, 8), {}, np.stack([PLANES, PLANES])),
    ],
)
def test_the_signature_decides_size_and_layout(save, shape, options, expected):
    save("data/a.png")
    np.testing.assert_array_equal(first(shape, np.uint8, **options), expected, strict=True)


@pytest.mark.parametrize("shape", [(1, 1, 6, 8), ("n", 6, 8, 1), ("n", 6, 8)])
def test_a_model_of_one_channel_gets_the_luminance(save, shape):
    save("data/a.png")
    np.testing.assert_allclose(first(shape).squeeze() * 255, PIXELS @ [0.299, 0.587, 0.114], atol=0.51)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"size": 4}, resized(4, 4)),
        ({"size": {"height": 2, "width": 5}, "resample": 3}, resized(2, 5, Image.Resampling.BICUBIC)),
        ({"size": 2, "crop_pct": 0.6}, resized(3, 4)[:, :2, 1:3]),
        ({"size": {"shortest_edge": 3}, "do_center_crop": True, "crop_size": 2}, resized(3, 4)[:, :2, 1:3]),
        ({"size": {"shortest_edge": 12, "longest_edge": 12}}, resized(9, 12)),
        ({"size": 4, "do_resize": False, "do_flip_channel_order": True}, PLANES[::-1]),
    ],
)
def test_the_preprocessor_file_is_followed_unless_an_option_overrules_it(save, config, expected):
    save("data/a.png")
    save("preprocessor_config.json", json.dumps(config | {"image_mean": [0.5] * 3, "image_std": [0.25] * 3}))
    np.testing.assert_allclose(first()[0], (expected / 255 - 0.5) * 4, atol=1e-6)
    np.testing.assert_allclose(first(mean=0)[0], expected / 255 * 4, atol=1e-6)
    assert "mean 0.5,0.5,0.5, std 0.25,0.25,0.25" in read()[1]


def test_a_guessed_normalization_says_so(save):
    save("data/a.png")
    assert "guess" in read()[1]
    assert "guess" not in read(mean=0.5)[1]


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6  # shown a quarter turn clockwise
    return "a.png", Image.fromarray(np.rot90(PIXELS)), {"exif": exif}, PIXELS


def with_palette():
    image = Image.fromarray(np.arange(48, dtype=np.uint8).reshape(6, 8))
    image.putpalette(PIXELS.tobytes())
    return "a.png", image, {"transparency": bytes(range(48))}, PIXELS


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "image", "settings", "expected"),
    [
        ("A.PNG", Image.fromarray(GREY), {}, np.dstack([GREY] * 3)),
        ("a.png", Image.fromarray(GREY.astype(np.uint16) * 257), {}, np.dstack([GREY] * 3)),
        ("a.png", Image.fromarray(np.dstack([PIXELS, GREY])), {}, PIXELS),
        ("a.tif", Image.frombytes("CMYK", (8, 6), np.dstack([255 - PIXELS, 0 * GREY]).tobytes()), {}, PIXELS),
        ("a.jpg", None, {"format": "PNG"}, PIXELS),
        turned(),
        with_palette(),
    ],
    ids=["grey", "16-bit", "RGBA", "CMYK", "misnamed", "EXIF", "palette"],
)
def test_images_as_people_save_them(save, name, image, settings, expected):
    save(f"data/{name}", image, **settings)
    for stray in ("Thumbs.db", ".DS_Store", "._a.jpg", "README", "notes.txt", "__MACOSX/a.png", ".cache/b.png"):
        save(f"data/{stray}", "not an image")
    (sample,), notes = read(("n", "h", "w", 3), np.uint8)
    np.testing.assert_array_equal(sample.feeds["x"][0], expected)
    assert "left out" not in notes


@pytest.mark.parametrize(
    ("folders", "expected"),
    [
        (["000", "007", "12"], [0, 7, 12]),
        (["cat", "dog", "ant"], [0, 1, 2]),
        (["train/dog", "val/cat", "val/dog"], [1, 0, 1]),
        (["3/images", "5/images"], [3, 5]),
        (["cat", "cat/more", "dog", "dog/2024/may"], [0, 0, 1, 1]),
        (["bus", "train"], [0, 1]),
        (["train", "val"], [None, None]),
        (["images"], [None]),
        (["1", "4", "."], [1, 4, None]),
    ],
)
def test_subfolders_are_classes(save, folders, expected):
    for folder in folders:
        save(f"data/{folder}/a.png")
    assert labels() == expected


@pytest.mark.parametrize(
    "text",
    [
        "images/b 2.png 7\nimages/a.png 3\n",
        '\ufeffMy pictures\r\n\r\nfile,label\r\n"images\\b 2.png",7\r\n,\r\n./images/a.png, "3"',
        "B 2.PNG\t7\na\t3\n",
        "b 2.png;7;\na.png;3;\n",
        "b 2.png|7\na.png|3\n",
        ",file,kind\n0,b 2.png,7\n1,a.png,3\n",
        "\tfile\tlabel\n0\tb 2.png\t7\n1\ta.png\t3\n",
        "id;Label;width;path\n0;7;2;b 2.png\n1;3;8;a.png\n",
        "a,label\nb 2,7\na,3\n",
    ],
)
@pytest.mark.parametrize(
    ("place", "options"),
    [("data/val.txt", {}), ("data/val.txt", {"data": "data/val.txt"}), ("val.csv", {"labels": "val.csv"})],
)
def test_a_list_gives_the_files_and_their_labels(save, text, place, options):
    save("data/images/a.png")
    save("data/images/b 2.png", Image.new("RGB", (2, 2)))
    save("data/images/unlisted.png")
    save(place, text)
    found = [(sample.feeds["x"].shape[2], sample.label.item()) for sample in read(**options)[0]]
    assert found == [(2, 7), (6, 3)]


def test_two_levels_of_folders_give_no_labels(save):
    for folder in ("cat/2023", "cat/2024", "dog/2023"):
        save(f"data/{folder}/a.png")
    reader = SampleReader("data", [TensorSpec("x", np.dtype("f"), (1, 3, 6, 8))], {}, None)
    assert [sample.label for sample in reader] == [None] * 3
    assert "'cat', 'dog' or '2023', '2024'" in reader.label_problem


def test_a_list_finds_files_by_the_end_of_their_paths(save):
    for width, name in enumerate(["cat/1.png", "dog/1.png", "dog/e\u0301.png", "#2.png"], 1):
        save(f"data/{name}", Image.new("RGB", (width, 1)))
    save("data/cat/1.xml", "<boxes/>")
    save("data/val.txt", "# mine\n#2.png 0\nC:\\pets\\dog\\1.png 1\ncat/1 2\n\u00e9.png 3")
    for data in ("data", "data/val.txt"):
        found = [(sample.feeds["x"].shape[3], sample.label.item()) for sample in read(data=data)[0]]
        assert found == [(4, 0), (2, 1), (1, 2), (3, 3)]


@pytest.mark.parametrize(
    ("name", "content", "note"),
    [
        ("val.txt", "a.png 0\nb.png 1\nc.png 2", "'val.txt' in data gave no labels"),
        ("val.txt", "gone cat\na dog", "begins with 'gone'"),
        ("download", "", "1 without an extension"),
    ],
)
def test_what_is_passed_over_is_noted(save, name, content, note):
    save("data/a.png")
    save(f"data/{name}", content)
    assert note in read()[1]


@pytest.mark.parametrize(
    ("files", "arguments", "cause"),
    [
        ({"data/b.jpg": "<html>"}, {}, "b.jpg cannot be read as an image"),
        ({"data/val.txt": "gone.png 1\na.png 0"}, {}, "Line 1 .* 'gone.png'"),
        ({"data/val.txt": "a.png 0", "data/train.txt": "a.png 1"}, {}, "several lists"),
        ({"val.csv": "a.png,1,2"}, {"labels": "val.csv"}, "3 cells"),
        ({"data/dog/b.png": None, "val.csv": "dog/a.png,1"}, {"labels": "val.csv"}, "'dog/a.png', which is missing"),
        ({"data/b.tif": Image.new("I", (2, 2), 255)}, {}, "more than 16 bits"),
        ({}, {"labels": "val.txt"}, "do not exist"),
        ({}, {"labels": "data"}, "are a folder"),
        ({}, {"preprocessor": "nowhere"}, "no preprocessor_config.json at nowhere"),
        ({"preprocessor_config.json": "[1"}, {}, "not a JSON object"),
        ({"preprocessor_config.json": '{"size": {"max_height": 4}}'}, {}, "cannot be read"),
        ({}, {"mean": "123.7,116.3,103.5"}, "--pixel-scale 1"),
        ({}, {"std": 0}, "above 0"),
        ({}, {"mean": "1,2"}, "one number or three"),
        ({}, {"resize": "big"}, "resize cannot be 'big'"),
        ({}, {"resize": 10**5}, "smaller one"),
        ({}, {"crop": 10**5}, "GiB"),
        ({}, {"crop": 5, "shape": (1, 3, 4, 4)}, "would be 5x5"),
        ({}, {"layout": "nhwc", "shape": (1, 3, 4, 4)}, "Choose from: nchw"),
        ({}, {"mean": 0.5, "dtype": np.uint8}, "raw pixels"),
        ({}, {"shape": ("n", 64)}, "not an image"),
    ],
)
def test_what_is_unclear_is_refused(save, files, arguments, cause):
    save("data/a.png")
    for name, content in files.items():
        save(name, content)
    with pytest.raises(InputError, match=cause):
        read(**arguments)


def test_an_image_that_is_cut_off_is_named(save):
    file = save("data/a.jpg", Image.fromarray(np.tile(PIXELS, (20, 20, 1))))
    file.write_bytes(file.read_bytes()[:3000])
    with pytest.raises(InputError, match=r"a\.jpg cannot be read"):
        read()
