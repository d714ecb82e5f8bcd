import json

import numpy as np
import pytest
import soundfile

from narrowcast import InputError
from narrowcast.data.samples import SampleReader
from narrowcast.data.signature import TensorSpec


def tone(hertz, rate, seconds=1):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)


def read(folder, shape, config=None, name="x", more=()):
    if config:
        (folder / "preprocessor_config.json").write_text(json.dumps(config))
    reader = SampleReader(folder, [TensorSpec(name, np.dtype(np.float32), shape), *more], {}, str(folder / "m.onnx"))
    return next(iter(reader)).feeds, " ".join(reader.notes)


@pytest.mark.parametrize(
    ("name", "rate", "subtype"),
    [("A.WAV", 22_050, "PCM_16"), ("a.wav", 8000, "FLOAT"), ("a.wav", 16_000, "PCM_24"), ("a.flac", 44_100, "PCM_16")],
)
def test_sound_is_mixed_and_resampled(tmp_path, name, rate, subtype):
    soundfile.write(tmp_path / name, np.stack([tone(440, rate), tone(3000, rate)], axis=1), rate, subtype)
    (found,) = read(tmp_path, ("n", "t"), {"sampling_rate": 16_000})[0]["x"]
    assert len(found) == 16_000
    np.testing.assert_allclose(found[500:-500], (tone(440, 16_000) + tone(3000, 16_000))[500:-500] / 2, atol=1e-4)


def test_clips_that_the_model_cannot_take_whole_are_counted(tmp_path):
    for name, seconds in (("a", 2), ("b", 1), ("c", 0.5)):
        soundfile.write(tmp_path / f"{name}.wav", tone(440, 8000, seconds), 8000)
    reader = SampleReader(tmp_path, [TensorSpec("x", np.dtype(np.float32), (2, 8000))], {}, None)
    assert len(list(reader)) == 2
    assert "1 of the 3 clips were cut to 1 s, which is all that the model takes." in reader.notes


def test_what_the_new_rate_cannot_hold_is_removed(tmp_path):
    soundfile.write(tmp_path / "a.wav", tone(10_000, 22_050), 22_050, "FLOAT")
    assert np.abs(read(tmp_path, ("n", "t"), {"sampling_rate": 16_000})[0]["x"][0, 500:-500]).max() < 1e-4


def test_a_waveform_is_normalized_before_it_is_padded(tmp_path):
    soundfile.write(tmp_path / "a.wav", [0.5, 0.25] * 2, 8000)
    mask = TensorSpec("attention_mask", np.dtype(np.int64), (1, 6))
    feeds, _ = read(tmp_path, (1, 6, 1), {"sampling_rate": 8000, "do_normalize": True}, more=[mask])
    np.testing.assert_allclose(feeds["x"][0, :, 0], [1, -1, 1, -1, 0, 0], atol=1e-5)
    assert feeds["attention_mask"].tolist() == [[1, 1, 1, 1, 0, 0]]


@pytest.mark.parametrize("config", [None, {"feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 80}])
def test_whisper_features_of_a_tone_match_a_worked_value(tmp_path, config):
    soundfile.write(tmp_path / "a.wav", tone(400, 22_050), 22_050, "FLOAT")
    feeds, notes = read(tmp_path, ("n", "bands", "frames"), config, "input_features")
    features = feeds["input_features"][0]
    # The Hann window leaves amplitudes of 25, 50 and 25 at 360, 400 and 440 Hz. Bands lie 37.239 Hz apart down there.
    apart = 37.239
    weights = np.maximum(1 - np.abs(np.array([360, 400, 440]) / apart - 11), 0) / apart
    peak = (np.log10(weights @ [25**2, 50**2, 25**2]) + 4) / 4
    assert (features.shape, features[:, 50].argmax()) == ((80, 3000), 10)
    np.testing.assert_allclose(features[10, 5:95], peak, atol=1e-4)
    np.testing.assert_allclose(features[:, 110:], features.max() - 2, atol=1e-6)
    assert ("guess" in notes) == (config is None)


def test_sound_that_does_not_fit_is_refused(tmp_path):
    soundfile.write(tmp_path / "a.wav", [], 8000)
    with pytest.raises(InputError, match="neither a waveform nor Whisper's"):
        read(tmp_path, ("n", 1024, 128))
    with pytest.raises(InputError, match="holds no sound"):
        read(tmp_path, ("n", "t"))
    (tmp_path / "a.wav").write_text("not sound")
    with pytest.raises(InputError, match=r"a\.wav cannot be read as sound"):
        read(tmp_path, ("n", "t"))
