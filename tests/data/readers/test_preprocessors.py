"""Images, sound and a decoder's first tokens, against what transformers makes of the same files."""

import json
import sys

import numpy as np
import pytest
import soundfile
from PIL import Image

from narrowcast import InputError
from narrowcast.data.drivers.opening import CONFIGS, Opening
from narrowcast.data.readers.image_classes import _DEFAULTS
from narrowcast.data.readers.images import stated_size
from narrowcast.data.readers.reading import Reading
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec

transformers = pytest.importorskip("transformers")
IMAGE = Image.fromarray(np.random.default_rng(0).integers(256, size=(37, 91, 3), dtype=np.uint8))
SOUND = np.random.default_rng(0).uniform(-0.2, 0.4, 8000).astype(np.float32)


def save(folder, **files):
    for name, content in files.items():
        (folder / f"{name}.json").write_text(json.dumps(content))


def read(folder, file, rank, name="x", **options):
    inputs = [TensorSpec(name, np.dtype(np.float32), ("n", "x", "y", "z")[:rank])]
    (sample,) = SampleReader(folder / file, inputs, options, str(folder / "model.onnx"))
    return sample.feeds[name]


def check_image(folder, changes=None, **options):
    IMAGE.save(folder / "a.png")
    theirs = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil", **changes or {})
    expected = theirs(images=IMAGE, return_tensors="np")["pixel_values"]
    np.testing.assert_allclose(read(folder, "a.png", 4, **options), expected, atol=2e-6)


STRAYS = {"crop_pct": 0.8, "do_flip_channels": True, "image_mean": [0.1, 0.2, 0.3], "do_center_crop": True}


@pytest.mark.parametrize("family", _DEFAULTS)
@pytest.mark.parametrize(
    "settings",
    [{}, {"size": 50}, {"size": 50, "crop_size": 41, **STRAYS}, {"do_normalize": None}],
    ids=["defaults", "old size", "stray keys", "raw"],
)
def test_a_known_class_gives_what_transformers_gives(tmp_path, family, settings):
    save(tmp_path, preprocessor_config={"feature_extractor_type": f"{family}FeatureExtractor", **settings})
    check_image(tmp_path)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("PoolFormer", {"size": {"height": 40, "width": 40}, "crop_size": 40}),
        ("PoolFormer", {"size": {"height": 30, "width": 40}, "crop_size": 30}),
        ("Levit", {"size": {"height": 30, "width": 40}, "do_center_crop": False}),
        ("Detr", {"size": {"shortest_edge": 60, "longest_edge": 101}}),
        ("Detr", {"size": {"max_height": 60, "max_width": 70}}),
        ("ViT", {"size": 30, "do_pad": True, "pad_size": 40}),
        ("DPT", {"size": {"height": 64, "width": 64}, "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
        ("EfficientNet", {}),
        ("Yolos", {"size": {"shortest_edge": 60, "longest_edge": 101}}),
        ("Donut", {"size": {"height": 64, "width": 48}}),
    ],
)
def test_other_classes_and_settings_in_a_joint_file(tmp_path, family, settings):
    section = {"image_processor_type": f"{family}ImageProcessor", **settings}
    save(tmp_path, processor_config={"image_processor": section}, preprocessor_config={"size": 5})
    check_image(tmp_path)
    (tmp_path / "preprocessor_config.json").unlink()
    check_image(tmp_path)
    check_image(tmp_path, preprocessor=tmp_path / "processor_config.json")


def test_a_file_without_a_class_goes_by_the_type_of_the_model(tmp_path):
    save(tmp_path, preprocessor_config={"size": 40}, config={"model_type": "resnet"})
    check_image(tmp_path)


def test_options_overrule_a_class_that_goes_through_transformers(tmp_path):
    save(tmp_path, preprocessor_config={"image_processor_type": "DPTImageProcessor"})
    check_image(tmp_path, {"size": {"height": 20, "width": 30}, "image_mean": 0.25}, resize="20x30", mean=0.25)
    assert stated_size(Reading(lambda _: [], {}, str(tmp_path))) == (384, 384)


@pytest.mark.parametrize(("name", "installed"), [("MyImageProcessor", True), ("DPTImageProcessor", False)])
def test_a_class_that_nothing_can_apply_is_refused(tmp_path, monkeypatch, name, installed):
    IMAGE.save(tmp_path / "a.png")
    if not installed:
        monkeypatch.setitem(sys.modules, "transformers", None)
    save(tmp_path, preprocessor_config={"image_processor_type": name})
    with pytest.raises(InputError, match=f"asks for {name}"):
        read(tmp_path, "a.png", 4)
    assert read(tmp_path, "a.png", 4, resize="8x9", mean=0, std=1).shape == (1, 3, 8, 9)
    save(tmp_path, preprocessor_config={"image_processor_type": "ViTImageProcessorFast"})
    assert read(tmp_path, "a.png", 4).shape == (1, 3, 224, 224)


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("Wav2Vec2", {}),
        ("Wav2Vec2", {"do_normalize": False}),
        ("Whisper", {"feature_size": 128, "chunk_length": 2}),
        ("Whisper", {"padding_value": 0.5, "chunk_length": 2}),
        ("AST", {"max_length": 64}),
        ("SeamlessM4T", {}),
    ],
)
def test_sound_is_what_transformers_gives(tmp_path, family, settings):
    section = {"feature_extractor_type": f"{family}FeatureExtractor", **settings}
    save(tmp_path, processor_config={"feature_extractor": section})
    soundfile.write(tmp_path / "a.wav", SOUND, 16_000, "FLOAT")
    theirs = transformers.AutoFeatureExtractor.from_pretrained(tmp_path)
    expected = theirs(SOUND, sampling_rate=16_000, return_tensors="np")[theirs.model_input_names[0]]
    np.testing.assert_allclose(read(tmp_path, "a.wav", expected.ndim), expected, atol=1e-4)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"forced_decoder_ids": [[1, None], [2, 6]]},
        {"forced_decoder_ids": [[1, 3], [2, 7], [3, 9]]},
        {"forced_decoder_ids": [[1, 3], [2, 7], [3, 9]], "return_timestamps": True},
        {"forced_decoder_ids": [[1, 3], [2, 7]], "language": "french"},
        {"language": "<|en|>", "task": "translate"},
        {"task": "translate"},
    ],
)
def test_whisper_opens_as_in_transformers(tmp_path, settings):
    torch = pytest.importorskip("torch")
    whisper = pytest.importorskip("transformers.models.whisper.generation_whisper")
    usual = {"decoder_start_token_id": 1, "no_timestamps_token_id": 9, "return_timestamps": False}
    usual |= {"lang_to_id": {"<|en|>": 3, "<|fr|>": 4, "<|de|>": 5}, "task_to_id": {"transcribe": 6, "translate": 7}}
    save(tmp_path, generation_config=usual | settings)

    class Whisper(whisper.WhisperGenerationMixin):
        device = "cpu"

        def detect_language(self, **_):
            return torch.tensor([5])

    config = transformers.GenerationConfig.from_pretrained(tmp_path)
    (expected,) = Whisper()._retrieve_init_tokens(None, 1, config, None, 3000, {}).tolist()
    reading = Reading(lambda _: [], {}, str(tmp_path / "model.onnx"))
    opening = Opening({file: reading.config_beside(reading.model, file) for file in CONFIGS})
    assert opening.tokens(lambda _: np.arange(10.0)) == expected
